// Drives the server with an official TypeScript client. Arguments: which client, then the server's command.
import assert from "node:assert/strict";

const [which, command, ...args] = process.argv.slice(2);
const modules = {
  sdk: ["@modelcontextprotocol/sdk/client/index.js", "@modelcontextprotocol/sdk/client/stdio.js"],
  client: ["@modelcontextprotocol/client", "@modelcontextprotocol/client/stdio"],
};
const [{ Client }, { StdioClientTransport }] = await Promise.all(modules[which].map((name) => import(name)));

const client = new Client({ name: "interop", version: "1" });
await client.connect(new StdioClientTransport({ command, args }));
const call = async (tool, given) =>
  (await client.callTool({ name: `daemonize_${tool}`, arguments: { name: "web", ...given } })).content[0].text;

try {
  assert.match(client.getInstructions(), /daemonize_start/);
  assert.equal((await client.listTools()).tools.length, 8);
  const web = "require('http').createServer((q, s) => { console.log('saw', q.url); s.end('hi') }).listen(0)";
  const started = await call("start", { command: [process.execPath, "-e", web], workdir: process.cwd(), timeout: 30 });
  const [url] = started.match(/http:\S+/);
  assert.equal(await (await fetch(`${url}/page`)).text(), "hi");
  assert.match(await call("wait", { wait_for: "saw" }), /1: saw \/page/);
  assert.match(await call("request", { url: "/api" }), /^GET \/api: 200\n {2}\| hi/);
  assert.match(await call("stop"), /^Daemon stopped successfully/);
  await assert.rejects(fetch(url));
} finally {
  await client.close();
}
