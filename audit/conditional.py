"""The type I error rate and power of the conditional test, which has no exact level."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from audit.bounds import RateBounds, compute_margin
from audit.conditional_confounders import ROW_COUNTS, simulate_dataset
from audit.conditional_designs import HARD, LINKS, PLAIN, ROUGH, VARIED, simulate_design
from audit.run import Run
from benchmarks.distributions import Array
from benchmarks.markdown import Table
from distkern.independence import conditional_hsic

# For each number of rows, the data sets of a plain design, a hard one, and any other.
SIZES = {200: (1_000, 1_000, 500), 2_000: (1_000, 400, 200), 20_000: (800, 200, 0)}
# The maximum rejection rate at each level, for a plain design and for any other.
PLAIN_BOUNDS, OTHER_BOUNDS = {0.05: 0.075, 0.01: 0.02}, {0.05: 0.1, 0.01: 0.04}
# The minimum mean power for each link, which is that of causal-learn's KCI, and over all three.
MIN_POWER = {"linear": 0.73, "square": 0.49, "signed": 0.47, "all": 0.72}
# The fraction of all calls on those designs that may raise the error of the check of fit.
MAX_ERROR_RATE = 0.01
# These confounders must also have power and raise seldom, at their size and at ten times that.
LEARNABLE = ("daily cycle", "weekend", "spatial field", "interactions")
MAX_CONFOUNDED_RATE = 0.1
MIN_CONFOUNDED_POWER = 0.7
NOISE_CORRELATION = 0.25
# For each multiple of a confounder's rows, the data sets under the null and with correlated noise.
CONFOUNDER_COUNTS = {1: (100, 20), 10: (50, 10)}


def compute_pvalue(x: Array, y: Array, given: Array) -> float:
    """NaN if the check of fit raises, which counts as not significant."""
    try:
        value = conditional_hsic(x, y, given=given, workers=1, progress=False).pvalue
    except ValueError as error:
        if "sampled too sparsely" not in str(error):
            raise
        return np.nan
    if not 0 <= value <= 1:
        raise ValueError(f"conditional_hsic gave the p-value {value}")
    return value


def simulate_design_pvalue(
    design: str, n: int, link: str | None, rng: np.random.Generator
) -> float:
    return compute_pvalue(*simulate_design(design, n, rng, link))


def simulate_pvalue(design: str, n: int, correlation: float, rng: np.random.Generator) -> float:
    return compute_pvalue(*simulate_dataset(design, n, rng, correlation))


def report_error_rates(
    run: Run, n: int, counts: tuple[int, int, int], all_pvalues: list[Array]
) -> None:
    caption = (
        f"**Conditional level.** Rejection rates on {n:,} rows. The bounds are 0.075 and 0.02, or "
        "0.1 and 0.04 beyond the plain designs."
    )
    table = Table(caption, "Design", "Data sets", "At 0.05", "At 0.01", "Errors", "Result")
    for designs, count in zip((PLAIN, HARD, VARIED | ROUGH), counts, strict=True):
        for design in designs if count else ():
            # The test suite has a few data sets of the rough designs, which are expensive.
            if run.small and design in ROUGH:
                continue
            if run.is_selected(name := f"conditional level {design} n={n}"):
                bounds = PLAIN_BOUNDS if design in PLAIN else OTHER_BOUNDS
                if run.small:
                    # So few data sets show only a gross failure.
                    bounds = {at: at + compute_margin(at, count) for at in bounds}
                bands = [RateBounds(at, 0, max_rate) for at, max_rate in bounds.items()]
                pvalues = run.run_trials(
                    name, partial(simulate_design_pvalue, design, n, None), count
                )
                rates = (f"{band.compute_rate(pvalues):.3f}" for band in bands)
                passed = all(band.is_satisfied(pvalues) for band in bands)
                all_pvalues.append(pvalues)
                errors = str(np.isnan(pvalues).sum())
                run.record_row(table, design, f"{count:,}", *rates, errors, passed=passed)


def report_power(run: Run, count: int, all_pvalues: list[Array]) -> None:
    caption = f"**Conditional power** at 0.05, on {count} data sets of 400 rows for each design."
    table = Table(caption, "Link", *PLAIN, "Mean", "At least", "Result")
    rates = {}
    for link in LINKS:
        trials = {
            f"conditional {link} {design}": partial(simulate_design_pvalue, design, 400, link)
            for design in PLAIN
        }
        pvalues = [run.run_trials(*trial, count) for trial in trials.items()]
        rates[link] = list(np.mean(np.array(pvalues) <= 0.05, axis=1))
        all_pvalues.extend(pvalues)
    rates["all"] = list(np.mean(list(rates.values()), axis=0))
    for link, min_power in MIN_POWER.items():
        mean, slack = (
            np.mean(rates[link]),
            compute_margin(min_power, count * len(PLAIN)) if run.small else 0,
        )
        cells = (f"{rate:.2f}" for rate in rates[link])
        run.record_row(
            table,
            link,
            *cells,
            f"{mean:.3f}",
            f"{min_power}",
            passed=bool(mean >= min_power - slack),
        )


def report_confounders(
    run: Run, multiple: int, designs: Sequence[str], counts: tuple[int, int]
) -> None:
    caption = (
        f"**Conditional test on rough confounders.** Rates at 0.05 on {counts[0]} null data sets, "
        f"and on {counts[1]} with a noise correlation of {NOISE_CORRELATION}."
    )
    table = Table(caption, "Design", "Rows", "Significant", "Errors", "Power", "Result")
    slack = compute_margin(MAX_CONFOUNDED_RATE, counts[0]) if run.small else 0
    for design in designs:
        n = multiple * ROW_COUNTS[design]
        if not run.is_selected(name := f"conditional confounder {design} n={n}"):
            continue
        null = run.run_trials(name, partial(simulate_pvalue, design, n, 0), counts[0])
        trial = partial(simulate_pvalue, design, n, NOISE_CORRELATION)
        alternative = run.run_trials(f"{name} power", trial, counts[1])
        rate = np.mean(null <= 0.05)
        error_rate = np.mean(np.isnan([*null, *alternative]))
        power = np.mean(alternative <= 0.05)
        passed = bool(rate <= MAX_CONFOUNDED_RATE + slack)
        if design in LEARNABLE:
            passed &= bool(error_rate <= MAX_CONFOUNDED_RATE and power >= MIN_CONFOUNDED_POWER)
        cells = (f"{value:.2f}" for value in (rate, error_rate, power))
        # No test can hold its error rate on a function that is neither learnable nor detectable.
        run.record_row(
            table, design, f"{n:,}", *cells, passed=None if design == "relu layer" else passed
        )


def report_section(run: Run) -> None:
    all_pvalues: list[Array] = []
    if run.is_selected("conditional power"):
        report_power(run, 20 if run.small else 100, all_pvalues)
    for n, counts in ({200: (100, 100, 100)} if run.small else SIZES).items():
        report_error_rates(run, n, counts, all_pvalues)
    if all_pvalues:
        is_error = np.isnan(np.concatenate(all_pvalues))
        table = Table("**Errors of the check of fit** in those calls.", "Calls", "Errors", "Result")
        passed = bool(is_error.mean() < MAX_ERROR_RATE)
        run.record_row(table, f"{len(is_error):,}", str(is_error.sum()), passed=passed)
    if run.small:
        report_confounders(run, 1, LEARNABLE, (10, 4))
    else:
        report_confounders(run, 1, list(ROW_COUNTS), CONFOUNDER_COUNTS[1])
        report_confounders(run, 10, LEARNABLE, CONFOUNDER_COUNTS[10])
