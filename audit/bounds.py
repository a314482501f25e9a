"""How far a simulated rejection rate may lie from its nominal value."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple

import numpy as np

from benchmarks.distributions import Array

ALPHAS = (0.01, 0.05, 0.10)
DATASET_COUNT = 20_000
STANDARD_ERRORS = 4


def compute_margin(rate: float, count: int) -> float:
    """Four standard errors of a proportion of `count` trials."""
    return STANDARD_ERRORS * sqrt(rate * (1 - rate) / count)


class RateBounds(NamedTuple):
    """The acceptable range of the rejection rate at a significance level."""

    level: float
    low: float
    high: float

    def compute_rate(self, pvalues: Array) -> float:
        return float(np.mean(pvalues <= self.level))

    def is_satisfied(self, pvalues: Array) -> bool:
        # Rounded, so that rounding error cannot fail a rate that equals a limit.
        return round(self.low, 12) <= self.compute_rate(pvalues) <= round(self.high, 12)

    @property
    def heading(self) -> str:
        limits = f"{self.low:.4f} to" if self.low > 0 else "at most"
        return f"At {self.level:g} ({limits} {self.high:.4f})"


def compute_type_i_bounds(count: int) -> list[RateBounds]:
    """The bounds on the type I error rate of an exact test, at each of `ALPHAS`."""
    half_widths = {level: max(0.005, compute_margin(level, count)) for level in ALPHAS}
    return [
        RateBounds(level, level - half_width, level + half_width)
        for level, half_width in half_widths.items()
    ]


def format_rates(rate_bounds: Sequence[RateBounds], pvalues: Array) -> list[str]:
    return [f"{bound.compute_rate(pvalues):.4f}" for bound in rate_bounds]


def are_rates_within_bounds(rate_bounds: Sequence[RateBounds], pvalues: Array) -> bool:
    return all(bound.is_satisfied(pvalues) for bound in rate_bounds)
