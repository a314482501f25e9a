"""Small inputs on which other implementations have reported bugs."""

import numpy as np
import pytest

from distkern import screen
from distkern.equality import ball_divergence, energy_distance, mmd
from distkern.independence import distance_correlation, distance_covariance, hsic

from .support import oracles
from .support.assertions import approx, assert_same_result, create_replay_plan
from .support.catalog import (
    MONTE_CARLO,
    core_tests,
    equality_tests,
    independence_tests,
    parametrize_tests,
)
from .support.datasets import X, Y, load_iris_pair

TRANSFORMS = {
    "plain": lambda v: v,
    "uint8": lambda v: v.astype(np.uint8),
    "large-int64": lambda v: v.astype(np.int64) * 10**9,
    "offset": lambda v: v + 1e8,
    "float32-offset": lambda v: (v + 1e4).astype(np.float32),
    "huge": lambda v: v * 1e100,
    "tiny": lambda v: v * 1e-100,
}


def test_squared_distance_covariance_matches_exact_fraction():
    assert distance_covariance(X, Y).dcov ** 2 == approx(2345 / 324, 1e-14)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("column_count", [1, 2], ids=["one-column", "two-columns"])
def test_distance_correlation_avoids_overflow_and_cancellation(transform, column_count):
    x, y = (TRANSFORMS[transform](np.column_stack([v] * column_count)) for v in (X, Y))
    result = distance_covariance(x, y)
    assert distance_correlation(x, y) == approx(0.858672804590705, 1e-13)
    assert result.dcor == approx(0.858672804590705, 1e-13)
    assert result.dcor2_unbiased == approx(0.634635667875062, 1e-13)


def test_normalizer_does_not_overflow():
    x, y = np.random.default_rng(0).standard_normal((2, 100_000))
    assert abs(distance_covariance(x, y, calibration=None).dcor2_unbiased) < 1e-3


@pytest.mark.parametrize("width", [2, 100])
def test_distances_avoid_dot_product_cancellation(width):
    x, y = np.zeros((2, 1, width))
    x[0, 0], y[0, 0] = 1e8, 1e8 + 1
    assert energy_distance(x, y).mean_distances[0, 1] == 1


def test_constant_input_gives_zero_statistic():
    x = [0.1] * 6
    by_distance, by_kernel = distance_covariance(x, Y), hsic(x, Y)
    assert distance_correlation(x, Y) == by_distance.dcor == by_kernel.statistic == 0
    assert by_distance.pvalue == by_kernel.pvalue == 1


def test_median_bandwidth_ignores_zero_distances():
    x = [0] * 9 + [1]
    assert hsic(x, np.arange(10), calibration=None).bandwidths[0] == 1
    assert mmd(x[:5], x[5:]).bandwidths == (1,)


@pytest.mark.parametrize("function", [distance_covariance, distance_correlation])
def test_missing_value_error_names_row(function):
    with pytest.raises(ValueError, match=r"row 2\b"):
        function([0, 1, np.nan, 7, 8, 12], Y)


@equality_tests
def test_ties_count_as_exceedances(test):
    assert test([0.1, 0.1, 0.1], [0.1, 0.1, 0.7]).pvalue == 1


def test_ties_are_not_broken_by_rounding():
    assert tuple(energy_distance([0.1, 0.3, 0.7], [0.7, 0.1, 0.3])) == (0, 1)


@pytest.mark.parametrize("row", [0, 4, 5, 199])
@pytest.mark.parametrize("bandwidth", ["median", 0.37])
def test_rounding_is_not_significant(row, bandwidth):
    pooled = np.zeros(200)
    pooled[row] = 0.7
    assert mmd(pooled[:5], pooled[5:], bandwidth=bandwidth, n_resamples=999, rng=0).pvalue == 1


@pytest.mark.parametrize("width", [1, 2])
def test_outlier_creates_no_false_ties(width):
    x, y = np.random.default_rng(0).standard_normal((2, 50, width))
    x[0] = 1e11
    assert energy_distance(x, y + 1.5, rng=0).pvalue < 0.01


