"""Exact calibration against full enumeration, and the choice between it and Monte Carlo."""

from math import comb, factorial

import numpy as np
import pytest

from .support.assertions import assert_counts_match_enumeration, assert_same_result
from .support.catalog import (
    core_tests,
    equality_tests,
    independence_tests,
    k_sample_tests,
    parametrize_tests,
)
from .support.datasets import KINDS, rotate_randomly, sample_rows

data_shapes = pytest.mark.parametrize(("kind", "width"), [(k, w) for k in KINDS for w in (1, 2)])


@independence_tests
@data_shapes
@pytest.mark.parametrize("n", [4, 6])
def test_two_blocks_match_enumeration(test, n, kind, width):
    blocks = test.create_data(n, width=width, kind=kind, array_count=2)
    assert assert_counts_match_enumeration(test, *blocks).n_resamples == factorial(n)


@parametrize_tests("distance_multivariance")
@data_shapes
@pytest.mark.parametrize(("n", "array_count"), [(2, 6), (3, 4), (4, 3)])
def test_multiple_blocks_match_enumeration(test, n, array_count, kind, width):
    blocks = test.create_data(n, width=width, kind=kind, array_count=array_count)
    assert assert_counts_match_enumeration(test, *blocks).n_resamples == factorial(n) ** (
        array_count - 1
    )


@parametrize_tests("dhsic")
def test_three_identical_blocks_have_one_exceedance(test):
    # There are too many permutations for the oracle. Three copies of asymmetric data have a
    # unique maximum, so the expected count is 1.
    x = [0, 1, 3, 7, 8, 12]
    result = test(x, x, x, n_resamples=720**2)
    assert (result.calibration, result.n_resamples, result.exceedances) == ("exact", 720**2, 1)


@equality_tests
@data_shapes
@pytest.mark.parametrize("sizes", [(2, 2), (5, 5), (3, 6), (17, 2)])
def test_two_groups_match_enumeration(test, sizes, kind, width):
    pooled = sample_rows(np.random.default_rng(2), sum(sizes), width, kind)
    result = assert_counts_match_enumeration(test, *np.split(pooled, sizes[:1]))
    assert result.n_resamples == comb(sum(sizes), sizes[0])


@k_sample_tests
@data_shapes
@pytest.mark.parametrize("groups", ["ab", "abbbbbb", "cabcab", "abcbcbb", "abcda"])
def test_multiple_groups_match_enumeration(test, groups, kind, width):
    pooled = sample_rows(np.random.default_rng(3), len(groups), width, kind)
    assert_counts_match_enumeration(test, pooled, groups=list(groups))


def create_small_data(test):
    """Returns data and the size of their permutation set."""
    return (
        (test.create_data(6, array_count=2), 720) if test.is_paired else (test.create_data(10), 252)
    )


@core_tests
def test_auto_enumerates_when_permutation_count_fits_n_resamples(test):
    arrays, size = create_small_data(test)
    for limit, calibration, resample_count in [
        (size + 1, "exact", size),
        (size, "exact", size),
        (size - 1, "monte-carlo", size - 1),
    ]:
        result = test(*arrays, n_resamples=limit)
        assert (result.calibration, result.n_resamples) == (calibration, resample_count)


@core_tests
def test_exact_error_reports_required_permutation_count(test):
    arrays, size = create_small_data(test)
    with pytest.raises(ValueError, match=str(size)):
        test(*arrays, calibration="exact", n_resamples=size - 1)


@core_tests
def test_overflowing_permutation_count_is_rejected(test):
    with pytest.raises(ValueError, match="n_resamples"):
        test(*test.create_data(3000), calibration="exact", n_resamples=10**9)


@core_tests
def test_exact_ignores_rng_and_stop_after(test):
    arrays, _ = create_small_data(test)
    result = test(*arrays, rng=1, stop_after=1)
    assert_same_result(result, test(*arrays, rng=2))
    assert result.exceedances > 1
    assert (result.mcse, result.pvalue_interval) == (None, None)


@core_tests
def test_exact_count_is_invariant_to_order_and_similarity_transforms(test):
    arrays, _ = create_small_data(test)
    # One seed for all, so that samples share a rotation and blocks share a row order.
    transformed = [
        3.7 * rotate_randomly(x, np.random.default_rng(4))[::-1] + 5 for x in arrays[::-1]
    ]
    assert test(*transformed).exceedances == test(*arrays).exceedances
