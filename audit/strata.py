"""The type I error rate under a batch effect, with and without `strata`."""

from functools import partial

import numpy as np

from audit.bounds import DATASET_COUNT, are_rates_within_bounds, compute_type_i_bounds, format_rates
from audit.run import Run
from audit.trials import compute_pvalue, get_monte_carlo_options, simulate_null_data
from benchmarks.catalog import EQUALITY, TESTS
from benchmarks.markdown import Table

RESAMPLE_COUNT = 999
BATCH = np.repeat(np.arange(4), 10)
SHIFT = 2.0 * BATCH[:, None]
# The groups are confounded with the batches, but each batch holds both.
GROUPS = np.concatenate([np.arange(10) < size for size in (8, 7, 3, 2)]).astype(int)


def simulate_pvalues(test: str, rng: np.random.Generator) -> list[float]:
    """Both p-values of one data set that is null inside each batch."""
    blocks = simulate_null_data(test, len(BATCH), "normal", 2, rng)
    options = get_monte_carlo_options(RESAMPLE_COUNT)
    if test in EQUALITY:
        blocks = [np.concatenate(blocks)]
        options["groups"] = GROUPS
    data = [block + SHIFT for block in blocks]
    return [compute_pvalue(test, data, rng, strata=strata, **options) for strata in (None, BATCH)]


def report_section(run: Run) -> None:
    count = 400 if run.small else DATASET_COUNT
    rate_bounds = compute_type_i_bounds(count)
    caption = (
        f"**Strata.** Rejection rates on {count:,} data sets of four batches of ten rows, "
        f"{RESAMPLE_COUNT} resamples each. A batch shifts every column, and group proportions "
        "differ by batch. The stratified test must keep the bounds and the free one must exceed "
        "them."
    )
    headings = (bound.heading for bound in rate_bounds)
    table = Table(caption, "Test", "Free, at the three levels", *headings, "Result")
    for test in TESTS:
        if run.is_selected(name := f"strata {test}"):
            unrestricted, stratified = run.run_trials(
                name, partial(simulate_pvalues, test), count
            ).T
            is_inflated = all(
                bound.compute_rate(unrestricted) > bound.high for bound in rate_bounds
            )
            cells = (
                ", ".join(format_rates(rate_bounds, unrestricted)),
                *format_rates(rate_bounds, stratified),
            )
            run.record_row(
                table,
                f"`{test}`",
                *cells,
                passed=is_inflated and are_rates_within_bounds(rate_bounds, stratified),
            )
