"""The samples of a run, and the medians, ranges and leads that follow from them."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

from meters import Sample
from work import PEERS, WORKS, Work

WINDOW_SECONDS = 2
UNITS = {"s": "seconds", **{f"{each}/s": f"{each} a second" for each in ("events", "turns", "asks", "runs", "agents")}}


Measure = Callable[[Work, Sample], float]


def speed(work: Work, sample: Sample) -> float:
    return sample.seconds / sample.rounds if work.unit == "s" else sample.count / sample.seconds


def cpu_micros(work: Work, sample: Sample) -> float:
    """For each event, turn or request, in all processes but the mock model's."""
    return _all_cpu_seconds(sample) / sample.count * 1e6


def commits(work: Work, sample: Sample) -> float:
    return sample.commits / sample.rounds


def agent_kb(work: Work, sample: Sample) -> float:
    return (sample.peak_mb - sample.base_mb) * 2**10 / work.agents


def base_mb(work: Work, sample: Sample) -> float:
    return sample.base_mb


def cores(work: Work, sample: Sample) -> float:
    return _all_cpu_seconds(sample) / sample.seconds


def client_percent(work: Work, sample: Sample) -> float:
    return sample.cpu_seconds / _all_cpu_seconds(sample) * 100


def busiest_percent(work: Work, sample: Sample) -> float:
    """Shows whether one worker got most of the connections."""
    return max(sample.servers_cpu_seconds.values(), default=0) / _all_cpu_seconds(sample) * 100


def _all_cpu_seconds(sample: Sample) -> float:
    return sample.cpu_seconds + sum(sample.servers_cpu_seconds.values())


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return figure(self.median) + (f" ({figure(self.low)} to {figure(self.high)})" if self.low < self.high else "")

    def over(self, other: "Spread") -> "Spread | None":
        """The ratio of the medians, between the least and the greatest ratio of any two samples."""
        if min(self.low, other.low) <= 0:
            return None
        return Spread(self.median / other.median, self.low / other.high, self.high / other.low)


@dataclass
class Results:
    machine: str
    scale: float
    window_seconds: float
    versions: dict[str, str]
    samples: dict[str, dict[str, list[Sample]]] = field(default_factory=dict)
    """By work, and then by system."""
    failures: dict[str, dict[str, str]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    """How long each work took to measure."""

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Results":
        results = cls(**json.loads(path.read_text()))
        for by_system in results.samples.values():
            for samples in by_system.values():
                samples[:] = [Sample(**sample) for sample in samples]
        return results

    @property
    def is_full_size(self) -> bool:
        return self.scale == 1 and self.window_seconds >= WINDOW_SECONDS

    def work(self, name: str) -> Work:
        return WORKS[name].scaled(self.scale)

    def systems(self, name: str) -> list[str]:
        return list(self.samples.get(name, ()))

    def has_servers(self, name: str, system: str) -> bool:
        return any(sample.servers_cpu_seconds for sample in self.samples[name][system])

    def spread(self, name: str, system: str | None, measure: Measure = speed) -> Spread | None:
        values = [measure(self.work(name), sample) for sample in self.samples.get(name, {}).get(system, ())]
        return Spread(median(values), min(values), max(values)) if values else None

    def lead(self, name: str, other: str | None, measure: Measure = speed, ours: str = "tellask") -> Spread | None:
        """How many times better than the other system ours is, if both were measured."""
        mine, theirs = self.spread(name, ours, measure), self.spread(name, other, measure)
        if not (mine and theirs):
            return None
        return mine.over(theirs) if self._more_is_better(name, measure) else theirs.over(mine)

    def best_peer(self, name: str, measure: Measure = speed) -> str | None:
        best = max if self._more_is_better(name, measure) else min
        peers = [system for system in self.systems(name) if system in PEERS]
        return best(peers, key=lambda peer: self.spread(name, peer, measure).median, default=None)

    @staticmethod
    def _more_is_better(name: str, measure: Measure) -> bool:
        return measure is speed and WORKS[name].unit != "s"


def figure(number: float) -> str:
    """Three significant digits, which is more than any two runs share."""
    rounded = float(f"{number:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:#.3g}"
