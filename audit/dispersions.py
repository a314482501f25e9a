"""PERMANOVA's type I error rate under equal centroids and unequal dispersions, and its power."""

from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from audit import trials
from audit.bounds import compute_margin
from audit.run import Run
from benchmarks.distributions import Array
from benchmarks.markdown import Table

RESAMPLE_COUNT = 199
MAX_ERROR_RATE = 0.085
COLUMN_COUNTS = (1, 5, 20, 200)
# The rate is bounded from this many columns on, and otherwise only reported.
MIN_BOUNDED_COLUMNS = {"normal": 1, "exponential": 5, "log-normal": np.inf}
Generator = np.random.Generator


def compute_pvalue(rows: Array, groups: Array, rng: Generator, given: Array | None = None) -> float:
    options = trials.get_monte_carlo_options(RESAMPLE_COUNT)
    return trials.compute_pvalue("permanova", [rows], rng, groups=groups, given=given, **options)


class NullDesign(NamedTuple):
    distribution: str
    covariates: str
    sizes: tuple[int, ...]
    # The first group's standard deviation over the others'.
    scale: float

    def simulate_noise(self, shape: tuple[int, int], rng: Generator) -> Array:
        if self.distribution == "normal":
            return rng.standard_normal(shape)
        if self.distribution == "exponential":
            return rng.exponential(size=shape) - 1
        return np.asarray(rng.lognormal(size=shape) - np.exp(0.5))

    def compute_pvalues(self, rng: Generator) -> list[float]:
        groups = np.repeat(np.arange(len(self.sizes)), self.sizes)
        is_first = groups == 0
        rows = self.simulate_noise((len(groups), max(COLUMN_COUNTS)), rng)
        rows[is_first] *= self.scale
        given = None
        if self.covariates == "two numbers":
            given = rng.standard_normal((len(groups), 2)) + is_first[:, None] / 2
            rows += given @ rng.normal(0, 3, (2, rows.shape[1]))
        elif self.covariates == "three labels":
            sites = np.arange(len(groups)) % np.where(is_first, 4, 3) % 3
            rows += rng.normal(0, 3, (3, rows.shape[1]))[sites]
            given = np.array(list("abc"))[sites]
        return [compute_pvalue(rows[:, :count], groups, rng, given) for count in COLUMN_COUNTS]


def simulate_dispersed_batch(rng: Generator) -> float:
    index = np.arange(120)
    in_batch = index < 40
    rows = rng.standard_normal((120, 20)) * (1 + in_batch / 2)[:, None]
    return compute_pvalue(rows, index % np.where(in_batch, 2, 20) == 0, rng, in_batch)


def simulate_wide_pairs(has_number: bool, rng: Generator) -> float:
    index = np.arange(24)
    rows = rng.standard_normal((24, 200)) + (index % 2 / 4)[:, None]
    given = {"pair": (index // 2).astype(str)}
    if has_number:
        given["dose"] = rng.standard_normal(24)
    return compute_pvalue(rows, index % 2, rng, given)


def simulate_sparse_counts(rng: Generator) -> float:
    groups = np.repeat([0, 1], [10, 200])
    return compute_pvalue(rng.poisson(np.where(groups, 0.05, 1.0)), groups, rng)


# Each design's simulation, and the range in which its rejection rate must lie.
SPECIAL_DESIGNS = {
    "No effect; a dispersed batch holds most of one group": (simulate_dispersed_batch, 0, 0.075),
    "12 pairs as `given`, 200 columns shifted by 0.25": (
        partial(simulate_wide_pairs, False),
        0.9,
        1,
    ),
    "The same, with a number in `given` too": (partial(simulate_wide_pairs, True), 0.8, 1),
    "Poisson counts of mean 1 and 0.05, 10 against 200 rows": (simulate_sparse_counts, 0.8, 1),
}


def list_nulls(small: bool) -> list[NullDesign]:
    if small:
        return [NullDesign("normal", given, (10, 50), 3) for given in ("none", "two numbers")]
    covariates = ("none", "two numbers", "three labels")
    designs = [((10, 10), 3), ((10, 20), 3), ((10, 50), 3), ((10, 50), 1 / 3), ((10, 20, 50), 3)]
    nulls = [
        NullDesign(distribution, given, *design)
        for distribution, given, design in product(("normal", "exponential"), covariates, designs)
    ]
    nulls += [NullDesign("log-normal", "none", (10, 50), scale) for scale in (3, 1 / 3)]
    return nulls + [NullDesign("normal", "none", (size, 30), 3) for size in (1, 2, 5)]


def report_section(run: Run) -> None:
    count = 200 if run.small else 2000
    max_rate = MAX_ERROR_RATE + run.small * compute_margin(MAX_ERROR_RATE, count)
    caption = (
        f"**Unequal dispersions.** Rejection rates at 0.05 on {count:,} data sets with equal "
        f"centroids. With ten or more rows a group they must be at most {max_rate:.3f} on "
        "normal data, and on exponential data of five or more columns."
    )
    headings = ("Data", "`given`", "Rows", "First group's scale")
    table = Table(caption, *headings, *(f"Width {k}" for k in COLUMN_COUNTS), "Result")
    for null in list_nulls(run.small):
        cells = (*null[:2], " : ".join(map(str, null.sizes)), f"{null.scale:.2g}")
        if run.is_selected(name := "dispersions " + " ".join(cells)):
            rates = np.mean(run.run_trials(name, null.compute_pvalues, count) <= 0.05, axis=0)
            bounded = rates[np.array(COLUMN_COUNTS) >= MIN_BOUNDED_COLUMNS[null.distribution]]
            is_bounded = len(bounded) and min(null.sizes) >= 10
            passed = bool(bounded.max() <= max_rate) if is_bounded else None
            run.record_row(table, *cells, *(f"{rate:.3f}" for rate in rates), passed=passed)

    caption = f"Rejection rates at 0.05 on {count:,} data sets."
    table = Table(caption, "Design", "Required", "Rate", "Result")
    for design, (simulate, low, high) in SPECIAL_DESIGNS.items():
        if run.is_selected(name := f"dispersions {design}"):
            rate = float(np.mean(run.run_trials(name, simulate, count) <= 0.05))
            tolerance = run.small * compute_margin(low or high, count)
            required = f"at least {low}" if low else f"at most {high}"
            passed = low - tolerance <= rate <= high + tolerance
            run.record_row(table, design, required, f"{rate:.3f}", passed=passed)
