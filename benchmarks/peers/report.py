"""Medians, ranges and ratios, beside the targets."""

from dataclasses import dataclass
from statistics import median

from work import NAMES, PEERS, WORKS, Work

TIMES_THE_BEST_PEER = {"memory": 15, "sqlite": 20, "turns": 15, "http": 5, "sessions": 10, "import": 1}
TIMES_RESTATE = {"entities": 6, "at_once": 5, "in_turn": 3}
TIMES_THE_IDEAL = 1.6
CROWD_MB = 500
CROWD_SLOWDOWN = 1.5
SHARE_OF_THE_DISK = 0.5


@dataclass
class Results:
    machine: str
    scale: float
    repeats: int
    versions: dict[str, str]
    samples: dict[str, dict[str, list[dict[str, float]]]]
    """By work, and then by system."""

    def work(self, name: str) -> Work:
        return WORKS[name].scaled(self.scale)

    def values(self, name: str, system: str) -> list[float]:
        return [value(WORKS[name], sample) for sample in self.samples[name][system]]

    def medians(self, name: str) -> dict[str, float]:
        return {system: median(self.values(name, system)) for system in self.samples.get(name, ())}

    def micros_each(self, name: str, system: str) -> float:
        return median(sample["seconds"] / sample["count"] for sample in self.samples[name][system]) * 1e6

    def lead(self, name: str) -> tuple[float, str] | None:
        """How many times better than the best peer tellask is, and which peer that is."""
        medians = self.medians(name)
        if "tellask" not in medians:
            return None
        power = 1 if WORKS[name].unit.endswith("/s") else -1
        leads = [((medians["tellask"] / medians[peer]) ** power, peer) for peer in PEERS if peer in medians]
        return min(leads, default=None)


def value(work: Work, sample: dict[str, float]) -> float:
    if work.unit.endswith("/s"):
        return sample["count"] / sample["seconds"]
    return sample["peak_mb" if work.unit == "MB" else "seconds"]


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


def text(results: Results) -> str:
    lines = [results.machine, *(f"{NAMES[system]}: {version}" for system, version in results.versions.items())]
    if results.scale != 1:
        lines.append(f"The sizes are scaled by {results.scale:g}. The targets are meant for the full sizes.")
    for name, by_system in results.samples.items():
        work = results.work(name)
        lines += ["", f"{name}: {work.title}"]
        for system, middle in results.medians(name).items():
            values = results.values(name, system)
            spread = f"({figure(min(values))} to {figure(max(values))})"
            line = f"  {NAMES[system]:<14}{figure(middle):>9} {work.unit:<9}{spread:<22} n={len(values)}"
            if work.together:
                line += f"  {figure(results.micros_each(name, system))} us for each agent"
            lines.append(line + ("  (slow, so fewer repeats)" if len(values) < results.repeats else ""))
        if work.shape == "asks":
            lines += [f"  -> {lead}" for lead in _leads_at_asks(results, work)]
        elif "tellask" in by_system:
            lines += [f"  -> {verdict}" for verdict in _verdicts(results, work)]
    return "\n".join(lines)


def _verdicts(results: Results, work: Work) -> list[str]:
    medians = results.medians(work.name)
    ours = medians["tellask"]
    verdicts = []
    if lead := results.lead(work.name):
        times, peer = lead
        target = TIMES_THE_BEST_PEER.get(work.name)
        said = f"{times:.2f} times as good as the best peer, {NAMES[peer]}"
        verdicts.append(said + (_target(f"at least {target}", times >= target) if target else ""))
    if work.pause_seconds:
        times = ours / (work.steps * work.pause_seconds)
        verdicts.append(
            f"{times:.2f} times the ideal" + _target(f"at most {TIMES_THE_IDEAL}", times <= TIMES_THE_IDEAL)
        )
    if work.name == "crowd":
        verdicts.append(f"{ours:.0f} MB" + _target(f"under {CROWD_MB}", ours < CROWD_MB))
        if "tellask" in results.medians("live"):
            times = results.micros_each("crowd", "tellask") / results.micros_each("live", "tellask")
            said = f"{times:.2f} times the time for each agent at {results.work('live').agents:,}"
            verdicts.append(said + _target(f"at most {CROWD_SLOWDOWN}", times <= CROWD_SLOWDOWN))
    if "disk" in medians:
        share = ours / medians["disk"]
        target = "" if work.busy_seconds else _target(f"at least {SHARE_OF_THE_DISK}", share >= SHARE_OF_THE_DISK)
        verdicts.append(f"{share:.2f} of the rate of {NAMES['disk']}{target}")
    return verdicts


def _leads_at_asks(results: Results, work: Work) -> list[str]:
    medians = results.medians(work.name)
    leads = []
    for ours, peer in (("tellask", "restate"), ("served", "restate"), ("tellask", "dbos")):
        if ours in medians and peer in medians:
            times, target = medians[ours] / medians[peer], TIMES_RESTATE[work.name]
            said = f"{NAMES[ours]} is {times:.2f} times as fast as {NAMES[peer]}"
            has_target = (ours, peer) == ("tellask", "restate")
            leads.append(said + (_target(f"at least {target}", times >= target) if has_target else ""))
    return leads


def _target(bound: str, met: bool) -> str:
    return f"; target {bound}: {'met' if met else 'MISSED'}"
