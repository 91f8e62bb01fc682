import tellask

MEMBERS = {
    "Cook": "You love good food, whatever it costs.",
    "Treasurer": "You watch the budget.",
    "Doctor": "You care about what is healthy.",
}
MAX_ROUNDS = 2


async def moderate(ctx: tellask.Context, text: str) -> str:
    """Each member hears only what was said since its last turn, because it remembers the rest."""
    unheard = {name: [*ctx.state.get("unheard", {}).get(name, []), f"Guest: {text}"] for name in MEMBERS}
    said = []
    for name in [*MEMBERS] * MAX_ROUNDS:
        if not unheard[name]:
            continue
        turn = {"name": name, "character": MEMBERS[name], "news": "\n".join(unheard[name])}
        reply, unheard[name] = await ctx.ask("member", turn, key=f"{ctx.key}/{name}"), []
        if reply.strip(" .\n").upper() != "PASS":
            said.append(f"{name}: {reply}")
            for other in MEMBERS.keys() - {name}:
                unheard[other].append(said[-1])
    await ctx.set("unheard", unheard)
    return "\n".join(said)
