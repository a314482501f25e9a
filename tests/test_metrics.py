"""Metrics, exponents, kernels and precomputed matrices."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.spatial.distance import squareform

from distkern import equality, independence

from .support import oracles
from .support.assertions import approx, assert_counts_match_replay, assert_same_result
from .support.catalog import (
    MONTE_CARLO,
    core_tests,
    exponent_tests,
    independence_tests,
    kernel_tests,
    parametrize_tests,
)


@core_tests
@pytest.mark.parametrize(
    ("metric", "kind", "width"),
    [
        ("cosine", "normal", 3),
        ("cosine", "cauchy", 40),
        ("discrete", "tied", 1),
        ("discrete", "tied", 2),
    ],
)
def test_metrics_match_replay(test, metric, kind, width):
    assert_counts_match_replay(test, *test.create_data(37, width=width, kind=kind), metric=metric)


@exponent_tests
@pytest.mark.parametrize("exponent", [0.1, 0.5, 1.5, 1.99])
@pytest.mark.parametrize(("metric", "width"), [("euclidean", 1), ("euclidean", 3), ("cosine", 3)])
def test_exponents_match_replay(test, exponent, metric, width):
    assert_counts_match_replay(
        test, *test.create_data(37, width=width), exponent=exponent, metric=metric
    )


@kernel_tests
@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize("bandwidth", ["median", 0.3, 4])
@pytest.mark.parametrize("width", [1, 3])
def test_kernels_match_replay(test, kernel, bandwidth, width):
    result = assert_counts_match_replay(
        test, *test.create_data(37, width=width), kernel=kernel, bandwidth=bandwidth
    )
    assert set(result.kernels) == {kernel}
    assert bandwidth == "median" or set(result.bandwidths) == {bandwidth}


@parametrize_tests("hsic", "dhsic")
def test_per_block_kernels_and_bandwidths_match_replay(test):
    d, blocks = test.array_count, test.create_data(37)
    kernels, bandwidths = ("laplacian", "rbf", "rbf")[:d], (0.7, "median", 3.0)[:d]
    result = assert_counts_match_replay(test, *blocks, kernel=kernels, bandwidth=bandwidths)
    median = oracles.compute_median_bandwidth(oracles.compute_distances(blocks[1]))
    assert result.kernels == kernels
    assert result.bandwidths == approx((0.7, median, 3.0)[:d])


@independence_tests
def test_per_block_metrics_match_replay(test):
    x, y, z = test.create_data(37, array_count=3)
    blocks, metrics = (
        (oracles.compute_distances(x), y.round(), z),
        ("precomputed", "discrete", "cosine"),
    )
    assert_counts_match_replay(
        test, *blocks[: test.array_count], metric=metrics[: test.array_count]
    )


@pytest.mark.parametrize("metric", ["cosine", "discrete", "precomputed", ("cosine", "euclidean")])
def test_distance_correlation_accepts_metric(metric):
    blocks = np.random.default_rng(0).integers(1, 4, (2, 30, 2))
    if metric == "precomputed":
        blocks = [oracles.compute_distances(block) for block in blocks]
    matrices = oracles.compute_matrices("distance_covariance", blocks, metric=metric)
    expected = oracles.distance_correlation(*matrices)
    assert independence.distance_correlation(*blocks, metric=metric) == approx(expected)


@core_tests
def test_cosine_rejects_zero_row(test):
    arrays = test.create_data()
    arrays[1][4] = 0
    with pytest.raises(ValueError, match=test.get_argument_pattern(1)) as caught:
        test(*arrays, metric="cosine")
    caught.match(r"row 4\b")


def test_cosine_is_accurate_for_small_angles():
    # A naive sqrt(2 - 2 cos) would cancel to 0 here.
    result = equality.energy_distance([[1, 0]], [[1, 1e-10]], metric="cosine")
    assert result.mean_distances[0, 1] == approx(1e-10, 1e-9)


@core_tests
@pytest.mark.parametrize(
    "wrap",
    [
        list,
        np.array,
        pd.Series,
        pd.Categorical,
        pl.Series,
        lambda v: pl.Series(v, dtype=pl.Categorical),
        lambda v: pd.DataFrame({"word": v, "constant": 1.5}),
    ],
    ids=["list", "array", "pandas", "categorical", "polars", "polars-categorical", "frame"],
)
def test_discrete_metric_accepts_strings_and_categoricals(test, wrap):
    arrays = test.create_data(width=1, kind="tied")
    if not test.is_paired:
        # The samples then hold different sets of levels, so their codes must be shared.
        arrays[1] = np.maximum(arrays[1], 1)
    words = (wrap([("fig", "kiwi", "apple")[int(v)] for v in x[:, 0]]) for x in arrays)
    options = MONTE_CARLO | {"metric": "discrete"}
    assert_same_result(test(*words, **options), test(*arrays, **options), rel=1e-13)


def test_discrete_equates_signed_zeros():
    result = equality.energy_distance([0.0, 1.0], [-0.0, 1.0], metric="discrete")
    assert result.statistic == 0


def create_precomputed(test, keyword="metric", n=37):
    """Distance or Gram matrices instead of coordinates, and the matching keywords."""
    arrays, options = test.pool_arrays(test.create_data(n))
    matrices = [oracles.compute_distances(x) for x in arrays]
    if keyword == "kernel":
        matrices = [oracles.compute_gram(d) for d in matrices]
    return matrices, options | {keyword: "precomputed"}


@core_tests
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("n", [37, 130])
def test_precomputed_distances_match_replay_in_any_layout(test, dtype, n):
    matrices, options = create_precomputed(test, n=n)
    matrices = [m.astype(dtype) for m in matrices]
    expected = assert_counts_match_replay(test, *matrices, n_resamples=199, **options)
    for convert in (squareform, np.asfortranarray, np.ndarray.tolist, pd.DataFrame):
        assert_same_result(
            test(*map(convert, matrices), **options, **MONTE_CARLO), expected, rel=1e-12
        )


@core_tests
def test_precomputed_distances_match_coordinates(test):
    matrices, options = create_precomputed(test)
    assert_same_result(
        test(*matrices, **options, **MONTE_CARLO),
        test(*test.create_data(37), **MONTE_CARLO),
        rel=1e-11,
    )


@exponent_tests
def test_exponent_applies_to_precomputed_distances(test):
    matrices, options = create_precomputed(test)
    assert_counts_match_replay(test, *matrices, exponent=0.5, **options)


@kernel_tests
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_precomputed_gram_matrices_match_replay(test, dtype):
    matrices, options = create_precomputed(test, "kernel")
    assert_counts_match_replay(test, *(m.astype(dtype) for m in matrices), **options)


@kernel_tests
def test_gram_matrix_may_have_any_diagonal_and_sign(test):
    arrays, options = test.pool_arrays(test.create_data(37))
    assert_counts_match_replay(test, *(x @ x.T for x in arrays), kernel="precomputed", **options)


@core_tests
def test_asymmetry_from_rounding_is_accepted(test):
    matrices, options = create_precomputed(test)
    expected = test(*matrices, **options, **MONTE_CARLO)
    matrices[0][2, 5] = np.nextafter(matrices[0][2, 5], np.inf)
    assert_same_result(test(*matrices, **options, **MONTE_CARLO), expected, rel=1e-12)


def create_entry_setter(value, *positions):
    def corrupt_matrix(m):
        for position in positions:
            m[position] = value
        return m

    return corrupt_matrix


INVALID_MATRICES = {
    "asymmetric": create_entry_setter(0.123, (2, 35)),
    "nan": create_entry_setter(np.nan, (2, 5), (5, 2)),
    "infinite": create_entry_setter(np.inf, (2, 5), (5, 2)),
    "not-square": lambda m: m[:, 1:],
    "not-condensed": lambda m: m[np.triu_indices(len(m), 1)][1:],
}
INVALID_DISTANCES = {
    "negative": create_entry_setter(-0.5, (2, 5), (5, 2)),
    "diagonal": create_entry_setter(0.5, (3, 3)),
}


def assert_rejected(test, keyword, corrupt_matrix):
    (first, *rest), options = create_precomputed(test, keyword)
    with pytest.raises(ValueError, match=test.get_argument_pattern(0)):
        test(corrupt_matrix(first), *rest, **options)


@core_tests
@pytest.mark.parametrize("case", INVALID_MATRICES | INVALID_DISTANCES)
def test_invalid_distance_matrices_are_rejected(test, case):
    assert_rejected(test, "metric", (INVALID_MATRICES | INVALID_DISTANCES)[case])


@kernel_tests
@pytest.mark.parametrize("case", INVALID_MATRICES)
def test_invalid_gram_matrices_are_rejected(test, case):
    assert_rejected(test, "kernel", INVALID_MATRICES[case])


@parametrize_tests("energy_distance", "ball_divergence", "mmd")
def test_precomputed_matrix_must_be_pooled(test):
    with pytest.raises(ValueError, match="groups"):
        test(*map(oracles.compute_distances, test.create_data()), metric="precomputed")


@core_tests
def test_omission_drops_matrix_row_and_column(test):
    matrices, options = create_precomputed(test)
    result = test(*matrices, strata=[None] + [0] * 36, nan_policy="omit", **options, **MONTE_CARLO)
    if not test.is_paired:
        options["groups"] = options["groups"][1:]
    assert_same_result(
        result, test(*(m[1:, 1:] for m in matrices), **options, **MONTE_CARLO), rel=1e-12
    )


@parametrize_tests("energy_distance")
def test_negative_statistic_is_not_clamped(test):
    # Shortest paths in a complete bipartite graph.
    groups = np.repeat([0, 1], 4)
    d = np.where(groups[:, None] == groups, 2.0, 1.0) - 2 * np.eye(8)
    result = assert_counts_match_replay(test, d, groups=groups, metric="precomputed")
    assert result.statistic == approx(-2)
