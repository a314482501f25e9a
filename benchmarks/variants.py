"""Every public function with each of its keywords and kinds of input, at any size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist, squareform

from benchmarks import workloads
from benchmarks.catalog import EQUALITY, KERNEL, MUTUAL, PAIRWISE, TESTS
from benchmarks.distributions import Array
from benchmarks.timing import Call
from distkern import screen

RESAMPLE_COUNT = 199
# Columns or groups in a screen; either way it runs three tests.
SCREEN_SIZE = 3
PARTIAL = "partial_distance_covariance"
CONDITIONAL = "conditional_hsic"
GROUPED = (*EQUALITY, "permanova")


@dataclass(frozen=True)
class Variant:
    name: str
    # The variant that does the same work apart from one choice.
    baseline: "Variant | None" = None
    options: dict[str, object] = field(default_factory=dict, compare=False)
    # Keywords that take one label per row, each as a function of the row indices.
    labels: dict[str, Callable[[Array], object]] = field(default_factory=dict, compare=False)
    columns: int = workloads.COLUMNS
    groups: int = 2
    distribution: str = "normal"
    convert: Callable[[Array], object] = np.asarray

    def with_options(self, name: str, **options: object) -> "Variant":
        full_name = name if self.baseline is None else f"{self.name}, {name}"
        return replace(self, name=full_name, baseline=self, options=self.options | options)


def _to_distance_matrix(points: Array) -> Array:
    return np.asarray(squareform(pdist(points)))


def _to_float32_distances(points: Array) -> object:
    return _to_distance_matrix(points).astype(np.float32)


def _to_gram_matrix(points: Array) -> Array:
    return np.exp(-(_to_distance_matrix(points) ** 2) / (2 * workloads.COLUMNS))


def _bin_as_text(values: Array) -> object:
    return np.array(["low", "middle", "high"])[np.digitize(values, (-0.4, 0.4))]


def _to_mixed_frame(points: Array) -> object:
    return pd.DataFrame(points[:, 1:]).rename(columns=str).assign(label=_bin_as_text(points[:, 0]))


def _to_labels(points: Array) -> object:
    return _bin_as_text(points[:, 0])


MONTE_CARLO = Variant("plain")
STATISTIC_ONLY = MONTE_CARLO.with_options("no draws", calibration=None)
# Its resample count differs from the other variants', so it is its own baseline.
CYCLES = Variant("cycles", options={"calibration": "cycles", "n_resamples": 9_999})
DEFAULTS = MONTE_CARLO.with_options("defaults", **workloads.DEFAULTS)
APPROXIMATE = replace(
    MONTE_CARLO.with_options("approximate", calibration="approximate"), baseline=STATISTIC_ONLY
)
SERIAL = replace(
    MONTE_CARLO.with_options("serial", calibration="auto", serial=True), baseline=STATISTIC_ONLY
)


def with_one_column(variant: Variant) -> Variant:
    return replace(variant.with_options("one column"), columns=1)


def with_clusters(variant: Variant, size: int) -> Variant:
    return replace(
        variant.with_options(f"clusters of {size}"), labels={"clusters": lambda row: row // size}
    )


class BenchmarkTarget(NamedTuple):
    """A single test, or a screen that runs it."""

    test: str
    screen: str | None = None
    given: bool = False

    @property
    def name(self) -> str:
        test = f"`{self.test}`" + " with `given`" * (self.given and self.test == "permanova")
        return f"`screen.{self.screen}` of {test}" if self.screen else test

    @property
    def has_cycles(self) -> bool:
        return self.test in (*PAIRWISE, PARTIAL, "energy_distance", "mmd") or (
            self.test == "permanova" and not self.given
        )

    def iter_variants(self) -> Iterator[Variant]:
        yield MONTE_CARLO
        yield from self._iter_input_variants(MONTE_CARLO)
        if self.test == "distance_correlation":
            return
        yield STATISTIC_ONLY
        if self.test != "ball_divergence":
            yield APPROXIMATE
        if self.test != CONDITIONAL:
            yield replace(
                MONTE_CARLO.with_options("strata"), labels={"strata": lambda row: row % 4}
            )
        if not self.screen:
            yield from self._iter_calibration_variants()
            yield from self._iter_design_variants()

    def _iter_input_variants(self, base: Variant) -> Iterator[Variant]:
        if not self.screen:
            yield with_one_column(base)
        if self.test == CONDITIONAL:
            yield replace(base.with_options("labels"), convert=_to_labels)
            yield replace(base.with_options("mixed columns"), convert=_to_mixed_frame)
            return
        yield base.with_options("cosine", metric="cosine")
        # On continuous data all discrete distances would be equal.
        yield replace(base.with_options("discrete", metric="discrete"), distribution="three-level")
        if self.test in KERNEL:
            yield base.with_options("laplacian", kernel="laplacian")
            yield base.with_options("fixed bandwidth", bandwidth=2.0)
        elif self.test != "ball_divergence" and self != BenchmarkTarget("permanova", given=True):
            yield base.with_options("exponent 0.5", exponent=0.5)
        if self.screen:
            return
        yield base.with_options("standardized", metric="standardized")
        yield replace(
            base.with_options("mixed columns", metric="standardized"), convert=_to_mixed_frame
        )
        yield replace(base.with_options("labels", metric="discrete"), convert=_to_labels)
        forms = {
            "square": _to_distance_matrix,
            "float32": _to_float32_distances,
            "condensed": pdist,
        }
        for form, convert in forms.items() if self.test != PARTIAL else ():
            yield replace(
                base.with_options(f"precomputed {form}", metric="precomputed"), convert=convert
            )
        if self.test in KERNEL:
            yield replace(
                base.with_options("precomputed Gram", kernel="precomputed"), convert=_to_gram_matrix
            )

    def _iter_calibration_variants(self) -> Iterator[Variant]:
        yield MONTE_CARLO.with_options("stop_after", stop_after=20)
        yield MONTE_CARLO.with_options("omit", nan_policy="omit")
        if self.test != "ball_divergence":
            yield with_one_column(APPROXIMATE)
        if self.test in ("hsic", "mmd"):
            yield from (
                base.with_options("adaptive", bandwidth="adaptive")
                for base in (MONTE_CARLO, DEFAULTS)
            )
            yield MONTE_CARLO.with_options("three bandwidths", bandwidth={1.0, 2.0, 4.0})
        if self.test in (*PAIRWISE, "energy_distance", "mmd"):
            for base in (STATISTIC_ONLY, with_one_column(STATISTIC_ONLY)):
                yield base.with_options("interval", confidence_level=0.95)
        if self.test in GROUPED and self.test != "mmd":
            yield replace(MONTE_CARLO.with_options("ten groups"), groups=10)
        if self.has_cycles:
            yield from (
                CYCLES,
                replace(DEFAULTS, baseline=CYCLES),
                *self._iter_input_variants(DEFAULTS),
            )
        elif self.test == CONDITIONAL:
            yield DEFAULTS

    def _iter_design_variants(self) -> Iterator[Variant]:
        if self.test == CONDITIONAL:
            return
        # Covariates must be constant within clusters.
        if not self.given:
            yield from (
                with_clusters(STATISTIC_ONLY, 3),
                with_clusters(with_one_column(STATISTIC_ONLY), 3),
                with_clusters(MONTE_CARLO, 3),
            )
        if self.test in MUTUAL:
            yield replace(SERIAL, baseline=MONTE_CARLO)
        elif self.test not in GROUPED:
            yield from (
                SERIAL,
                replace(with_one_column(SERIAL), baseline=with_one_column(STATISTIC_ONLY)),
            )
            yield SERIAL.with_options("max_lag", max_lag=1)

    def create_call(self, variant: Variant, n: int, workers: int | None = None) -> Call:
        options: dict[str, object] = {"workers": workers}
        if self.test != "distance_correlation":
            options["n_resamples"] = RESAMPLE_COUNT
        options |= {name: label(np.arange(n)) for name, label in variant.labels.items()}
        build = self._create_screen_call if self.screen else self._create_single_call
        return build(variant, n, options | variant.options)

    def _create_single_call(self, variant: Variant, n: int, options: dict[str, object]) -> Call:
        count = 1 if self.test in GROUPED else 3 if self.test in MUTUAL else 2
        shapes = [(n, variant.columns)] * count
        *data, given = workloads.generate_arrays(*shapes, (n, 2), distribution=variant.distribution)
        if self.test in GROUPED:
            # Runs of three rows, so that each cluster lies in one group.
            options["groups"] = np.arange(n) // 3 % variant.groups
        if self.given:
            options["given"] = (
                _to_mixed_frame(given) if variant.convert is _to_mixed_frame else given
            )
        return workloads.create_call(self.test, [variant.convert(part) for part in data], **options)

    def _create_screen_call(self, variant: Variant, n: int, options: dict[str, object]) -> Call:
        table, target = workloads.generate_arrays(
            (n, SCREEN_SIZE), (n, 1), distribution=variant.distribution
        )
        # Without early stops, every variant makes the same number of resamples.
        keywords = workloads.build_options(test=self.test, stop_after=RESAMPLE_COUNT, **options)
        if self.screen == "pairs":
            return partial(screen.pairs, table, **keywords)
        if self.screen == "groups":
            return partial(screen.groups, table, np.arange(n) % SCREEN_SIZE, **keywords)
        if self.test in EQUALITY:
            return partial(screen.columns, table, groups=np.arange(n) * 2 // n, **keywords)
        return partial(screen.columns, table, target, **keywords)


SINGLE_TESTS = (
    *(BenchmarkTarget(test) for test in (*TESTS, "distance_correlation", "permanova")),
    *(BenchmarkTarget(test, given=True) for test in ("permanova", PARTIAL, CONDITIONAL)),
)
SCREENS = (
    *(BenchmarkTarget(test, "columns") for test in PAIRWISE + EQUALITY),
    *(BenchmarkTarget(test, "pairs") for test in PAIRWISE),
    *(BenchmarkTarget(test, "groups") for test in EQUALITY),
)
