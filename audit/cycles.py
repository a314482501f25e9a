"""The type I error rate and power of cycles, and the coverage of their `pvalue_interval`."""

from functools import partial

import numpy as np

from audit.bounds import (
    DATASET_COUNT,
    STANDARD_ERRORS,
    RateBounds,
    are_rates_within_bounds,
    compute_margin,
    format_rates,
)
from audit.run import Run
from audit.trials import compute_pvalue, create_trial_options
from benchmarks.catalog import EQUALITY, get_test_function
from benchmarks.distributions import Array
from benchmarks.markdown import Table

TESTS = ("distance_covariance", "hsic", "energy_distance", "mmd")
ROW_PATTERNS = ("normal", "Cauchy", "sorted", "trending", "periodic")
# Forty rows make 25 cycles, so that both levels are multiples of 1 / (B + 1).
ROW_COUNT = 40
RESAMPLE_COUNT = 999
CYCLES = {"calibration": "cycles", "n_resamples": RESAMPLE_COUNT}


def simulate_patterned_null(
    test: str, pattern: str, rng: np.random.Generator
) -> tuple[list[Array], dict[str, object]]:
    """One side has a pattern in its order. The other is exchangeable, so the null holds."""
    x, y = (rng.standard_cauchy if pattern == "Cauchy" else rng.standard_normal)((2, ROW_COUNT, 2))
    time = np.arange(ROW_COUNT)[:, None]
    if pattern == "sorted":
        x = np.sort(x, axis=0)
    x += {"trending": time / 4, "periodic": 3 * np.sin(np.pi * time / 4)}.get(pattern, 0)
    if test in EQUALITY:
        return [x], {"groups": rng.permutation(ROW_COUNT) < 16}
    return [x, y], {}


def simulate_null_pvalue(test: str, pattern: str, rng: np.random.Generator) -> float:
    data, options = simulate_patterned_null(test, pattern, rng)
    return compute_pvalue(test, data, rng, **options, **CYCLES)


def simulate_weak_effect(test: str, n: int, rng: np.random.Generator) -> list[Array]:
    x, y = rng.standard_normal((2, n, 2))
    size = 1 / np.sqrt(n)
    return [x[: n // 4] + 5 * size, y[n // 4 :]] if test in EQUALITY else [x, y + 2.5 * size * x]


def simulate_both_pvalues(test: str, n: int, rng: np.random.Generator) -> list[float]:
    data = simulate_weak_effect(test, n, rng)
    calibrations = ("cycles", "monte-carlo")
    return [
        compute_pvalue(test, data, rng, calibration=calibration, n_resamples=RESAMPLE_COUNT)
        for calibration in calibrations
    ]


def simulate_coverage(test: str, n: int, seed_count: int, rng: np.random.Generator) -> float:
    """The fraction of one data set's intervals that contain the p-value of a 100x longer run."""
    call = partial(get_test_function(test), *simulate_weak_effect(test, n, rng))
    reference_pvalue = call(
        calibration="monte-carlo", n_resamples=100 * RESAMPLE_COUNT, **create_trial_options(rng)
    ).pvalue
    intervals = (
        call(**CYCLES, **create_trial_options(rng)).pvalue_interval for _ in range(seed_count)
    )
    return float(np.mean([low <= reference_pvalue <= high for low, high in intervals]))


def report_section(run: Run) -> None:
    count = 300 if run.small else DATASET_COUNT
    rate_bounds = [
        RateBounds(
            level, level - compute_margin(level, count), level + compute_margin(level, count)
        )
        for level in (0.05, 0.001)
    ]
    caption = (
        f"**Cycles.** Rejection rates on {count:,} null data sets of {ROW_COUNT} rows and two "
        f"columns, with {RESAMPLE_COUNT} resamples. In the last three kinds, one side's rows "
        "follow a pattern."
    )
    table = Table(caption, "Test", "Rows", *(bound.heading for bound in rate_bounds), "Result")
    for test in TESTS:
        for pattern in ROW_PATTERNS if test in TESTS[::2] else ROW_PATTERNS[:1]:
            if run.is_selected(name := f"cycles level {test} {pattern}"):
                p = run.run_trials(name, partial(simulate_null_pvalue, test, pattern), count)
                run.record_row(
                    table,
                    f"`{test}`",
                    pattern,
                    *format_rates(rate_bounds, p),
                    passed=are_rates_within_bounds(rate_bounds, p),
                )
    _report_power(run)


def _report_power(run: Run) -> None:
    count, dataset_count, seed_count, n = (100, 4, 25, 50) if run.small else (2_000, 40, 50, 100)
    caption = (
        f"Power at 0.05 on {count:,} data sets of {n} rows with a weak effect, both ways on the "
        f"same data. The 95% interval for p is judged by {seed_count} seeds on each of "
        f"{dataset_count} data sets, against {100 * RESAMPLE_COUNT:,} Monte Carlo resamples."
    )
    table = Table(caption, "Test", "Cycles", "Monte Carlo", "Interval covers", "Result")
    for test in TESTS:
        if run.is_selected(name := f"cycles power {test}"):
            rejected = run.run_trials(name, partial(simulate_both_pvalues, test, n), count) <= 0.05
            differences = np.diff(rejected.astype(float), axis=1)
            coverage = run.run_trials(
                name + " interval", partial(simulate_coverage, test, n, seed_count), dataset_count
            ).mean()
            is_power_equal = abs(differences.sum()) <= STANDARD_ERRORS * np.sqrt(
                np.square(differences).sum()
            )
            passed = bool(
                is_power_equal
                and coverage >= 0.95 - compute_margin(0.05, dataset_count * seed_count)
            )
            cells = (f"{value:.3f}" for value in (*rejected.mean(axis=0), coverage))
            run.record_row(table, f"`{test}`", *cells, passed=passed)
