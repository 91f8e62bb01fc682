"""CPU-bound agents in one process and on a two-node local Ray cluster, and acknowledged appends from its workers.

Run it in a network namespace: .ci/offline .venv/bin/python benchmarks/cluster.py
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import tellask
from tellask import Function, Map, System, Topology

sys.path.append(str(Path(__file__).parents[1] / "tests" / "runtime" / "cluster"))
from local_ray import local_ray

APPENDS_PER_AGENT = 10


def crunch(ctx: tellask.Context, rounds: int) -> int:
    total = 0
    for n in range(rounds):
        total = (total * 31 + n) % 1_000_003
    return total


async def chatter(ctx: tellask.Context, appends: int) -> None:
    for n in range(appends):
        await ctx.emit(n)


def timed(system: System, function: object, inputs: list[int]) -> tuple[float, object]:
    topology = Topology(agents={"main": Map(agent="item"), "item": Function(run=function, placement="ray")})
    began = time.perf_counter()
    result = system.start(topology, inputs).result().get(600)
    seconds = time.perf_counter() - began
    if result.status != "completed":
        raise SystemExit(f"the run is {result.status}: {result.error}")
    return seconds, result.output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=40, help="CPU-bound agents")
    parser.add_argument("--rounds", type=int, default=1_000_000, help="turns of each one's loop")
    parser.add_argument("--width", type=int, default=1000, help="agents that append")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    loads = {
        "cpu": (crunch, [options.rounds] * options.items),
        "wide": (chatter, [APPENDS_PER_AGENT] * options.width),
        "lone": (chatter, [300]),
    }
    with (
        local_ray(max(1, (os.cpu_count() or 2) // 2)) as address,
        tempfile.TemporaryDirectory() as folder,
        System(Path(folder, "local.db")) as local,
        System(Path(folder, "ray.db"), cluster=address) as cluster,
    ):
        print(f"connecting and starting the workers: {timed(cluster, crunch, [1] * 64)[0]:.1f} s")
        medians = {}
        for name, load in loads.items():
            pairs = [(timed(local, *load), timed(cluster, *load)) for _ in range(options.repeats)]
            assert all(here[1] == there[1] for here, there in pairs)
            medians[name] = [statistics.median(pair[side][0] for pair in pairs) for side in (0, 1)]
    here, there = medians["cpu"]
    print(
        f"{options.items} CPU-bound agents: {here:.2f} s in one process, {there:.2f} s on Ray, {here / there:.2f} times"
    )
    for name in ("wide", "lone"):
        inputs = loads[name][1]
        here, there = (sum(inputs) / seconds for seconds in medians[name])
        print(f"acknowledged appends a second, width {len(inputs):,}: {here:,.0f} in one process, {there:,.0f} on Ray")


if __name__ == "__main__":
    main()
