"""95% confidence intervals. Each value stands for one case, since the repeats of a case are not independent."""

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean, pstdev, stdev
from typing import TypeAlias

Interval: TypeAlias = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)
_T = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571}


def of_pass_rate(rates: Sequence[float]) -> Interval:
    """Agresti and Coull's: two passes and two failures are added, so that ten passes out of ten leave some doubt."""
    return _padded([*rates, 0, 0, 1, 1], 0)


def of_pass_rate_change(changes: Sequence[float]) -> Interval:
    """Bonett and Price's, for pairs: one case that got better and one that got worse are added."""
    return _padded([*changes, -1, 1], -1)


def of_mean(values: Sequence[float]) -> Interval | None:
    """Student's. Values that are all equal say nothing of the spread, on a scale that is not known."""
    if len(values) < 2 or not (spread := stdev(values)):
        return None
    mean, margin = fmean(values), _t_quantile(len(values) - 1) * spread / sqrt(len(values))
    return mean - margin, mean + margin


def _padded(values: Sequence[float], least: float) -> Interval:
    mean, margin = fmean(values), _Z * pstdev(values) / sqrt(len(values))
    return max(mean - margin, least), min(mean + margin, 1.0)


def _t_quantile(freedom: int) -> float:
    """Past the table, the Cornish-Fisher expansion is right to 0.1%."""
    z = _Z
    terms = z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384
    return _T.get(freedom) or sum(term / freedom**power for power, term in enumerate(terms))
