"""Three or more low-dimensional blocks, with enough rows to use the coordinate backend."""

import numpy as np
import pytest

from .support.assertions import assert_counts_match_replay
from .support.catalog import CORE_TESTS, mutual_tests

N = 203


def add_outlier(x):
    return np.vstack([x[:-1], x[-1] + 1e7])


def separate_clusters(x):
    return x + 1e5 * (np.arange(len(x)) % 2)[:, None]


@mutual_tests
@pytest.mark.parametrize("transform", [lambda x: x + 1e9, add_outlier, separate_clusters, np.sign])
def test_counts_match_replay_beyond_float32_precision(test, transform):
    assert_counts_match_replay(test, *map(transform, test.create_data(N)), n_resamples=39)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize("bandwidth", [0.2, "median", 30.0])
def test_counts_match_replay_at_any_bandwidth(kernel, bandwidth):
    test = CORE_TESTS["dhsic"]
    assert_counts_match_replay(
        test, *test.create_data(N), kernel=kernel, bandwidth=bandwidth, n_resamples=39
    )


@mutual_tests
def test_counts_match_replay_for_mixed_metrics(test):
    x, y, z = test.create_data(N)
    metric = ("discrete", "cosine", "discrete")
    assert_counts_match_replay(test, np.round(x), y, np.sign(z), metric=metric, n_resamples=39)


@mutual_tests
def test_counts_match_replay_with_constant_block(test):
    x, y, _ = test.create_data(N)
    assert_counts_match_replay(test, x, np.ones(N), y, n_resamples=39)


@mutual_tests
@pytest.mark.parametrize("max_memory", [None, 2_000_000])
def test_counts_match_replay_across_batches(test, max_memory):
    assert_counts_match_replay(
        test, *test.create_data(N, width=1), n_resamples=301, max_memory=max_memory
    )
