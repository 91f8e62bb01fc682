"""The live view's counts and layout, on events whose times the tests choose."""

import pytest

from tellask.actors.log import events
from tellask.actors.log.failure import Failure
from tellask.actors.ports.model import Usage
from tellask.runtime.console.progress.counts import ProgressCounts
from tellask.runtime.console.progress.display import ProgressDisplay
from tellask.runtime.console.progress.tree import frame
from tellask.topology.values import NULL, encode


class Story:
    """Feeds the counts a run whose root is a map."""

    def __init__(self, items):
        self.counts, self.time, self.log = ProgressCounts(), 1000.0, []
        self.tell(events.RunStarted, "", topology="t", input_json=NULL)
        self.start("main", "map")
        self.tell(events.FannedOut, "main", ordinal=0, count=items, tolerant=True)

    def tell(self, kind, branch, **fields):
        self.log.append(kind(seq=len(self.log) + 1, time=self.time, run="r", branch=branch, **fields))
        self.counts.add(self.log[-1])

    def start(self, branch, type="llm", attempt=1):
        name = branch.rpartition("/")[2].partition("[")[0]
        self.tell(events.AgentStarted, branch, agent=name, type=type, index=0, attempt=attempt)

    def finish(self, branch, status="completed"):
        error = Failure("Oops", "", branch) if status == "failed" else None
        self.tell(events.AgentFinished, branch, agent="", status=status, error=error)

    def work(self, indexes, seconds_each):
        for index in indexes:
            self.start(f"main/item[{index}]")
            self.time += seconds_each
            self.finish(f"main/item[{index}]")

    def view(self, width=100, height=20):
        lines = frame(self.counts, self.counts.projection.seconds(self.time), width, height)
        return ["".join(text for text, _ in line) for line in lines]


def test_items_share_a_row_and_are_forgotten_once_they_complete():
    story = Story(100_000)
    story.work(range(5000), 0.01)
    header, bar, items = story.view()
    assert header == "50.0s  5,000 done, 0 running"
    assert bar.endswith("5,000/100,000  100/s  15m50s left")
    assert items == "✓ └ item  5,000 done"
    assert list(story.counts._branches) == ["main"]


def test_neither_a_resumed_runs_past_nor_its_break_counts_for_the_rate():
    story = Story(1100)
    story.work(range(1000), 0.001)
    story.tell(events.RunSuspended, "", status="paused", seconds=1)
    story.time += 86400
    story.tell(events.RunResumed, "")
    assert story.view()[1].endswith("1,000/1,100")
    story.time += 3
    story.work(range(1000, 1010), 0.5)
    assert story.view()[0].startswith("9.0s")
    assert story.view()[1].endswith("1,010/1,100  2.0/s  46s left")


@pytest.mark.parametrize("map_status", [None, "completed", "failed"])
def test_a_new_attempt_takes_a_failure_back(map_status):
    story = Story(2)
    story.work([0], 0)
    story.start("main/item[1]")
    story.finish("main/item[1]", "failed")
    assert story.view()[1].endswith("1/2  1 failed")
    if map_status:
        story.finish("main", map_status)
        story.start("main", "map", attempt=2)
    story.start("main/item[1]", attempt=2)
    assert story.view()[1].endswith("1/2")
    assert story.counts.top.children["main"].items_left == 1
    story.finish("main/item[1]")
    assert story.view()[1].endswith("█ 2/2")


def test_tokens_cost_and_waits_are_shown_until_the_waits_end():
    story = Story(1)
    story.start("main/item[0]")
    story.tell(events.ModelReplied, "main/item[0]", ordinal=1, content=(), finish="stop", usage=Usage(1200, 30, 0.25))
    call = {"id": "c", "tool": "pay", "index": 1, "args_json": encode({"to": "\u202e"})}
    story.tell(events.ApprovalRequested, "main/item[0]/pay#1", **call)
    view = story.view()
    assert view[0].endswith("0 running, 1 waiting  1,200 tokens in, 30 out, cost 0.25")
    assert view[-1] == r'◆ main/item[0]/pay#1 waits for approval: pay({"to":"\u202e"})'
    story.tell(events.ApprovalDecided, "main/item[0]/pay#1", id="c", approved=True)
    assert "wait" not in "".join(story.view())


@pytest.mark.parametrize("height", range(9))
def test_a_tree_that_is_too_high_keeps_what_is_running(height):
    story = Story(1)
    story.start("main/item[0]", "parallel")
    for n in range(50):
        story.start(f"main/item[0]/agent{n}")
        if n != 7:
            story.finish(f"main/item[0]/agent{n}")
    view = story.view(height=height)
    assert len(view) == height
    assert height < 5 or "agent7" in "".join(view)
    assert height < 4 or view[-1] == f"  and {54 - height} more"


def test_a_pipe_gets_few_plain_lines_however_long_the_run(capsys):
    story = Story(1000)
    story.work(range(10), 1)
    with ProgressDisplay(now=lambda: story.time) as progress:
        progress.add(story.log, 0)
        for _ in range(3600):
            story.time += 1
            progress.draw()
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 8
    assert lines[0] == "20.0s  10 done, 0 running; main: 10/1,000, 30.0/min, 33m00s left"


def test_a_cancelled_receive_no_longer_waits_and_a_takeover_gets_a_notice():
    story = Story(1)
    story.start("main/item[0]", "function")
    story.tell(events.MessageAwaited, "main/item[0]", ordinal=0)
    story.tell(events.EffectCancelled, "main/item[0]", ordinal=0)
    assert not [line for line in story.view() if "wait" in line]
    notice = story.counts.add(events.Discarded(run="r", branch="main/item[0]", ordinals=(2,)))
    assert notice == "discarded 1 effect from ordinal 2, as the code has changed"
