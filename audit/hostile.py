"""The type I error rate of the approximate calibration on adversarial nulls."""

from functools import partial
from math import sqrt

import numpy as np
from scipy.stats import binom

from audit.adversarial_nulls import NULLS, SIZES
from audit.bounds import compute_margin
from audit.run import Run
from audit.trials import compute_pvalue_and_is_resampled, create_trial_options
from benchmarks.markdown import Table
from distkern import screen

# The maximum rejection rate at each significance level.
MAX_RATES = {0.05: 0.06, 0.001: 0.002, 0.0001: 0.0003}
# The Bonferroni threshold of a small run: a family-wise error rate of 0.05 over all cells.
CELL_ALPHA = 0.05 / (len(NULLS) * len(MAX_RATES))
SCREEN_ROWS = 300
SCREEN_COLUMNS = 100
SCREEN_COUNT = 1_000
MIN_EMPTY_SCREEN_FRACTION = 0.93


def run_trial(index: int, n: int, rng: np.random.Generator) -> tuple[float, bool]:
    data, options = NULLS[index].simulate(n, rng)
    return compute_pvalue_and_is_resampled(
        NULLS[index].test, data, rng, calibration="approximate", **options
    )


def report_nulls(run: Run) -> None:
    caption = (
        '**Adversarial nulls.** Rejection rates of `calibration="approximate"`. A rate passes if '
        "it is within its bound, give or take the error beside it: two standard errors at the "
        "bound."
    )
    headings = (f"At {alpha:g} (at most {bound:g})" for alpha, bound in MAX_RATES.items())
    table = Table(caption, "Test", "Data", "n", "Data sets", "Resampled", *headings, "Result")
    for index, null in enumerate(NULLS):
        for n, full_count in zip(SIZES, null.counts, strict=True):
            name = f"hostile {null.test} {null.data}, n = {n}"
            if not run.is_selected(name) or (run.small and n != 100):
                continue
            count = full_count // 40 if run.small else full_count
            pvalues, is_resampled = run.run_trials(name, partial(run_trial, index, n), count).T
            cells = []
            passed = True
            for alpha, bound in MAX_RATES.items():
                rate = np.mean(pvalues <= alpha)
                error = 2 * sqrt(bound * (1 - bound) / count)
                cells.append(f"{rate:.5f} ± {error:.5f}")
                # A small run expects far less than one rejection, where standard errors mislead.
                max_rate = (
                    binom.isf(CELL_ALPHA, count, bound) / count if run.small else bound + error
                )
                passed &= bool(rate <= max_rate)
            sizes = (f"{n:,}", f"{count:,}", f"{is_resampled.mean():.0%}")
            run.record_row(table, f"`{null.test}`", null.data, *sizes, *cells, passed=passed)


def simulate_empty_screen(test: str, rng: np.random.Generator) -> float:
    counts = rng.poisson(np.exp(rng.normal(-3, 1.5, SCREEN_COLUMNS)), (SCREEN_ROWS, SCREEN_COLUMNS))
    options = {"calibration": "approximate", **create_trial_options(rng)}
    if test == "energy_distance":
        groups = np.arange(SCREEN_ROWS) < SCREEN_ROWS // 10
        result = screen.columns(counts, groups=groups, **options)
    else:
        result = screen.columns(counts, rng.poisson(0.1, SCREEN_ROWS), **options)
    return float(not (result.pvalue_adjusted <= 0.05).any())


def report_screens(run: Run) -> None:
    count = 20 if run.small else SCREEN_COUNT
    min_fraction = MIN_EMPTY_SCREEN_FRACTION - (
        compute_margin(MIN_EMPTY_SCREEN_FRACTION, count) if run.small else 0
    )
    caption = (
        f"**Screens of sparse counts.** {count:,} approximate screens of {SCREEN_COLUMNS} null "
        f"columns of {SCREEN_ROWS} Poisson counts, whose rates are exp(N(-3, 1.5²))."
    )
    table = Table(
        caption, "Test", "Against", f"Found nothing (at least {min_fraction:.2f})", "Result"
    )
    targets = {"energy_distance": "groups split 1 : 9", "distance_covariance": "Poisson(0.1)"}
    for test, target in targets.items():
        if run.is_selected(name := f"hostile screen {test}"):
            fraction = run.run_trials(name, partial(simulate_empty_screen, test), count).mean()
            run.record_row(
                table, f"`{test}`", target, f"{fraction:.3f}", passed=bool(fraction >= min_fraction)
            )


def report_section(run: Run) -> None:
    report_nulls(run)
    report_screens(run)
