"""Approximate p-values far in the tail, against a long Monte Carlo run."""

from collections.abc import Iterator
from itertools import product
from math import log

import numpy as np

from audit.approximate import COLUMNS, DISTRIBUTIONS
from audit.run import Run, create_generator
from audit.trials import compute_pvalue, get_monte_carlo_options, simulate_null_data
from benchmarks.catalog import APPROXIMABLE, EQUALITY, MUTUAL
from benchmarks.distributions import Array
from benchmarks.markdown import Table

ROW_COUNT = 500
RESAMPLE_COUNT = 10**7
TARGET_PVALUE = 1e-5
# Bounds the tuned p-value's ratio to the target, and the Monte Carlo p-value's ratio to it.
MAX_RATIO = 2


def iter_increasing_effects(
    test: str, distribution: str, rng: np.random.Generator
) -> Iterator[list[Array]]:
    """Data sets with one more row moved to the alternative each.

    Rows are replaced rather than shifted, so that five-level data keep five levels.
    """
    x, y = simulate_null_data(test, ROW_COUNT, distribution, COLUMNS, rng)
    if test in EQUALITY:
        others = [
            simulate_null_data(test, ROW_COUNT, distribution, COLUMNS, rng)[1] for _ in range(4)
        ]
        alternative = np.max(others, axis=0)
    else:
        alternative = x
    for rows in range(len(y) + 1):
        yield [x, np.concatenate([alternative[:rows], y[rows:]])]


def compute_tail_pvalues(name: str, test: str, distribution: str) -> tuple[float, float]:
    rng = create_generator(name)
    candidates = []
    # The p-value is not monotone in the effect, so continue past the target and take the nearest.
    for data in iter_increasing_effects(test, distribution, rng):
        pvalue = compute_pvalue(test, data, rng, calibration="approximate")
        if pvalue < TARGET_PVALUE / 100:
            break
        candidates.append((pvalue, data))
    pvalue, data = min(candidates, key=lambda pair: abs(log(pair[0] / TARGET_PVALUE)))
    return pvalue, compute_pvalue(test, data, rng, **get_monte_carlo_options(RESAMPLE_COUNT))


def report_section(run: Run) -> None:
    if run.small:
        return
    caption = (
        f"**Far tail.** One data set a row, n = {ROW_COUNT}, one column, its effect tuned until "
        f"the approximate p-value is within {MAX_RATIO}x of {TARGET_PVALUE:.0e}. The p-value "
        f"counted from {RESAMPLE_COUNT:,} resamples has a standard error of about 10%."
    )
    ratio = f"Ratio (at least {1 / MAX_RATIO:g})"
    table = Table(caption, "Test", "Data", "Approximate", "Counted", ratio, "Result")
    futures = {
        (test, distribution): run.pool.submit(compute_tail_pvalues, name, test, distribution)
        for test, distribution in product(APPROXIMABLE, DISTRIBUTIONS)
        if test not in MUTUAL and run.is_selected(name := f"tail {test} {distribution}")
    }
    for (test, distribution), future in futures.items():
        pvalue, monte_carlo_pvalue = future.result()
        passed = (
            TARGET_PVALUE / MAX_RATIO <= pvalue <= TARGET_PVALUE * MAX_RATIO
            and pvalue >= monte_carlo_pvalue / MAX_RATIO
        )
        cells = (f"{pvalue:.2e}", f"{monte_carlo_pvalue:.2e}", f"{pvalue / monte_carlo_pvalue:.2f}")
        run.record_row(table, f"`{test}`", distribution, *cells, passed=passed)
