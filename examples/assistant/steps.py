"""The assistant's tools. None takes a user's name, so a model cannot aim one at somebody else."""

from datetime import UTC, datetime

import tellask


@tellask.tool(idempotent=True)
def remember(ctx: tellask.Context, subject: str, fact: str) -> str:
    """Keep a fact about the user, in place of any earlier one on that subject."""
    ctx.set("facts", {subject: fact})
    return "Kept."


@tellask.tool(idempotent=True)
def notify(ctx: tellask.Context, text: str) -> str:
    """Send the user a notification."""
    ctx.deps(ctx.key, text, ctx.idempotency_key)
    return "Sent."


@tellask.tool(idempotent=True)
async def cancel(ctx: tellask.Context, name: str) -> str:
    """Cancel the reminder or the digest that has this name."""
    await ctx.unschedule("user", name)
    return "Nothing of that name is scheduled now."


@tellask.tool(idempotent=True)
def now() -> str:
    """Give the date and the time, in UTC."""
    return datetime.now(UTC).isoformat(timespec="seconds")
