"""The catalog of public tests, and markers that parametrize over it."""

import inspect
import re
from dataclasses import dataclass

import numpy as np
import pytest

from distkern import _core, equality, independence, screen

from . import oracles
from .datasets import sample_rows

CAPABILITIES = dict(_core.list_capabilities())


@dataclass(frozen=True)
class CatalogEntry:
    name: str
    array_count: int  # default number of blocks or samples, including a required `given`
    arguments: str  # name of the positional arguments in error messages
    min_rows: int  # minimum row count of the default data

    @property
    def is_paired(self):
        return self.name in independence.__all__

    @property
    def has_kernel(self):
        return self.name in oracles.KERNEL_TESTS

    @property
    def function(self):
        return getattr(independence if self.is_paired else equality, self.name)

    @property
    def requires_given(self):
        return self.arguments == "xy" and self.array_count == 3

    def supports(self, feature):
        return feature in CAPABILITIES[self.name]

    def __call__(self, *arrays, **options):
        if self.requires_given and len(arrays) == 3:
            return self.function(*arrays[:2], given=arrays[2], **options)
        return self.function(*arrays, **options)

    def get_argument_pattern(self, k):
        """Returns a regex for the name of array `k` in error messages."""
        if self.arguments == "xy":
            return rf"\b{('x', 'y', 'given')[k]}\b"
        return re.escape(f"{self.arguments}[{k}]")

    def create_data(self, n=24, *, width=2, kind="normal", array_count=None, effect=0.0, seed=0):
        """Returns blocks of `n` rows, or samples of `n` rows in total. `effect=0` is the null."""
        rng = np.random.default_rng([seed, n, width])
        array_count = array_count or self.array_count
        if self.is_paired:
            first, *rest = (sample_rows(rng, n, width, kind) for _ in range(array_count))
            return [first, *(block + effect * first for block in rest)]
        samples = np.array_split(sample_rows(rng, n, width, kind), array_count)
        return [x + effect * k for k, x in enumerate(samples)]

    def pool_arrays(self, arrays):
        """Returns row-aligned arrays and their keywords: `groups` for a test of equality."""
        if self.is_paired:
            return list(arrays), {}
        rows, codes = oracles.pool_samples(arrays)
        return [rows], {"groups": codes}


PUBLIC_TESTS = {
    entry.name: entry
    for entry in (
        CatalogEntry("distance_covariance", 2, "xy", 2),
        CatalogEntry("hsic", 2, "xy", 2),
        CatalogEntry("dhsic", 3, "blocks", 6),
        CatalogEntry("distance_multivariance", 3, "blocks", 2),
        CatalogEntry("energy_distance", 2, "samples", 2),
        CatalogEntry("ball_divergence", 2, "samples", 2),
        CatalogEntry("mmd", 2, "samples", 4),
        CatalogEntry("permanova", 2, "samples", 3),
        CatalogEntry("partial_distance_covariance", 3, "xy", 4),
        CatalogEntry("conditional_hsic", 3, "xy", 20),
    )
}
# The tests without covariates, which `replay.create_plan` supports.
CORE_TESTS = {
    name: test
    for name, test in PUBLIC_TESTS.items()
    if "given" not in inspect.signature(test.function).parameters
}


def parametrize_tests(*names, where=lambda test: True):
    selected = [name for name in names or CORE_TESTS if where(PUBLIC_TESTS[name])]
    return pytest.mark.parametrize("test", [PUBLIC_TESTS[name] for name in selected], ids=selected)


public_tests = parametrize_tests(*PUBLIC_TESTS)
core_tests = parametrize_tests()
independence_tests = parametrize_tests(where=lambda test: test.is_paired)
equality_tests = parametrize_tests(where=lambda test: not test.is_paired)
kernel_tests = parametrize_tests(where=lambda test: test.has_kernel)
exponent_tests = parametrize_tests(
    "distance_covariance", "distance_multivariance", "energy_distance"
)
mutual_tests = parametrize_tests("dhsic", "distance_multivariance")
k_sample_tests = parametrize_tests("energy_distance", "ball_divergence")

MONTE_CARLO = {"calibration": "monte-carlo", "n_resamples": 199, "rng": 7}


FAST_OPTIONS = {"calibration": "monte-carlo", "n_resamples": 49, "rng": 7}


def _wrap_test(test):
    if test.is_paired:
        return lambda x, y, **options: test(x, y, **FAST_OPTIONS | options)
    return lambda x, y, **options: test(x, groups=y, **FAST_OPTIONS | options)


# Each takes data and a second argument: data in PAIRED_CALLS, labels in GROUPED_CALLS.
PAIRED_CALLS = {name: _wrap_test(test) for name, test in CORE_TESTS.items() if test.is_paired}
PAIRED_CALLS["screen-target"] = lambda x, y, **options: screen.columns(
    x, y, **FAST_OPTIONS | options
)
GROUPED_CALLS = {name: _wrap_test(test) for name, test in CORE_TESTS.items() if not test.is_paired}
GROUPED_CALLS["screen-between"] = lambda x, y, **options: screen.columns(
    x, groups=y, **FAST_OPTIONS | options
)
GROUPED_CALLS["screen-groups"] = lambda x, y, **options: screen.groups(
    x, y, **FAST_OPTIONS | options
)
CALLS = PAIRED_CALLS | GROUPED_CALLS
CALLS["screen-pairs"] = lambda x, y, **options: screen.pairs(x, **FAST_OPTIONS | options)
CALLS["distance_correlation"] = lambda x, y, strata=None, **options: (
    independence.distance_correlation(x, y, **options)
)


def parametrize_cases(table, argument="case"):
    return pytest.mark.parametrize(argument, table.values(), ids=list(table))
