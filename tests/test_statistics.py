"""Statistics and other result fields match the formulas."""

from itertools import combinations, product

import numpy as np
import pytest

from distkern import equality, independence

from .support import oracles
from .support.assertions import approx, get_counts, run_on_all_backends
from .support.catalog import (
    CORE_TESTS,
    MONTE_CARLO,
    core_tests,
    equality_tests,
    independence_tests,
    kernel_tests,
    mutual_tests,
    parametrize_tests,
)
from .support.datasets import KINDS, sample_rows


@core_tests
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "width"), [(6, 1), (37, 3), (70, 40), (90, 70), (300, 1), (300, 9)])
def test_statistic_matches_formula(test, kind, n, width):
    arrays = test.create_data(n, width=width, kind=kind, effect=1.0)
    expected = oracles.compute_statistic(test.name, *arrays)
    for result in run_on_all_backends(test, *arrays, calibration=None):
        assert result.statistic == approx(expected, atol=1e-13)


@independence_tests
@pytest.mark.parametrize("widths", [(1, 5, 2), (17, 1, 1)])
def test_blocks_may_differ_in_width(test, widths):
    rng = np.random.default_rng(1)
    blocks = [sample_rows(rng, 41, width) for width in widths[: test.array_count]]
    assert test(*blocks, **MONTE_CARLO).statistic == approx(
        oracles.compute_statistic(test.name, *blocks)
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "width"), [(9, 1), (150, 1), (150, 3)])
@pytest.mark.parametrize("exponent", [1.0, 0.5])
def test_distance_covariance_fields_match_formulas(kind, n, width, exponent):
    x, y = CORE_TESTS["distance_covariance"].create_data(n, width=width, kind=kind, effect=0.5)
    dx, dy = (oracles.compute_distances(block) ** exponent for block in (x, y))
    result = independence.distance_covariance(x, y, exponent=exponent, calibration=None)
    for field, pair in {"dcov": (dx, dy), "dvar_x": (dx, dx), "dvar_y": (dy, dy)}.items():
        assert getattr(result, field) == approx(np.sqrt(oracles.distance_covariance(*pair) / n))
    assert result.dcor2_unbiased == approx(oracles.compute_unbiased_dcor2(dx, dy), atol=1e-12)
    dcor = oracles.distance_correlation(dx, dy)
    assert result.dcor == approx(dcor)
    assert independence.distance_correlation(x, y, exponent=exponent) == approx(dcor)


def test_unbiased_estimate_requires_four_rows():
    assert np.isnan(independence.distance_covariance([0, 1, 3], [2, 0, 5]).dcor2_unbiased)
    assert independence.distance_covariance([0, 1, 3, 7], [0, 1, 3, 7]).dcor2_unbiased == approx(1)


@pytest.mark.parametrize("width", [1, 3])
def test_distance_correlation_of_affine_copy_is_one(width):
    for seed in range(20):
        x = sample_rows(np.random.default_rng(seed), 30, width)
        assert 1 - 1e-14 <= independence.distance_correlation(x, 3 * x + 1) <= 1


@pytest.mark.parametrize("width", [1, 3])
def test_energy_matrices_match_formulas(width):
    samples = CORE_TESTS["energy_distance"].create_data(45, width=width, array_count=4, effect=0.3)
    pooled, codes = oracles.pool_samples(samples)
    d = oracles.compute_distances(pooled)
    result = equality.energy_distance(*samples, calibration=None)
    assert result.energy == approx(oracles.compute_energy_matrix(d, codes), atol=1e-14)
    assert result.mean_distances == approx(oracles.compute_mean_distances(d, codes))
    for field in (result.energy, result.mean_distances, result.energy_error):
        assert field.shape == (4, 4)
        np.testing.assert_array_equal(field, field.T)


