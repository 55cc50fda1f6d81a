"""Faults that only a browser shows, in real React apps under Vite and Next. Each is made, found and mended."""

import subprocess

from official import NODE_MODULES, OfficialClientTest

from test_mcp_daemonize import SETTLED, broken, free_port, unchecked

MAIN = """import { Component } from "react"
import { createRoot } from "react-dom/client"
import { Cart } from "./Cart"
import { Guarded } from "./Guarded"
class Boundary extends Component {
  state = {}
  static getDerivedStateFromError = () => ({ hasFailed: true })
  render() { return this.state.hasFailed ? "Sorry" : this.props.children }
}
createRoot(document.getElementById("root")).render(<><Cart /><Boundary><Guarded /></Boundary></>)
"""
CART = """import { useEffect, useState } from "react"
export function Cart() {
  const [cart, setCart] = useState({ items: [] })
  useEffect(() => { fetch("/shop/cart.json").then((answer) => answer.json()).then(setCart) }, [])
  return <p>{cart.items.length} items</p>
}
"""
GUARDED = "const user = { name: 'Zoe' }\nexport const Guarded = () => <b>{user.name.length}</b>\n"
CLIENT = """"use client"
import { useEffect, useState } from "react"
export default function Clock() {
  const [user, setUser] = useState({ name: "Zoe" })
  useEffect(() => setUser({ name: "Ann" }), [])
  return <p>{user.name.length}{"same"}</p>
}
"""


class PagesTest(OfficialClientTest):
    def setUp(self):
        super().setUp()
        self.write("package.json", '{"type": "module"}')
        copy = 'cp -al "$0" . 2>/dev/null || cp -a "$0" .'  # Turbopack refuses a link
        subprocess.run(["sh", "-c", copy, NODE_MODULES], cwd=self.folder, check=True)

    def break_and_mend(self, file, old, new, cause, mended=SETTLED):
        good = (self.folder / file).read_text()
        self.assertIn(old, good)
        for text, verdict in ((good.replace(old, new), broken("app")), (good, mended)):
            self.write(file, text)
            reply = self.call("wait", None)
            self.assertEqual(reply.verdict, verdict, reply)
            self.assertRegex(reply, cause if text != good else "in a browser|compiles")

    def test_react_under_vite(self):
        self.write("vite.config.js", 'export default { base: "/shop/", oxc: { jsx: { runtime: "automatic" } } }')
        self.write("index.html", '<div id="root"></div><script type="module" src="/src/main.jsx"></script>')
        self.write("public/cart.json", '{"items": [1, 2]}')
        lazy = "src/posts.$id.tsx"  # which no page loads
        for path, text in {"src/main.jsx": MAIN, "src/Cart.jsx": CART, "src/Guarded.jsx": GUARDED, lazy: "1"}.items():
            self.write(path, text)
        self.start("node_modules/.bin/vite", "--port", free_port(), url="/shop/")
        self.assertIn("2 items", self.call("request", url="/shop/"))
        for edit in (
            ("src/Cart.jsx", "cart.items", "cart.lines", r"(?s)reading 'length'.*Cart.jsx\S*:5"),
            ("src/Cart.jsx", "{ useEffect, useState }", "{ useState }", r"(?s)useEffect is not defined.*Cart.jsx\S*:4"),
            ("src/Cart.jsx", "function Cart", "function Basket", r"(?s)export named 'Cart'.*main.jsx"),
            ("src/Cart.jsx", "/shop/cart.json", "/shop/api/cart", "SyntaxError"),
            ("src/Guarded.jsx", "user.name", "user.nick", r"(?s)reading 'length'.*Guarded.jsx"),
        ):
            with self.subTest(edit[2]):
                self.break_and_mend(*edit)
        for _ in range(2):
            self.break_and_mend(lazy, "1", "1 +* 2", r"(?s)does not compile.*Unexpected token", unchecked("app"))

    def test_a_client_component_under_next(self):
        self.write("app/layout.js", "export default ({ children }) => <html><body>{children}</body></html>\n")
        self.write("app/page.js", 'import Clock from "./clock"\nexport default () => <Clock />\n')
        self.write("app/clock.js", CLIENT)
        self.write("app/cart/page.js", '\nimport { total } from "../sums"\nexport default () => <p>{total}</p>\n')
        self.write("app/sums.js", "export const total = 3\n")
        command = ["node_modules/.bin/next", "dev", "-H", "127.0.0.1", "-p", free_port()]
        self.start(*command, url="/", env=["NEXT_TELEMETRY_DISABLED=1"], timeout=80)
        self.break_and_mend("app/sums.js", "total", "sum", "app/cart/page.js:2: Export `total`")  # an unvisited route
        self.break_and_mend("app/clock.js", 'name: "Ann"', "", r"(?s)reading 'length'.*clock.js")
        self.break_and_mend("app/clock.js", '"same"', "typeof window", "(?s)Hydration failed(?!.*completeWork)")
