"""What secrets cost: CPU time for an append, for a large value and for a streamed token. The best of five runs.

python benchmarks/masking.py
"""

import asyncio
import re
import time

import tellask
from tellask.testing import ScriptedModel

SECRETS = {
    "none": [],
    "1 string": ["hunter2-hunter2"],
    "10 strings": [f"hunter2-hunter{n}" for n in range(10)],
    "1 pattern": [re.compile(r"sk-[\w-]{20,}")],
}
APPENDS, TOKENS = 20_000, 20_000
ROW = {"name": "Some words, as in a row of a table.", "count": 3}


async def emit(ctx, input):
    for _ in range(APPENDS // 500):
        await asyncio.gather(*(ctx.emit(ROW) for _ in range(500)))


def one(**agent):
    return tellask.Topology(agents={"main": tellask.Function(**agent) if agent else tellask.LLM()})


async def seconds(secrets, topology, input=None):
    best, models = float("inf"), {"default": ScriptedModel({"main": "word " * TOKENS})}
    for _ in range(5):
        async with tellask.System("memory", models, **({"secrets": secrets} if secrets else {})) as system:
            began = time.process_time()
            result = await system.start(topology, input).result()
            best = min(best, time.process_time() - began)
            assert result.status == "completed", result
    return best


async def main():
    nothing = one(run=lambda ctx, input: None)
    print(f"{'secrets':12}{'append, µs':>12}{'token, µs':>12}{'1 MB of rows, ms':>18}{'10 MB of rows, ms':>19}")
    for name, secrets in SECRETS.items():
        append = await seconds(secrets, one(run=emit)) / APPENDS
        token = await seconds(secrets, one()) / TOKENS
        small, large = [await seconds(secrets, nothing, [ROW] * rows) for rows in (17_500, 175_000)]
        print(f"{name:12}{append * 1e6:12.1f}{token * 1e6:12.1f}{small * 1e3:18.0f}{large * 1e3:19.0f}")


if __name__ == "__main__":
    asyncio.run(main())
