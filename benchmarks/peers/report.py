"""The targets, and the report that `make bench` prints."""

from typing import NamedTuple

from results import (
    WINDOW_SECONDS,
    Measure,
    Results,
    Spread,
    agent_kb,
    base_mb,
    busiest_percent,
    client_percent,
    commits,
    cores,
    cpu_micros,
    figure,
    speed,
)
from work import NAMES


class Target(NamedTuple):
    """At a work, our system is to be at least so many times as good as the other, by their medians."""

    work: str
    other: str
    times: float
    measure: Measure = speed
    ours: str = "tellask"

    def lead(self, results: Results) -> Spread | None:
        return results.lead(self.work, self.other, self.measure, self.ours)

    def verdict(self, results: Results) -> str:
        return "met" if self.lead(results).median >= self.times else "missed"


TARGETS = (
    Target("memory", "first", 1.3),
    Target("sqlite", "first", 1.2),
    Target("turns", "first", 1.25),
    Target("sessions", "first", 1.5),
    Target("crowd", "first", 1.3),
    Target("crowd", "first", 1, agent_kb),
    Target("entities", "restate", 6),
    Target("at_once", "restate", 5),
    Target("in_turn", "restate", 3),
    Target("serve_runs", "one_worker", 1.6, ours="two_workers"),
    Target("serve_entities", "one_worker", 1.6, ours="two_workers"),
)
_IN = {speed: "speed", cpu_micros: "CPU time", agent_kb: "memory"}


def text(results: Results) -> str:
    lines = [results.machine, *(f"{NAMES[system]}: {version}" for system, version in results.versions.items())]
    if not results.is_full_size:
        lines.append(f"The targets are meant for the full sizes, and for windows of {WINDOW_SECONDS} seconds.")
    lines.append("Medians, with ranges. A lead is how many times better: faster, or in less CPU time or memory.")
    for name, seconds in results.seconds.items():
        if results.systems(name) or name in results.failures:
            lines += ["", f"{name}: {results.work(name).title}; measured in {seconds:.0f} s"]
            lines += [_line(results, name, system) for system in results.systems(name)]
            lines += [f"  {NAMES[system]:<14}FAILED" for system in results.failures.get(name, ())]
            lines += [f"  -> {lead}" for lead in _leads(results, name)]
    return "\n".join([*lines, "", f"All was measured in {sum(results.seconds.values()) / 60:.1f} minutes."])


def gain_with_threshold(results: Results) -> Spread | None:
    """Of the runtime and the option together, over the first release at Python's default."""
    ours, first = results.spread("crowd_gc", "tellask"), results.spread("crowd", "first")
    return ours and first and ours.over(first)


def _line(results: Results, name: str, system: str) -> str:
    def median(measure: Measure) -> float:
        return results.spread(name, system, measure).median

    work = results.work(name)
    notes = [f"n={len(results.samples[name][system])}", f"{figure(median(cpu_micros))} us of CPU each"]
    if median(commits):
        notes.append(f"{median(commits):,.0f} commits")
    if work.together:
        notes.append(f"{figure(median(agent_kb))} KB each, above {median(base_mb):.0f} MB")
    if results.has_servers(name, system):
        shares = f"{median(client_percent):.0f}% the load generator, {median(busiest_percent):.0f}% the busiest server"
        notes.append(f"{median(cores):.2f} cores: {shares}")
    return f"  {NAMES[system]:<14}{results.spread(name, system)!s:<31}{work.unit:<10}{'; '.join(notes)}"


def _leads(results: Results, name: str) -> list[str]:
    pairs = [("tellask", "first", speed), ("tellask", "first", cpu_micros), ("tellask", results.best_peer(name), speed)]
    if results.work(name).together:
        pairs += [("tellask", "first", agent_kb), ("tellask", results.best_peer(name, agent_kb), agent_kb)]
    pairs += [("served", "restate", speed), ("two_workers", "one_worker", speed), ("limit", "tellask", speed)]
    targets = {(target.ours, target.other, target.measure): target for target in TARGETS if target.work == name}
    lines = []
    for ours, other, measure in dict.fromkeys([*pairs, *targets]):
        if lead := results.lead(name, other, measure, ours):
            lines.append(f"{NAMES[ours]} over {NAMES[other]}, in {_IN[measure]}: {lead}")
            if target := targets.get((ours, other, measure)):
                lines[-1] += f"; target {target.times:g}: {target.verdict(results)}"
    if name == "crowd_gc" and (gain := gain_with_threshold(results)):
        lines.append(f"tellask with the option over {NAMES['first']} at Python's default, in speed: {gain}")
    return lines
