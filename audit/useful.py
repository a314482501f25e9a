"""On typical data the approximation needs no resamples, and gives very small p-values."""

from functools import partial
from itertools import product

import numpy as np

from audit.run import Run
from audit.trials import compute_pvalue, compute_pvalue_and_is_resampled, simulate_null_data
from benchmarks.catalog import APPROXIMABLE, EQUALITY
from benchmarks.markdown import Table

DISTRIBUTIONS = ("normal", "exponential")
NULL_ROWS = 300
MIN_FRACTION = 0.95
EFFECT_ROWS = 1_000
MAX_PVALUE = 1e-12
# At the last, a block equals the first to nine digits, or the groups are a billion apart.
EFFECTS = (1, 3, 30, 1e9)


def is_approximation_used(
    test: str, distribution: str, columns: int, rng: np.random.Generator
) -> float:
    data = simulate_null_data(test, NULL_ROWS, distribution, columns, rng)
    return not compute_pvalue_and_is_resampled(test, data, rng, calibration="approximate")[1]


def simulate_effect_pvalues(
    test: str, distribution: str, columns: int, rng: np.random.Generator
) -> list[float]:
    x, y, *rest = simulate_null_data(test, EFFECT_ROWS, distribution, columns, rng)
    shifted = (y + effect * (1 if test in EQUALITY else x) for effect in EFFECTS)
    return [compute_pvalue(test, [x, y, *rest], rng, calibration="approximate") for y in shifted]


def report_section(run: Run) -> None:
    null_count, effect_count = (40, 1) if run.small else (500, 20)
    caption = (
        f"**Usefulness.** The fraction of {null_count} null calls on {NULL_ROWS} rows that need no "
        "resamples. "
        f"Then the largest p-value of {effect_count} data sets of {EFFECT_ROWS:,} rows, each with "
        "effects from 1 to 1e9: that multiple of the first block is added to the second, or that "
        "shift to the second group. No p-value may rise with the effect."
    )
    headings = (f"No resamples (at least {MIN_FRACTION})", f"Largest p (below {MAX_PVALUE:g})")
    table = Table(caption, "Test", "Data", "Columns", *headings, "Rises", "Result")
    for test, distribution, columns in product(APPROXIMABLE, DISTRIBUTIONS, (1, 5)):
        if not run.is_selected(name := f"useful {test} {distribution}, {columns} columns"):
            continue
        fraction = run.run_trials(
            name, partial(is_approximation_used, test, distribution, columns), null_count
        ).mean()
        pvalues = run.run_trials(
            name, partial(simulate_effect_pvalues, test, distribution, columns), effect_count
        )
        increase_count = int((np.diff(pvalues) > 0).sum())
        passed = bool(
            fraction >= MIN_FRACTION and pvalues.max() < MAX_PVALUE and not increase_count
        )
        cells = (
            distribution,
            str(columns),
            f"{fraction:.3f}",
            f"{pvalues.max():.0e}",
            str(increase_count),
        )
        run.record_row(table, f"`{test}`", *cells, passed=passed)
