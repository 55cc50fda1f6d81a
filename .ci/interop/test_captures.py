"""Recorded output of real tools, replayed through the server. The labels are model-labelled."""

import json
import re

from official import SHARED, OfficialClientTest, needs_shared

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
                false_alarms += [text for text in capture["not_errors"] if text in errors]
        healthy = sum(len(capture["not_errors"]) for capture in captures)
        print(f"{len(false_alarms)} of {healthy} healthy lines taken for errors ... ", end="", flush=True)
        self.assertLessEqual(len(false_alarms), healthy / 10, false_alarms)

    def test_djangos_errors_take_a_third_of_its_log_at_most(self):
        view, log = self.replay("django.pipe.log")[1].encode(), (SHARED / "captures" / "django.pipe.log").read_bytes()
        print(f"{len(view)} of {len(log)} bytes ... ", end="", flush=True)
        self.assertLessEqual(len(view), len(log) / 3)
