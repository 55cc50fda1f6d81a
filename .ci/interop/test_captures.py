"""Recorded output of real tools, replayed through the server. The labels are model-labelled."""

import json
import re
from statistics import median

from official import SHARED, OfficialClientTest, needs_shared

from test_mcp_daemonize import until

OWN_LOCATION = r'\.[a-z]+(?::\d|\(\d+,|", line \d)'


@needs_shared
class CapturesTest(OfficialClientTest):
    def replay(self, file):
        """Returns the lines of the whole log, and the errors view."""
        self.start("cat", SHARED / "captures" / file, until_exit=True)
        texts, since = [], 0
        while (page := self.call("logs", tail=1000, since=since)).lines:
            texts, since = texts + page.texts, page.since
        return "\n".join(texts), self.call("logs", tail=100, errors=True)

    def test_cleaning_and_errors(self):
        captures, false_alarms = json.loads((SHARED / "captures" / "index.json").read_text()), []
        for capture in captures:
            with self.subTest(capture["file"]):
                log, errors = self.replay(capture["file"])
                self.assertEqual([text for text in capture["errors"] + capture["must_keep"] if text not in log], [])
                self.assertEqual([text for text in capture["must_drop"] if text in log], [])
                locations = [text for text in capture["must_keep"] if re.search(OWN_LOCATION, text)]
                self.assertEqual([text for text in capture["errors"] + locations if text not in errors], [])
                false_alarms += [text for text in capture["not_errors"] if text in errors and capture["errors"]]
        healthy = sum(len(capture["not_errors"]) for capture in captures)
        print(f"{len(false_alarms)} of {healthy} healthy lines taken for errors ... ", end="", flush=True)
        self.assertLessEqual(len(false_alarms), healthy / 10, false_alarms)

    def test_djangos_errors_take_a_third_of_its_log_at_most(self):
        view, log = self.replay("django.pipe.log")[1].encode(), (SHARED / "captures" / "django.pipe.log").read_bytes()
        print(f"{len(view)} of {len(log)} bytes ... ", end="", flush=True)
        self.assertLessEqual(len(view), len(log) / 3)


@needs_shared
class PublicLogsTest(OfficialClientTest):
    def view(self, text):
        """The errors view of a daemon that printed `text` and lives on, and whether it has a sure error."""
        self.write("output", text + "\n")
        self.call("start", command=["sh", "-c", "cat output; exec sleep 99"], workdir=str(self.folder), timeout=0)
        until(lambda: self.call("logs", tail=1, grep="(?!)").since > text.count("\n"))
        view = self.call("logs", tail=100, errors=True)
        self.call("stop")
        return view, "\nError (" in view

    def test_causes_are_shown_and_healthy_runs_raise_no_alarm(self):
        self.score("cases.jsonl", least_causes=1, least_needs=0.98, most_alarms=0)
        self.score("more.jsonl", least_causes=0.95, least_needs=0.85, most_alarms=1)

    def score(self, file, least_causes, least_needs, most_alarms):
        causes, needs, alarms, sizes = [], [], [], []
        for line in (SHARED / "public-logs" / file).read_bytes().splitlines():
            case = json.loads(line)
            view, is_sure = self.view(case["text"])
            causes += [text in view for text in case["causes"]]
            needs += [text in view for text in case["needs"]]
            alarms += [] if case["causes"] else [is_sure]
            sizes += [len(view.encode())] if case["causes"] else []
        scores = {"causes": causes, "needs": needs, "alarms": alarms}
        print(*(f"{sum(hits)} of {len(hits)} {name};" for name, hits in scores.items()), end=" ")
        print(f"median reply to a failure {median(sizes)} bytes ... ", end="", flush=True)
        self.assertGreaterEqual(sum(causes) / len(causes), least_causes)
        self.assertGreaterEqual(sum(needs) / len(needs), least_needs)
        self.assertLessEqual(sum(alarms), most_alarms)
        self.assertLess(median(sizes), 1000)
