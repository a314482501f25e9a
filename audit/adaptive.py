"""An adaptive bandwidth's type I error rate, and its power against the grid's best kernel."""

from collections.abc import Callable
from functools import partial

import numpy as np

from audit.bounds import (
    are_rates_within_bounds,
    compute_margin,
    compute_type_i_bounds,
    format_rates,
)
from audit.run import Run
from audit.trials import (
    compute_pvalue,
    get_monte_carlo_options,
    simulate_null_data,
    simulate_pvalue,
)
from benchmarks.catalog import get_test_function
from benchmarks.distributions import Array
from benchmarks.markdown import Table

ROW_COUNT = 100
RESAMPLE_COUNT = 199
MAX_POWER_LOSS = 0.3
LOG2_BANDWIDTH_FACTORS = {
    "mmd": [(k,) for k in (0, 1, -1, -2, -3, -4, -5)],
    "hsic": [(0, 0), (-1, -1), (-2, -2), (-3, 0), (0, -3)],
}
Generator = np.random.Generator


def simulate_shift(rng: Generator) -> list[Array]:
    x, y = rng.standard_normal((2, ROW_COUNT, 2))
    return [x, y + 0.36]


def simulate_scale_change(rng: Generator) -> list[Array]:
    x, y = rng.standard_normal((2, ROW_COUNT, 2))
    return [x, 1.41 * y]


def simulate_cluster(rng: Generator) -> list[Array]:
    x, y = rng.standard_normal((2, ROW_COUNT, 2))
    is_in_cluster = rng.random(ROW_COUNT) < 0.085
    y[is_in_cluster] = 0.5 + 0.03 * y[is_in_cluster]
    return [x, y]


def simulate_modulated_density(rng: Generator) -> list[Array]:
    x = rng.standard_normal(ROW_COUNT)
    candidates = rng.standard_normal(8 * ROW_COUNT)
    return [
        x,
        candidates[2 * rng.random(len(candidates)) < 1 + np.sin(12 * candidates)][:ROW_COUNT],
    ]


def simulate_blobs(rng: Generator) -> list[Array]:
    x, y = rng.standard_normal((2, ROW_COUNT, 2))
    y[:, 1] = 0.94 * y[:, 0] + np.sqrt(1 - 0.94**2) * y[:, 1]
    return [sample + 10 * rng.integers(3, size=(ROW_COUNT, 2)) for sample in (x, y)]


def simulate_sine(rng: Generator) -> list[Array]:
    x, noise = rng.standard_normal((2, ROW_COUNT))
    return [x, np.sin(8 * x) + 1.1 * noise]


ALTERNATIVES: dict[str, tuple[str, Callable[[Generator], list[Array]]]] = {
    "a shift": ("mmd", simulate_shift),
    "a change of scale": ("mmd", simulate_scale_change),
    "a small clump": ("mmd", simulate_cluster),
    "a fine ripple": ("mmd", simulate_modulated_density),
    "a grid of blobs": ("mmd", simulate_blobs),
    "y = sin(8 x) + noise": ("hsic", simulate_sine),
}


def simulate_pvalues(alternative: str, rng: Generator) -> list[float]:
    """Adaptive first, then each kernel of its grid, starting with the median's."""
    test, simulate = ALTERNATIVES[alternative]
    data = simulate(rng)
    medians = np.array(get_test_function(test)(*data, calibration=None, workers=1).bandwidths)
    grid = [
        tuple(medians * 2.0 ** np.array(exponents)) for exponents in LOG2_BANDWIDTH_FACTORS[test]
    ]
    bandwidths = [
        "adaptive",
        *(bandwidth if test == "hsic" else bandwidth[0] for bandwidth in grid),
    ]
    return [
        compute_pvalue(
            test, data, rng, bandwidth=bandwidth, **get_monte_carlo_options(RESAMPLE_COUNT)
        )
        for bandwidth in bandwidths
    ]


def report_section(run: Run) -> None:
    count = 200 if run.small else 5_000
    rate_bounds = compute_type_i_bounds(count)
    caption = (
        f"**Adaptive bandwidth.** Rates on {count:,} null data sets of 50 rows, with "
        f"{RESAMPLE_COUNT} resamples."
    )
    table = Table(caption, "Test", "Data", *(bound.heading for bound in rate_bounds), "Result")
    for test in LOG2_BANDWIDTH_FACTORS:
        for distribution in ("normal", "Cauchy"):
            if run.is_selected(name := f"adaptive level {test} {distribution}"):
                options = get_monte_carlo_options(RESAMPLE_COUNT) | {"bandwidth": "adaptive"}
                trial = partial(
                    simulate_pvalue,
                    test,
                    partial(simulate_null_data, test, 50, distribution, 2),
                    options,
                )
                pvalues = run.run_trials(name, trial, count)
                run.record_row(
                    table,
                    f"`{test}`",
                    distribution,
                    *format_rates(rate_bounds, pvalues),
                    passed=are_rates_within_bounds(rate_bounds, pvalues),
                )
    count = 100 if run.small else 400
    caption = f"Power at 0.05 on {count} data sets, with {ROW_COUNT} rows in each group or block."
    table = Table(caption, "Alternative", "Median", "Best single", "Adaptive", "Result")
    for alternative in ALTERNATIVES:
        if run.is_selected(name := f"adaptive power {alternative}"):
            adaptive, *single = np.mean(
                run.run_trials(name, partial(simulate_pvalues, alternative), count) <= 0.05, axis=0
            )
            cells = (f"{power:.2f}" for power in (single[0], max(single), adaptive))
            # A small run estimates the power loss with more sampling error.
            max_loss = MAX_POWER_LOSS + run.small * compute_margin(MAX_POWER_LOSS, count)
            run.record_row(
                table, alternative, *cells, passed=bool(adaptive >= max(single) - max_loss)
            )
