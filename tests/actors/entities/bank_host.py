"""Accounts that pass money on. As a program, it hosts them on the store that it is given, until its input ends."""

import random
import sys

import tellask

ACCOUNTS, OPENING = 100, 1000


async def account(ctx, transfer):
    """Each message says how many its sender has sent here, so that a loss, a repeat or a swap shows."""
    books = ctx.state.get("books", {"balance": 0, "sent": {}, "received": {}, "out_of_order": 0})
    sender, chance = transfer["from"], random.Random(f"{ctx.key} {transfer}")
    books["received"][sender] = books["received"].get(sender, 0) + 1
    books["out_of_order"] += books["received"][sender] != transfer["number"]
    books["balance"] += transfer["amount"]
    if transfer["hops"]:
        to, amount = str((int(ctx.key) + chance.randint(1, 3)) % ACCOUNTS), chance.randint(0, books["balance"] // 2)
        if chance.random() < 0.2:
            books["balance"] -= await ctx.ask("fees", min(1, amount), key=int(ctx.key) % 3)
        books["balance"] -= amount
        books["sent"][to] = books["sent"].get(to, 0) + 1
        onward = {"from": ctx.key, "number": books["sent"][to], "amount": amount, "hops": transfer["hops"] - 1}
        await ctx.tell("account", onward, key=to)
    await ctx.set("books", books)


async def collect_fee(ctx, fee):
    await ctx.set("books", {"balance": ctx.state.get("books", {"balance": 0})["balance"] + fee})
    return fee


BANK = tellask.Topology(
    name="bank",
    agents={
        "account": tellask.Entity(agent="book"),
        "book": tellask.Function(run=account, tells=["account"], asks=["fees"]),
        "fees": tellask.Entity(agent="collect"),
        "collect": tellask.Function(run=collect_fee),
    },
)

if __name__ == "__main__":
    with tellask.System(sys.argv[1]) as system:
        system.host(BANK).get()
        sys.stdin.read()
