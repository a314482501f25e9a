"""The type I error rate and power of tests on clustered rows, such as cells from donors."""

from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from audit.bounds import compute_margin
from audit.run import Run
from audit.trials import compute_pvalue
from benchmarks.catalog import EQUALITY, TESTS, get_default_part_count
from benchmarks.distributions import Array
from benchmarks.markdown import Table

RESAMPLE_COUNT = 199
MAX_ERROR_RATE = 0.075
MIN_POWER = 0.8
# Each group's minimum and maximum number of rows per donor.
SIZES = {
    "10 to 500 rows": ((10, 500), (10, 500)),
    "10 to 20 against 250 to 500": ((10, 20), (250, 500)),
    "10 to 100 against 50 to 500": ((10, 100), (50, 500)),
}


class ClusterDesign(NamedTuple):
    donors: int
    sizes: str
    donor_effect: float
    # The within-donor standard deviation of the second group, relative to the first.
    scale_ratio: float = 1.0

    def simulate_pvalues(self, tests: tuple[str, ...], rng: np.random.Generator) -> list[float]:
        """Sizes are log-uniform. Tests of independence take the donors of both groups."""
        limits = np.log(np.repeat(SIZES[self.sizes], self.donors, axis=0))
        sizes = np.exp(rng.uniform(*limits.T)).round().astype(int)
        donor = np.repeat(np.arange(len(sizes)), sizes)
        group = donor // self.donors

        def simulate_block() -> Array:
            effects = self.donor_effect * rng.standard_normal(len(sizes))
            return np.asarray(
                effects[donor] + self.scale_ratio**group * rng.standard_normal(len(donor))
            )

        def run_test(test: str) -> float:
            options = {"clusters": donor, "n_resamples": RESAMPLE_COUNT}
            if test in EQUALITY:
                return compute_pvalue(test, blocks[:1], rng, groups=group, **options)
            return compute_pvalue(test, blocks[: get_default_part_count(test)], rng, **options)

        blocks = [simulate_block() for _ in range(3)]
        return [run_test(test) for test in tests]


def _simulate_rejection_rates(
    run: Run, design: ClusterDesign, tests: tuple[str, ...], count: int
) -> Array | None:
    name = "clusters " + " ".join(map(str, design))
    if not run.is_selected(name):
        return None
    return np.asarray(
        np.mean(run.run_trials(name, partial(design.simulate_pvalues, tests), count) <= 0.05, 0)
    )


def report_section(run: Run) -> None:
    count, donors = (50, [5]) if run.small else (1000, [5, 20])
    max_rate = (
        max(MAX_ERROR_RATE, 0.05 + compute_margin(0.05, count)) if run.small else MAX_ERROR_RATE
    )
    caption = (
        f"**Clusters.** Rejection rates at 0.05 on {count:,} null data sets, which must be at most "
        f"{max_rate:.3f}. Rows have standard deviation 1 around their donor's effect."
    )
    headings = ("Donors a group", "Rows a donor", "Donors' deviation")
    table = Table(caption, *headings, *(f"`{test}`" for test in TESTS), "Result")
    for design in map(ClusterDesign._make, product(donors, SIZES, (0.0, 0.5), [1.0])):
        if (rates := _simulate_rejection_rates(run, design, TESTS, count)) is not None:
            cells = (*map(str, design[:3]), *(f"{rate:.3f}" for rate in rates))
            run.record_row(table, *cells, passed=bool(rates.max() <= max_rate))

    count = 40 if run.small else 400
    caption = (
        f"**Spread alone.** Power on {count} data sets in which the second group's rows spread "
        f"twice as far, which donors' means cannot show. It must be {MIN_POWER} or more."
    )
    table = Table(caption, *headings, *(f"`{test}`" for test in EQUALITY), "Result")
    for design in (
        ClusterDesign(5, "10 to 500 rows", 0.0, 2.0),
        ClusterDesign(20, "10 to 500 rows", 0.5, 2.0),
    ):
        if (rates := _simulate_rejection_rates(run, design, EQUALITY, count)) is not None:
            cells = (*map(str, design[:3]), *(f"{rate:.3f}" for rate in rates))
            min_power = MIN_POWER - run.small * compute_margin(MIN_POWER, count)
            run.record_row(table, *cells, passed=bool(rates.min() >= min_power))
