"""The review example and the README's topology on a real model, at the server whose root TELLASK_TEST_MODEL_URL names.

The model may be tiny, so these tests judge the exchange and not the quality of its answers.
"""

import asyncio
import os
import re
from pathlib import Path

import pytest
from support import check_log, completed, events
from support.provider import PROTOCOLS, model_spec

import tellask

URL = os.environ.get("TELLASK_TEST_MODEL_URL")
EXAMPLE = Path(__file__).parents[2] / "examples" / "review" / "review.yaml"

# They take turns, since requests that the server batches together get other answers.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("model"),
    pytest.mark.skipif(not URL, reason="TELLASK_TEST_MODEL_URL is not set"),
]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_real_model_calls_the_tool_and_answers_from_its_result(protocol):
    review = tellask.load(EXAMPLE)
    model = model_spec(protocol, base_url=URL, params=review.models["default"].params)

    async def main():
        async with tellask.System("memory", {"default": model}) as system:
            run = system.start(review, "click pyyaml")
            return [event async for event in run.events(tokens=True)], await run.result()

    heard, result = asyncio.run(main())
    report = completed(result)
    check_log([event for event in heard if event.kind != "token"])

    for index, (package, license) in enumerate([("click", "BSD"), ("pyyaml", "MIT")]):
        own = [event for event in heard if event.branch.startswith(f"main/each/review[{index}]")]
        called, returned = (next(e for e in own if e.kind == kind) for kind in ("tool_called", "tool_returned"))
        assert (called.tool, called.args, returned.status) == ("get_license", {"package": package}, "ok")
        assert license in result.state["licenses"][package]

        # Only the tool's result names the license.
        verdict = result.state["verdicts"][index]["verdict"]
        assert license in verdict
        assert f"| {package} | {result.state['licenses'][package]} | " in report

        last_call = max(event.seq for event in own if event.kind == "model_called")
        tokens = [event.text for event in own if event.kind == "token" and event.seq >= last_call]
        assert len(tokens) > 1
        assert "".join(tokens) == verdict

        first, *_, last = (event.usage for event in own if event.kind == "model_replied")
        assert 0 < first.input_tokens < last.input_tokens
        assert min(first.output_tokens, last.output_tokens) > 1

    assert result.usage == sum((event.usage for event in heard if event.kind == "model_replied"), tellask.Usage())


@pytest.mark.timeout(300)
def test_the_readmes_topology_runs_to_the_end_with_its_tool(system, tmp_path, monkeypatch):
    """Over the protocol that its model would use."""
    readme = (EXAMPLE.parents[2] / "README.md").read_text(encoding="utf-8")
    for name, text in re.findall(r"^# (review.yaml|steps.py)\n(.*?)^```", readme, re.MULTILINE | re.DOTALL):
        (tmp_path / name).write_text(text)
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "mean.py").write_text("def mean(xs):\n    return sum(xs) / 0\n")
    monkeypatch.chdir(tmp_path)

    model = model_spec("responses", base_url=URL, params={"temperature": 0, "max_tokens": 40})
    result = system.start(tellask.load("review.yaml"), "src", models={"default": model}).result().get(300)
    (finding,) = completed(result)
    assert finding.strip()
    returned = events(system, result.session, "tool_returned")[0]
    assert (returned.tool, returned.status, "/ 0" in returned.content[0].text) == ("read_file", "ok", True)
