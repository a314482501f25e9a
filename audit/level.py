"""Rejection rates of the Monte Carlo tests on null data."""

from functools import partial

from audit.bounds import DATASET_COUNT, are_rates_within_bounds, compute_type_i_bounds, format_rates
from audit.run import Run
from audit.trials import get_monte_carlo_options, simulate_null_data, simulate_pvalue
from benchmarks.catalog import EQUALITY, MUTUAL, TESTS
from benchmarks.markdown import Table

RESAMPLE_COUNT = 999


def report_section(run: Run) -> None:
    count = 600 if run.small else DATASET_COUNT
    rate_bounds = compute_type_i_bounds(count)
    caption = (
        f"**Type I error rate.** Fraction of {count:,} null data sets with p at or below each "
        f"level, each with its own {RESAMPLE_COUNT} resamples. Pairwise tests have two bivariate "
        "blocks, mutual tests three univariate blocks, and equality tests two bivariate groups "
        "split 2 : 3. Ties may make a test conservative, so three-level data have only the upper "
        "bound."
    )
    table = Table(caption, "Test", "Data", *(bound.heading for bound in rate_bounds), "Result")
    upper_only = [bound._replace(low=0) for bound in rate_bounds]
    for test in TESTS:
        for distribution, n, checked_bounds in (
            ("normal", 15 if test in EQUALITY else 6, rate_bounds),
            ("Cauchy", 50, rate_bounds),
            ("three-level", 50, upper_only),
        ):
            data = f"{distribution}, n = {n}"
            if run.is_selected(name := f"level {test} {data}"):
                simulate = partial(
                    simulate_null_data, test, n, distribution, 1 if test in MUTUAL else 2
                )
                trial = partial(
                    simulate_pvalue, test, simulate, get_monte_carlo_options(RESAMPLE_COUNT)
                )
                pvalues = run.run_trials(name, trial, count)
                run.record_row(
                    table,
                    f"`{test}`",
                    data,
                    *format_rates(rate_bounds, pvalues),
                    passed=are_rates_within_bounds(checked_bounds, pvalues),
                )
