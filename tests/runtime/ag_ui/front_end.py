"""A front end: the official client in a Node process, which checks each event that it gets."""

import itertools
import json
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "js" / "ag_ui_client.js"
_numbers = itertools.count()


class Node:
    """It runs one request at a time."""

    def __init__(self):
        self._process = subprocess.Popen(["node", SCRIPT], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def send(self, **command):
        print(json.dumps(command), file=self._process.stdin, flush=True)

    def receive(self):
        return json.loads(self._process.stdout.readline())

    def close(self):
        self._process.kill()
        self._process.communicate()


class Refused(Exception):
    pass


class FrontEnd:
    """One `HttpAgent`. A test may change its `url`, `messages` and `state` between runs."""

    def __init__(self, node, url, thread="t"):
        self.node, self.url, self.thread = node, url, thread
        self.messages, self.state, self.interrupts, self.events = [], {}, [], []
        self._name = next(_numbers)

    def add(self, content, role="user", **more):
        self.messages.append({"id": f"m{next(_numbers)}", "role": role, "content": content, **more})
        return self

    def say(self, content, **parameters):
        return self.add(content).run(**parameters)

    def run(self, **parameters):
        return self.begin(**parameters).end()

    def answer(self, *payloads, **parameters):
        """Answer each open interrupt, in order. `...` cancels one."""
        answers = [{"status": "cancelled"} if p is ... else {"status": "resolved", "payload": p} for p in payloads]
        resume = [{"interruptId": each["id"], **answer} for each, answer in zip(self.interrupts, answers, strict=True)]
        return self.run(resume=resume, **parameters)

    def begin(self, **parameters):
        self.events = []
        fields = {"url": self.url, "threadId": self.thread, "messages": self.messages, "state": self.state}
        self.node.send(client=self._name, headers={}, parameters=parameters, **fields)
        return self

    def until(self, type, **fields):
        """Read on to the next such event."""
        while "event" in (line := self.node.receive()):
            self.events.append(event := line["event"])
            if event["type"] == type and fields.items() <= event.items():
                return event
        raise AssertionError(f"the run ended before {type}: {line}")

    def drop(self):
        self.node.send(abort=True)
        self.end()

    def end(self):
        """Read to the end of the run, and give its last event."""
        while "event" in (line := self.node.receive()):
            self.events.append(line["event"])
        done = line["done"]
        self.messages, self.state, self.interrupts = done["messages"], done["state"], done["interrupts"]
        assert not done["complaints"]
        if error := done["error"]:
            raise Refused(error["message"])
        return self.events[-1]

    def of(self, type):
        return [event for event in self.events if event["type"] == type]

    @property
    def warnings(self):
        return [event["value"] for event in self.of("CUSTOM") if event["name"] == "tellask.warning"]

    @property
    def said(self):
        """The text of each message that is no sub-agent's."""
        return [each["content"] for each in self.messages if each.get("content") and "subagentRunId" not in each]
