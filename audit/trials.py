"""Simulates a data set and tests it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.catalog import EQUALITY, get_default_part_count, get_test_function
from benchmarks.distributions import DISTRIBUTIONS, Array

Simulate = Callable[[np.random.Generator], Sequence[Array]]


def simulate_null_data(
    test: str, n: int, distribution: str, columns: int, rng: np.random.Generator
) -> list[Array]:
    """Independent blocks of n rows (three for a mutual test), or two groups split 2 : 3."""
    sizes = [2 * n // 5, n - 2 * n // 5] if test in EQUALITY else [n] * get_default_part_count(test)
    return [DISTRIBUTIONS[distribution](rng, (size, columns)) for size in sizes]


def create_trial_options(rng: np.random.Generator) -> dict[str, Any]:
    """A new seed per call, since the type I error rate is exact over seeds, and one thread."""
    return {"rng": int(rng.integers(2**63)), "workers": 1, "progress": False}


def get_monte_carlo_options(resample_count: int) -> dict[str, object]:
    # Explicit, because "auto" would enumerate small sets such as the 720 permutations of six rows.
    return {"calibration": "monte-carlo", "n_resamples": resample_count}


def compute_pvalue_and_is_resampled(
    test: str, data: Sequence[Array], rng: np.random.Generator, **options: object
) -> tuple[float, bool]:
    """The p-value, and whether the calibration used resamples."""
    result = get_test_function(test)(*data, **create_trial_options(rng), **options)
    value = float(result.pvalue)
    # NaN would never reject, and so pass every one-sided bound.
    if not 0 <= value <= 1:
        raise ValueError(f"{test} gave the p-value {value}")
    return value, result.n_resamples > 0


def compute_pvalue(
    test: str, data: Sequence[Array], rng: np.random.Generator, **options: object
) -> float:
    return compute_pvalue_and_is_resampled(test, data, rng, **options)[0]


def simulate_pvalue(
    test: str, simulate: Simulate, options: dict[str, object], rng: np.random.Generator
) -> float:
    return compute_pvalue(test, simulate(rng), rng, **options)
