"""After the first round, energy tests of columns continue with partial permutations."""

import os
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from unittest import mock

import numpy as np
import pytest
from scipy import sparse, stats

import distkern
from distkern import screen
from distkern.equality import energy_distance

from .support import replay
from .support.assertions import assert_same_screen

FIRST_ROUND_SIZE, STOP_AFTER = 9999, 20
OPTIONS = {"alpha": 1e-6, "adjust": None, "rng": 5}
pytestmark = pytest.mark.filterwarnings("ignore:.*unattainable")


def compute_energies(values, labels, sizes):
    """Returns the statistic of each labeling, from CDFs. Rows beyond `values` are zero."""
    grid, cdfs = np.unique(np.r_[values, 0]), []
    for group, size in enumerate(sizes):
        indicators = (labels == group).astype(float)
        zeros = size - indicators.sum(axis=1, keepdims=True)
        cdfs.append((indicators @ (values[:, None] <= grid) + zeros * (grid >= 0))[:, :-1] / size)
    return sum(
        2 * n * m / (n + m) * (first - second) ** 2 @ np.diff(grid)
        for (first, n), (second, m) in combinations(zip(cdfs, sizes, strict=True), 2)
    )


def count_resamples_until_stop(x, groups):
    sizes, values = np.bincount(groups), np.sort(x[x != 0])
    first = energy_distance(x, groups=groups, stop_after=STOP_AFTER, rng=OPTIONS["rng"])
    threshold = compute_energies(x, groups[None], sizes)[0] * (1 - 2**-26)
    exceeds, blocks = (
        np.zeros(0, bool),
        replay.generate_partial_labelings(OPTIONS["rng"], sizes, len(values)),
    )
    while first.exceedances + exceeds[FIRST_ROUND_SIZE:].sum() < STOP_AFTER:
        exceeds = np.r_[exceeds, compute_energies(values, next(blocks), sizes) >= threshold]
    return (
        FIRST_ROUND_SIZE
        + 1
        + np.flatnonzero(exceeds[FIRST_ROUND_SIZE:])[STOP_AFTER - 1 - first.exceedances]
    )


def create_borderline_columns(groups, shifted_group):
    """Returns two sparse columns of different density and sign, with p-values near 0.001."""
    rng, columns = np.random.default_rng(0), []
    for fraction, center in [(0.15, 2), (0.4, 0)]:
        x = rng.normal(center, 1, len(groups)) * (rng.random(len(groups)) < fraction)
        rows = np.flatnonzero(groups == shifted_group)
        for row in np.tile(rows, 200):
            result = energy_distance(x, groups=groups, stop_after=14, rng=OPTIONS["rng"])
            if result.exceedances < 14:
                break
            x[row] += 0.25
        columns.append(x)
    return np.column_stack(columns)


@pytest.mark.parametrize(
    ("sizes", "shifted_group"),
    [([30, 50], 0), ([20, 9, 30, 15, 6], 2), ([3, 125], 0), ([2, 160, 3], 2)],
    ids=str,
)
def test_later_rounds_match_replay_on_all_backends(sizes, shifted_group):
    groups = np.repeat(range(len(sizes)), sizes)
    table = create_borderline_columns(groups, shifted_group)
    result = screen.columns(table, groups=groups, **OPTIONS)
    assert result.n_resamples.tolist() == [count_resamples_until_stop(x, groups) for x in table.T]
    assert result.pvalue.tolist() == (STOP_AFTER / result.n_resamples).tolist()
    for name in distkern.instruction_sets():
        with mock.patch.dict(os.environ, DISTKERN_SIMD=name):
            repeated = screen.columns(sparse.csr_array(table), groups=groups, workers=1, **OPTIONS)
        assert repeated.pvalue.tolist() == result.pvalue.tolist(), name
    with ThreadPoolExecutor(1) as threads:
        for execution in ({"executor": threads}, {"max_memory": 400_000}):
            assert_same_screen(screen.columns(table, groups=groups, **OPTIONS, **execution), result)


def test_explicit_monte_carlo_matches_single_calls():
    groups = np.repeat([0, 1], [30, 50])
    table, options = (
        create_borderline_columns(groups, 0),
        {"groups": groups, "calibration": "monte-carlo"},
    )
    singles = [
        energy_distance(x, n_resamples=10**6, stop_after=20, rng=5, **options) for x in table.T
    ]
    result = screen.columns(table, **options, **OPTIONS)
    assert result.n_resamples.tolist() == [single.n_resamples for single in singles]
    assert result.n_resamples.min() > FIRST_ROUND_SIZE


@pytest.mark.parametrize(("n", "size", "one_count", "overlap"), [(60, 20, 12, 10), (400, 8, 24, 5)])
def test_later_rounds_match_hypergeometric_exceedance_rate(n, size, one_count, overlap):
    """A column of zeros and ones has a hypergeometric null. 50 seeds give 1,000 exceedances."""
    groups, x = np.arange(n) >= size, np.zeros((n, 1))
    x[:overlap] = x[n - one_count + overlap :] = 1
    rate = stats.hypergeom.sf(overlap - 1, n, one_count, size)
    resample_counts = [
        screen.columns(x, groups=groups, **OPTIONS | {"rng": seed}).n_resamples[0]
        for seed in range(50)
    ]
    assert min(resample_counts) > 4 * FIRST_ROUND_SIZE
    assert abs(rate * sum(resample_counts) - 1000) < 3.5 * 1000**0.5
