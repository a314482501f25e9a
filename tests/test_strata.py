"""Rows are permuted only within their stratum."""

import numpy as np
import pytest

from .support import oracles
from .support.assertions import (
    assert_counts_match_enumeration,
    assert_counts_match_replay,
    assert_same_result,
)
from .support.catalog import (
    MONTE_CARLO,
    core_tests,
    equality_tests,
    independence_tests,
    k_sample_tests,
)
from .support.datasets import KINDS, sample_rows

LAYOUTS = {
    "interleaved": list("zaz") * 12 + ["m"] * 4,
    "pairs": list(range(20)) * 2,
    "with-singletons": [i if i % 3 else -1 for i in range(40)],
}


@core_tests
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("kind", "width"), [("normal", 1), ("cauchy", 3), ("tied", 2)])
def test_stratified_counts_match_replay(test, layout, kind, width):
    assert_counts_match_replay(
        test, *test.create_data(40, width=width, kind=kind), strata=LAYOUTS[layout]
    )


@core_tests
def test_stratified_early_stopping_matches_replay(test):
    assert_counts_match_replay(
        test, *test.create_data(40), strata=LAYOUTS["interleaved"], stop_after=5
    )


@independence_tests
@pytest.mark.parametrize("kind", KINDS)
def test_independence_counts_match_enumeration(test, kind):
    result = assert_counts_match_enumeration(
        test, *test.create_data(8, kind=kind), strata=list("babcbacd")
    )
    assert result.n_resamples == (6 * 2 * 2) ** (test.array_count - 1)


@equality_tests
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("strata", "size"), [("abcdefabcdef", 2**6), ("aabbbcaaabdd", 10 * 4)])
def test_equality_counts_match_enumeration(test, kind, strata, size):
    result = assert_counts_match_enumeration(
        test, *test.create_data(12, kind=kind), strata=list(strata)
    )
    assert result.n_resamples == size


@k_sample_tests
def test_strata_with_missing_groups_match_enumeration(test):
    pooled, design = sample_rows(np.random.default_rng(0), 9), list("xyzxyzzxx")
    result = assert_counts_match_enumeration(
        test, pooled, groups=design, strata=[0, 0, 0, 0, 1, 1, 1, 2, 2]
    )
    assert result.n_resamples == 12 * 3


@core_tests
def test_singleton_strata_are_rejected(test):
    with pytest.raises(ValueError, match=r"strata.*clusters.*given"):
        test(*test.create_data(effect=3.0), strata=np.arange(24))


@equality_tests
def test_strata_nested_in_groups_are_rejected(test):
    with pytest.raises(ValueError, match="strata"):
        test(*test.create_data(8), strata=list("ppqqrrss"))


@independence_tests
@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
def test_block_determined_by_strata_is_rejected(test, metric):
    donor = np.arange(24) % 4
    trait, y = donor**2, test.create_data()[0]
    convert = oracles.compute_distances if metric == "precomputed" else np.asarray
    for blocks in ((trait, y), (y, trait)):
        with pytest.raises(ValueError, match="strata"):
            test(*map(convert, blocks), strata=donor, metric=metric)
    assert test(convert(0 * trait), convert(y), strata=donor, metric=metric).pvalue == 1


@core_tests
def test_omitted_rows_are_removed_from_strata(test):
    arrays, options = test.pool_arrays(test.create_data(40))
    options["strata"] = LAYOUTS["interleaved"]
    expected = test(
        *(x[1:] for x in arrays), **{k: v[1:] for k, v in options.items()}, **MONTE_CARLO
    )
    arrays[0][0, 0] = np.nan
    result = test(*arrays, **options, nan_policy="omit", **MONTE_CARLO)
    assert_same_result(result, expected)
    if test.is_paired:
        np.testing.assert_array_equal(result.row_order, expected.row_order)


@core_tests
def test_strata_control_type_i_error_under_batch_effect(test):
    # The batch shifts every block, and is confounded with the groups.
    batch = np.repeat([0, 1, 0, 1], [16, 4, 4, 16])
    unstratified = stratified = 0
    for seed in range(200):
        arrays, options = test.pool_arrays(test.create_data(40, seed=seed))
        arrays = [x + 4 * batch[:, None] for x in arrays]
        options |= {"n_resamples": 99, "rng": seed}
        unstratified += test(*arrays, **options).pvalue <= 0.1
        stratified += test(*arrays, strata=batch, **options).pvalue <= 0.1
    assert unstratified > 160
    assert 6 <= stratified <= 36  # Binomial(200, 0.1) has mean 20 and deviation 4.2