def test_ball_divergence_matrix_matches_pairwise_statistics():
    samples = CORE_TESTS["ball_divergence"].create_data(30, array_count=4, effect=0.3)
    expected = np.zeros((4, 4))
    for a, b in combinations(range(4), 2):
        expected[a, b] = oracles.compute_statistic("ball_divergence", samples[a], samples[b])
    result = equality.ball_divergence(*samples, calibration=None)
    assert result.divergence == approx(expected + expected.T)


@kernel_tests
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "width"), [(6, 1), (8, 2), (400, 1), (402, 3), (1200, 2)])
def test_median_bandwidth_is_exact(test, kind, n, width):
    # These sizes give both odd and even numbers of pairs.
    arrays = test.create_data(n, width=width, kind=kind)
    blocks, _ = test.pool_arrays(arrays)
    expected = [
        oracles.compute_median_bandwidth(oracles.compute_distances(block)) for block in blocks
    ]
    result = test(*arrays, calibration=None)
    assert result.bandwidths == approx(expected, 1e-14)
    assert result.kernels == ("rbf",) * len(blocks)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "width"), [(5, 2), (40, 1), (40, 3)])
def test_mutual_tests_reduce_to_pairwise_tests_for_two_blocks(kind, n, width):
    x, y = CORE_TESTS["hsic"].create_data(n, width=width, kind=kind)
    distance_scale = oracles.compute_distances(x).mean() * oracles.compute_distances(y).mean()
    for mutual, pairwise, factor in [
        (independence.dhsic, independence.hsic, n),
        (independence.distance_multivariance, independence.distance_covariance, 1 / distance_scale),
    ]:
        joint, pair = (test(x, y, n_resamples=499, rng=3) for test in (mutual, pairwise))
        assert joint.statistic == approx(factor * pair.statistic)
        assert get_counts(joint) == get_counts(pair)


@core_tests
def test_strong_effect_gives_min_pvalue(test):
    assert test(*test.create_data(60, effect=2.0), **MONTE_CARLO).pvalue == 1 / 200


XOR = np.array([(a, b, a ^ b) for a, b in product((0, 1), repeat=2)] * 15).T


@mutual_tests
def test_mutual_tests_detect_xor(test):
    assert test(*XOR, **MONTE_CARLO).pvalue <= 0.01


@independence_tests
def test_xor_is_pairwise_independent(test):
    for pair in combinations(XOR, 2):
        result = test(*pair, **MONTE_CARLO)
        assert (result.statistic, result.pvalue) == (0, 1)


@independence_tests
@pytest.mark.parametrize("n", [5, 30])
@pytest.mark.parametrize("block_index", [0, 1])
def test_constant_block_gives_pvalue_one(test, n, block_index):
    blocks = test.create_data(n, array_count=2)
    blocks[block_index] = np.full((n, 2), 0.1)
    result = test(*blocks, n_resamples=199)
    assert (result.statistic, result.pvalue) == (0, 1)
    if test.has_kernel:
        assert np.isnan(result.bandwidths).tolist() == [block_index == 0, block_index == 1]


@mutual_tests
def test_constant_block_does_not_mask_other_dependence(test):
    blocks = [np.full(40, 0.1), *test.create_data(40, array_count=2, effect=2.0)]
    result = test(*blocks, **MONTE_CARLO)
    assert result.statistic == approx(oracles.compute_statistic(test.name, *blocks))
    assert result.pvalue == 1 / 200


@equality_tests
@pytest.mark.parametrize("n", [3, 30])
def test_constant_pooled_sample_gives_pvalue_one(test, n):
    result = test(np.full((n, 2), 0.1), np.full((n + 1, 2), 0.1), n_resamples=199)
    assert (result.statistic, result.pvalue) == (0, 1)


@parametrize_tests("mmd")
def test_negative_mmd_has_valid_pvalue(test):
    x, _ = test.create_data(20)
    result = test(x, x + 0.3, **MONTE_CARLO)
    assert result.statistic < 0
    assert 0.5 < result.pvalue < 1
