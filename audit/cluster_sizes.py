"""Clusters of unequal size: the type I error rate, and the power that keeping their rows gives."""

from functools import partial

import numpy as np
from scipy import stats

from audit.bounds import compute_margin
from audit.run import Run
from audit.trials import compute_pvalue
from benchmarks.distributions import Array
from benchmarks.markdown import Table

RESAMPLE_COUNT = 199
MAX_ERROR_RATE = 0.075
MAX_POWER_LOSS = 0.05
TESTS = ("energy_distance", "mmd", "permanova")
Generator = np.random.Generator


def simulate_groups(
    counts: tuple[int, int], shift: float, deviation: float, rng: Generator
) -> list[float]:
    """Each test's p-value, and then that of Welch's test of the clusters' means."""
    groups = np.repeat([0, 1], counts)
    sizes = rng.integers(5, 16, len(groups)) * np.where(groups, 10, 1)
    clusters = np.repeat(np.arange(len(groups)), sizes)
    effects = deviation * rng.standard_normal(len(groups)) + shift * groups
    values = effects[clusters] + rng.standard_normal(len(clusters))
    options = {"groups": groups[clusters], "clusters": clusters, "n_resamples": RESAMPLE_COUNT}
    means = np.bincount(clusters, values) / sizes
    welch = stats.ttest_ind(means[groups == 0], means[groups == 1], equal_var=False)
    return [*(compute_pvalue(test, [values], rng, **options) for test in TESTS), welch.pvalue]


def simulate_tiny_cluster(rng: Generator) -> list[float]:
    """The p-values of 15 clusters of 1,000 rows, with a cluster of 3 rows and without it."""
    clusters = np.repeat(np.arange(16), [1000] * 15 + [3])
    effects = 0.2 * (rng.standard_normal(16) + 0.4 * rng.standard_normal((2, 16)))
    blocks = effects[:, clusters] + rng.standard_normal((2, len(clusters)))
    return [
        compute_pvalue("distance_covariance", blocks[:, :end], rng, clusters=clusters[:end])
        for end in (None, -3)
    ]


def format_rates(rates: Array) -> list[str]:
    return [f"{rate:.3f}" for rate in rates]


def report_section(run: Run) -> None:
    count = 100 if run.small else 2000
    max_rate = MAX_ERROR_RATE + run.small * compute_margin(MAX_ERROR_RATE, count)
    max_loss = MAX_POWER_LOSS + run.small * compute_margin(MAX_POWER_LOSS, count)
    caption = (
        f"**Clusters ten times smaller in one group.** Rejection rates at 0.05 on {count:,} data "
        "sets, with 5 to 15 rows a cluster against 50 to 150. Without a shift they must be at most "
        f"{max_rate:.3f}. With one, they must be within {max_loss:.2f} of Welch's test of "
        "the clusters' means."
    )
    headings = ("Clusters", "Shift", "Clusters' deviation", *(f"`{test}`" for test in TESTS))
    table = Table(caption, *headings, "Welch", "Result")
    designs = [((10, 10), 0.0, 0.0), ((10, 20), 0.3, 0.2)]
    if not run.small:
        nulls = [(counts, 0.0, 0.0) for counts in ((3, 7), (5, 5), (9, 9), (10, 30), (30, 10))]
        shifted = [((10, 10), 0.3, 0.1), ((20, 10), 0.3, 0.2), ((20, 20), 0.4, 0.5)]
        designs = [*nulls, ((10, 30), 0.0, 0.2), *designs, *shifted]
    for counts, shift, deviation in designs:
        cells = (f"{counts[0]} : {counts[1]}", str(shift), str(deviation))
        if run.is_selected(name := "cluster sizes " + " ".join(cells)):
            simulate = partial(simulate_groups, counts, shift, deviation)
            *rates, welch = np.mean(run.run_trials(name, simulate, count) <= 0.05, axis=0)
            passed = min(rates) >= welch - max_loss if shift else max(rates) <= max_rate
            run.record_row(table, *cells, *format_rates([*rates, welch]), passed=bool(passed))

    if run.is_selected(name := "cluster sizes tiny cluster"):
        count //= 5
        caption = (
            f"Power of `distance_covariance` on {count} data sets of 15 clusters of 1,000 rows."
        )
        table = Table(caption, "With a cluster of 3 rows", "Without", "Result")
        rates = np.mean(run.run_trials(name, simulate_tiny_cluster, count) <= 0.05, axis=0)
        run.record_row(
            table, *format_rates(rates), passed=bool(rates[0] >= rates[1] - MAX_POWER_LOSS)
        )
