"""The coverage of intervals on discrete, rare, nearly deterministic and clustered data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from audit.run import Run
from benchmarks.catalog import get_test_function
from benchmarks.distributions import Array
from benchmarks.markdown import Table

MIN_COVERAGE = 0.92
# The arguments and keywords of a call, from a generator and a multiplier of the sample size.
Simulate = Callable[[np.random.Generator, int], tuple[list[Array], dict[str, Any]]]


class Case(NamedTuple):
    test: str
    simulate: Simulate
    # None if it is estimated from larger samples.
    true_effect: float | None = None


def simulate_binary_pair(
    row_count: int, rate: float, phi: float, rng: np.random.Generator, multiplier: int
) -> tuple[list[Array], dict[str, Any]]:
    x, other = (rng.random((2, row_count * multiplier)) < rate) * 1.0
    return [x, np.where(rng.random(len(x)) < phi, x, other)], {}


def simulate_binary_groups(
    sizes: tuple[int, int], rates: tuple[float, float], rng: np.random.Generator, multiplier: int
) -> tuple[list[Array], dict[str, Any]]:
    pairs = zip(sizes, rates, strict=True)
    return [(rng.random(size * multiplier) < rate) * 1.0 for size, rate in pairs], {}


def simulate_contaminated_pair(
    kind: str, rng: np.random.Generator, multiplier: int
) -> tuple[list[Array], dict[str, Any]]:
    """Two columns of 50 rows that are equal, apart from 5% of independent rows."""
    shape = (2, 50 * multiplier)
    x, other = {
        "normal": rng.standard_normal(shape),
        "four-level": rng.integers(4, size=shape) * 1.0,
        "zero-inflated": rng.exponential(size=shape) * (rng.random(shape) < 0.2),
    }[kind]
    return [x, np.where(rng.random(len(x)) < 0.95, x, other)], {}


def simulate_unequal_dispersions(
    shift: float, rng: np.random.Generator, multiplier: int
) -> tuple[list[Array], dict[str, Any]]:
    small = shift + 3 * rng.standard_normal((15 * multiplier, 3))
    return [small, rng.standard_normal((100 * multiplier, 3))], {}


def simulate_clustered_groups(
    counts: tuple[int, int],
    size_ranges: tuple[tuple[int, int], tuple[int, int]],
    shift: float,
    rng: np.random.Generator,
    multiplier: int,
) -> tuple[list[Array], dict[str, Any]]:
    groups = np.repeat([0, 1], np.multiply(counts, multiplier))
    sizes = np.exp(rng.uniform(*np.log(size_ranges)[groups].T)).round().astype(int)
    clusters = np.repeat(np.arange(len(groups)), sizes)
    means = 0.5 * rng.standard_normal(len(groups)) + shift * groups
    return [rng.normal(means[clusters])], {"groups": groups[clusters], "clusters": clusters}


def simulate_clustered_pair(
    correlation: float, rng: np.random.Generator, multiplier: int
) -> tuple[list[Array], dict[str, Any]]:
    sizes = np.exp(rng.uniform(0, np.log(60), 30 * multiplier)).round().astype(int)
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    x, noise = 0.5 * rng.standard_normal((2, len(sizes)))
    y = correlation * x + np.sqrt(1 - correlation**2) * noise
    return [rng.normal(x[clusters]), rng.normal(y[clusters])], {"clusters": clusters}


def list_cases() -> dict[str, Case]:
    cases = {}
    for row_count, rate, phi in [
        (40, 0.5, 0.94),
        (100, 0.3, 0.98),
        (60, 0.05, 0.0),
        (60, 0.05, 0.5),
        (200, 0.05, 0.2),
        (200, 0.05, 0.5),
        (200, 0.05, 0.9),
        (1_000, 0.01, 0.3),
    ]:
        simulate = partial(simulate_binary_pair, row_count, rate, phi)
        label = f"{row_count:,} rows, {rate:.0%} ones, phi = {phi}"
        cases[label] = Case("distance_covariance", simulate, phi**2)
    for sizes, (p, q) in [
        ((30, 30), (0.05, 0.05)),
        ((60, 60), (0.08, 0.01)),
        ((100, 100), (0.15, 0.05)),
        ((20, 200), (0.1, 0.01)),
        ((20, 200), (0.08, 0.3)),
        ((20, 20), (0.97, 0.03)),
        ((10, 300), (0.9, 0.0)),
    ]:
        simulate = partial(simulate_binary_groups, sizes, (p, q))
        label = f"{sizes[0]} and {sizes[1]} rows, {p:.0%} and {q:.0%} ones"
        cases[label] = Case("energy_distance", simulate, (p - q) ** 2 / (p + q - 2 * p * q))
        cases[f"{label} "] = Case("mmd", simulate, 2 * (1 - np.exp(-0.5)) * (p - q) ** 2)
    for kind, test in [
        ("normal", "distance_covariance"),
        ("four-level", "hsic"),
        ("zero-inflated", "distance_covariance"),
    ]:
        simulate = partial(simulate_contaminated_pair, kind)
        cases[f"50 {kind} rows, 95% equal"] = Case(test, simulate)
    for test, shift in [("energy_distance", 0.0), ("mmd", 1.0)]:
        simulate = partial(simulate_unequal_dispersions, shift)
        cases[f"15 and 100 rows, deviations 3 and 1, shift {shift}"] = Case(test, simulate)
    for test, counts, ranges, shift in [
        ("energy_distance", (12, 12), ((2, 60), (2, 60)), 0.0),
        ("energy_distance", (12, 12), ((2, 60), (2, 60)), 1.0),
        ("energy_distance", (10, 30), ((2, 6), (20, 60)), 0.0),
        ("energy_distance", (10, 30), ((2, 6), (20, 60)), 1.0),
        ("mmd", (10, 30), ((2, 6), (20, 60)), 0.5),
        ("mmd", (6, 6), ((2, 60), (2, 60)), 1.0),
    ]:
        simulate = partial(simulate_clustered_groups, counts, ranges, shift)
        parts = (f"{k} clusters of {a} to {b}" for k, (a, b) in zip(counts, ranges, strict=True))
        cases[f"{' and '.join(parts)} rows, shift {shift}"] = Case(
            test, simulate, None if shift else 0.0
        )
    for test, correlation in [("distance_covariance", 0.0), ("hsic", 0.5), ("hsic", 0.95)]:
        simulate = partial(simulate_clustered_pair, correlation)
        cases[f"30 clusters of 1 to 60 rows, correlation {correlation}"] = Case(
            test, simulate, None if correlation else 0.0
        )
    return cases


def estimate_effect(case: Case, multiplier: int, rng: np.random.Generator) -> list[float]:
    arguments, options = case.simulate(rng, multiplier)
    options |= {"confidence_level": 0.95, "calibration": None, "workers": 1}
    result = get_test_function(case.test)(*arguments, **options)
    return [result.effect_corrected, *result.effect_interval]


def report_cases(run: Run) -> None:
    count = 150 if run.small else 2_000
    min_coverage = MIN_COVERAGE - 0.05 if run.small else MIN_COVERAGE
    caption = (
        f"**Intervals on difficult data.** Coverage of 95% intervals on {count:,} data sets, which "
        f"must be at least {min_coverage:.2f}, with no interval of zero width. The true effect is "
        "exact for binary data and without an effect, and otherwise the mean estimate on ten times "
        "as many rows or clusters. Clusters' sizes are log-uniform, and their means have half the "
        "deviation of their rows."
    )
    headings = ("True effect", "Coverage", "Mean width", "Zero width")
    table = Table(caption, "Test", "Data", *headings, "Result")
    for label, case in list_cases().items():
        if not run.is_selected(name := f"effects case {case.test} {label}"):
            continue
        true_effect = case.true_effect
        if true_effect is None:
            trial = partial(estimate_effect, case, 10)
            true_effect = run.run_trials(f"{name} truth", trial, count // 10)[:, 0].mean()
        _, low, high = run.run_trials(name, partial(estimate_effect, case, 1), count).T
        coverage = np.mean((low <= true_effect) & (true_effect <= high))
        zero_width_count = np.sum(~(low < high))
        cells = (f"{value:.3f}" for value in (true_effect, coverage, np.mean(high - low)))
        passed = bool(coverage >= min_coverage and zero_width_count == 0)
        run.record_row(
            table, f"`{case.test}`", label.strip(), *cells, str(zero_width_count), passed=passed
        )
