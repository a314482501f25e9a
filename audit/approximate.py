"""Rejection rates of the approximate p-values on null data, and the accuracy of large ones."""

from functools import partial
from itertools import product

import numpy as np

from audit.bounds import (
    DATASET_COUNT,
    RateBounds,
    are_rates_within_bounds,
    compute_margin,
    format_rates,
)
from audit.run import Run
from audit.trials import (
    create_trial_options,
    get_monte_carlo_options,
    simulate_null_data,
    simulate_pvalue,
)
from benchmarks.catalog import APPROXIMABLE, get_test_function
from benchmarks.markdown import Table

DISTRIBUTIONS = ("normal", "exponential", "five-level")
# One column gives the most skewed null, the hardest to fit.
COLUMNS = 1
BANDS = (RateBounds(0.05, 0.04, 0.06), RateBounds(0.001, 0, 0.002))
MAX_LARGE_PVALUE_ERROR = 0.03
# Wide kernels and exponents near 2 give matrices of low rank, whose null has the sharpest boundary.
LARGE_PVALUE_CALLS: list[tuple[str, dict[str, float]]] = [
    *((test, {}) for test in APPROXIMABLE),
    ("distance_covariance", {"exponent": 1.9}),
    ("hsic", {"bandwidth": 8.0}),
    ("mmd", {"bandwidth": 8.0}),
    ("partial_distance_covariance", {}),
    ("permanova", {}),
]


def widen_bounds(bound: RateBounds, count: int) -> RateBounds:
    """Widens each limit by the additional sampling error of `count` data sets."""
    below, above = (
        compute_margin(limit, count) - compute_margin(limit, DATASET_COUNT)
        for limit in (bound.low, bound.high)
    )
    return RateBounds(bound.level, bound.low - below, bound.high + above)


def measure_large_pvalue_error(
    test: str, options: dict[str, float], resample_count: int, rng: np.random.Generator
) -> float:
    """The error on the first simulated null data set whose approximate p-value is above 0.8."""
    for _ in range(1000):
        row_count = int(rng.choice([60, 100, 200]))
        distribution = str(rng.choice(DISTRIBUTIONS))
        column_count = int(rng.choice([1, 1, 2, 10]))
        base_test = {"permanova": "mmd", "partial_distance_covariance": "dhsic"}.get(test, test)
        data = simulate_null_data(base_test, row_count, distribution, column_count, rng)
        given = {"given": data.pop()} if test == "partial_distance_covariance" else {}
        call = partial(
            get_test_function(test), *data, **given, **options, **create_trial_options(rng)
        )
        result = call(calibration="approximate", n_resamples=19)
        if result.calibration == "approximate" and result.pvalue > 0.8:
            return float(result.pvalue - call(**get_monte_carlo_options(resample_count)).pvalue)
    raise RuntimeError(f"{test} gave no approximate p-value above 0.8")


def report_section(run: Run) -> None:
    _report_rates(run)
    _report_large_pvalues(run)


def _report_large_pvalues(run: Run) -> None:
    count = 2 if run.small else 50
    resample_count = 19_999
    caption = (
        f"**Large p-values.** The approximate p-value minus that of {resample_count:,} resamples, "
        f"on {count} null data sets with an approximate p-value above 0.8. They have 60 to 200 "
        "rows and 1 to 10 columns of normal, exponential or five-level data. The error must be "
        f"within {MAX_LARGE_PVALUE_ERROR}."
    )
    table = Table(caption, "Test", "Options", "Minimum", "Maximum", "Result")
    for test, options in LARGE_PVALUE_CALLS:
        label = ", ".join(f"`{key}={value}`" for key, value in options.items())
        if run.is_selected(name := f"approximate large {test} {label}"):
            trial = partial(measure_large_pvalue_error, test, options, resample_count)
            errors = run.run_trials(name, trial, count)
            passed = bool(np.abs(errors).max() <= MAX_LARGE_PVALUE_ERROR)
            cells = (f"{errors.min():+.3f}", f"{errors.max():+.3f}")
            run.record_row(table, f"`{test}`", label, *cells, passed=passed)


def _report_rates(run: Run) -> None:
    count, sizes = (300, (100,)) if run.small else (DATASET_COUNT, (100, 500))
    rate_bounds = [widen_bounds(bound, count) for bound in BANDS]
    caption = (
        f"**Approximate p-values.** Rejection rates on {count:,} null data sets with one column. "
        "Mutual tests have three blocks, and equality tests two groups split 2 : 3."
    )
    table = Table(caption, "Test", "Data", *(bound.heading for bound in rate_bounds), "Result")
    for test, n, distribution in product(APPROXIMABLE, sizes, DISTRIBUTIONS):
        data = f"{distribution}, n = {n}"
        if run.is_selected(name := f"approximate {test} {data}"):
            simulate = partial(simulate_null_data, test, n, distribution, COLUMNS)
            trial = partial(simulate_pvalue, test, simulate, {"calibration": "approximate"})
            pvalues = run.run_trials(name, trial, count)
            run.record_row(
                table,
                f"`{test}`",
                data,
                *format_rates(rate_bounds, pvalues),
                passed=are_rates_within_bounds(rate_bounds, pvalues),
            )
