"""The researchers' tools, over the text that `help("with")` shows, the planner, and the final report."""

import re
import time
from dataclasses import dataclass
from pydoc_data.topics import topics

import tellask

MAX_MATCHES = 5
PAGE_CHARACTERS = 6000
DEADLINE_SECONDS = 60

Questions = list[str]


@dataclass
class Review:
    """Feedback says what to change, and is empty if the draft is accepted."""

    feedback: str
    accepted: bool


@tellask.tool(idempotent=True)
def search(words: str) -> dict[str, str]:
    """Find topics in the Python language reference. Gives the name and title of each, best first.

    Args:
        words: A few keywords, such as "context manager".
    """
    wanted = set(re.findall(r"\w+", words.lower()))

    def score(topic: str) -> tuple[int, float]:
        text = topics[topic].lower()
        counts = [text.count(word) for word in wanted]
        # Density breaks ties, or the longest chapters would win every search.
        return sum(map(bool, counts)) + (topic in wanted), sum(counts) / len(text)

    best = sorted(topics, key=score, reverse=True)[:MAX_MATCHES]
    return {topic: topics[topic].partition("\n")[0] for topic in best if score(topic)[0]}


@tellask.tool(idempotent=True)
def read(ctx: tellask.Context, topic: str, page: int = 1) -> str:
    """Read one page of a topic.

    Args:
        topic: A name that `search` gave.
        page: Counted from 1.
    """
    if topic not in topics:
        raise tellask.ToolError(f"There is no topic {topic!r}. Use search to find one.")
    starts = range(0, len(topics[topic]), PAGE_CHARACTERS)
    if not 1 <= page <= len(starts):
        raise tellask.ToolError(f"The pages of {topic!r} go from 1 to {len(starts)}.")
    ctx.set("sources", topic)
    return f"Page {page} of {len(starts)}\n\n{topics[topic][starts[page - 1] :][:PAGE_CHARACTERS]}"


async def plan(ctx: tellask.Context, questions: list[str]) -> dict[str, str]:
    """Start a researcher on each question, and take the answers that come by the deadline, in the order of coming."""
    # The deadline is a step's result, so a resumed run keeps it. The clock below only sets how long a wait may take.
    # Whether the wait timed out is in the log, so the loop must decide by `done`, and never by the clock.
    deadline = await ctx.step(time.time) + DEADLINE_SECONDS
    asked = {ctx.call("researcher", question): question for question in questions}
    answers, pending = {}, list(asked)
    while pending:
        done, pending = await ctx.wait(pending, timeout=max(0, deadline - time.time()))
        if not done:
            break
        for call in done:
            try:
                answers[asked[call]] = call.result()
            except tellask.CallError as error:
                answers[asked[call]] = f"(the researcher failed: {error.failure.message})"
            await ctx.emit({"question": asked[call], "answer": answers[asked[call]]})
    for call in pending:
        call.cancel()
        answers[asked[call]] = "(no answer by the deadline)"
    return answers


def report(ctx: tellask.Context, review: Review) -> str:
    """The sources come from the tool's own record, so a model cannot make one up."""
    sections = [ctx.state["draft"]]
    if not review.accepted:
        sections.append(f"The critic still objects: {review.feedback}")
    sections.append(f"Topics read: {', '.join(dict.fromkeys(ctx.state['sources'])) or 'none'}")
    return "\n\n".join(sections)
