"""The review example on a real model, at the server whose root TELLASK_TEST_MODEL_URL names.

The model may be tiny, so these tests judge the exchange and not the quality of its answers.
"""

import asyncio
import os
from pathlib import Path

import pytest
from msgspec.structs import replace
from provider import PROTOCOLS
from support import check_log, completed

import tellask

URL = os.environ.get("TELLASK_TEST_MODEL_URL")
EXAMPLE = Path(__file__).parents[2] / "examples" / "review" / "review.yaml"

pytestmark = pytest.mark.skipif(not URL, reason="TELLASK_TEST_MODEL_URL is not set")


@pytest.mark.timeout(300)
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_real_model_calls_the_tool_and_answers_from_its_result(protocol):
    review = tellask.load(EXAMPLE)
    model = replace(review.models["default"], provider=protocol, name="local", base_url=URL)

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