@parametrize_tests("dhsic")
def test_many_blocks_do_not_make_permutations_ties(test):
    blocks = test.create_data(100, width=1, array_count=50)
    result = test(*blocks, **MONTE_CARLO)
    plan, rng = create_replay_plan(test, result, blocks), np.random.default_rng(MONTE_CARLO["rng"])
    plan.formula = oracles.compute_off_diagonal_dhsic
    null = np.array(
        [plan.score(plan.sample_permutation(rng)) for _ in range(MONTE_CARLO["n_resamples"])]
    )
    assert result.exceedances == np.sum(null >= plan.score(plan.observed))


def test_constant_column_does_not_affect_tie_tolerance():
    padded = (np.column_stack([x, np.full(50, 1.7e15)]) for x in load_iris_pair())
    assert_same_result(
        ball_divergence(*padded, **MONTE_CARLO), ball_divergence(*load_iris_pair(), **MONTE_CARLO)
    )


def test_complementary_labeling_is_counted():
    result = energy_distance([0.1, 0.2, 0.4], [0.7, 1.1, 1.3])
    assert (result.calibration, result.pvalue) == ("exact", 1 / 10)


@independence_tests
def test_pvalue_is_never_zero(test):
    assert test(np.arange(30), np.arange(30), n_resamples=99, rng=0).pvalue == 1 / 100


@independence_tests
def test_exact_calibration_permutes_one_block(test):
    result = test(X[:5], X[:5])
    assert (result.calibration, result.pvalue) == ("exact", 1 / 120)


def test_default_calibration_is_exact_for_small_samples():
    assert energy_distance(X, X + 1000).pvalue == 2 / 924


def test_unbiased_estimator_is_not_clamped():
    result = distance_covariance([0, 0, 0, 1, 1, 1], [0, 1, 2, 0, 1, 2])
    assert (result.statistic, result.dcov, result.pvalue) == (0, 0, 1)
    assert result.dcor2_unbiased == pytest.approx(-0.356348, abs=1e-6)


def test_energy_is_not_square_rooted():
    assert energy_distance([0, 2], [1, 5]).energy[0, 1] == 2


def test_mmd_ignores_gram_diagonal():
    gram = oracles.compute_gram(oracles.compute_distances([0, 1, 0, 1]), bandwidth=1)
    np.fill_diagonal(gram, 7)
    expected = pytest.approx(-0.393469, abs=1e-6)
    assert mmd([0, 1], [0, 1], bandwidth=1).statistic == expected
    assert mmd(gram, groups=[0, 0, 1, 1], kernel="precomputed").statistic == expected


@core_tests
def test_asymmetric_precomputed_matrix_is_rejected(test):
    # Tiled to four rows if `test.min_rows` requires it.
    m = np.tile([[0, 1], [2, 0]], (2, 2) if test.min_rows > 2 else (1, 1))
    arrays, options = ([m, m], {}) if test.is_paired else ([m], {"groups": np.arange(len(m)) % 2})
    with pytest.raises(ValueError, match="symmetric"):
        test(*arrays, metric="precomputed", **options)


@pytest.mark.filterwarnings("ignore::UserWarning")  # the permutation set is small
def test_screen_rows_match_their_labels():
    values = [0, 1, 2, 3, 10, 11, 12, 13, 3, 1, 0, 2]
    rows = screen.groups(values, ["control"] * 4 + ["z"] * 4 + ["a"] * 4, control="control")
    table = {field: list(column) for field, column in rows.to_dict().items()}
    assert (table["first"], table["second"]) == (["z", "a"], ["control"] * 2)
    assert table["effect"] == approx([17.5, 0])
    assert table["pvalue"] == approx([1 / 35, 1])


def test_min_pvalue_allows_significance_after_adjustment():
    groups = np.repeat(np.arange(2001), 15)
    values = np.random.default_rng(0).standard_normal(len(groups)) + 10 * (groups == 1234)
    table = screen.groups(values, groups, control=0, rng=0).to_dict()
    assert table["pvalue_adjusted"][list(table["first"]).index(1234)] < 0.05
