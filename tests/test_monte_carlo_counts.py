"""Monte Carlo counts against a NumPy replay, on every instruction set, with 1 and 2 workers."""

import numpy as np
import pytest

import distkern

from .support.assertions import assert_counts_match_replay, assert_same_result
from .support.catalog import (
    CORE_TESTS,
    core_tests,
    equality_tests,
    k_sample_tests,
    mutual_tests,
    parametrize_tests,
)
from .support.datasets import KINDS, sample_rows

WIDTHS = (1, 3, 40)
SMALL_SIZES = [
    boundary + step for boundary in (4, 8, 16, 32, 48, 64, 128, 256) for step in (-1, 0, 1)
]
LARGE_SIZES = [511, 513, 767, 769, 1024, 1025]


def test_last_instruction_set_is_portable():
    names = distkern.instruction_sets()
    assert names[-1] == "portable"
    assert len(set(names)) == len(names)


# Widths cycle, so the three sizes at each boundary cover every pair of kind and width.
@pytest.mark.parametrize(
    ("name", "n", "kind", "width"),
    [
        (name, n, kind, WIDTHS[(n + k) % 3])
        for name, test in CORE_TESTS.items()
        for n in SMALL_SIZES
        for k, kind in enumerate(KINDS)
        if n >= test.min_rows
    ],
)
def test_counts_match_replay_near_vector_widths(name, n, kind, width):
    test = CORE_TESTS[name]
    arrays = test.create_data(n, width=width, kind=kind)
    assert_counts_match_replay(test, *arrays, n_resamples=101 if n < 200 else 35, rng=n)


@core_tests
@pytest.mark.parametrize(
    ("n", "kind", "width"), list(zip(LARGE_SIZES, KINDS * 2, (70, 1, 3, 1, 3, 1), strict=True))
)
def test_counts_match_replay_near_tile_widths(test, n, kind, width):
    assert_counts_match_replay(
        test, *test.create_data(n, width=width, kind=kind), n_resamples=9, rng=n
    )


@parametrize_tests("dhsic", "distance_multivariance", "energy_distance", "ball_divergence")
@pytest.mark.parametrize("array_count", range(2, 7))
@pytest.mark.parametrize(("kind", "width"), [("normal", 3), ("cauchy", 1), ("tied", 2)])
def test_counts_match_replay_for_two_to_six_arrays(test, array_count, kind, width):
    assert_counts_match_replay(
        test,
        *test.create_data(37, width=width, kind=kind, array_count=array_count),
        rng=array_count,
    )


@mutual_tests
def test_counts_match_replay_for_many_large_blocks(test):
    assert_counts_match_replay(test, *test.create_data(270, array_count=5), n_resamples=19)


def create_shuffled_groups(sizes, width, kind):
    """Returns pooled rows and shuffled group labels."""
    rng = np.random.default_rng(len(sizes))
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return sample_rows(rng, len(groups), width, kind), groups


@k_sample_tests
@pytest.mark.parametrize(
    "sizes",
    [[12] * 10, [1, 2, 3, 5, 8, 13, 21, 34, 7, 60], [4] * 40, [1, 2, 3, 9] * 9 + [5, 6, 7, 40]],
    ids=["10-equal", "10-unequal", "40-equal", "40-unequal"],
)
@pytest.mark.parametrize(("kind", "width"), [("normal", 3), ("cauchy", 1), ("tied", 2)])
def test_counts_match_replay_for_many_groups(test, sizes, kind, width):
    pooled, groups = create_shuffled_groups(sizes, width, kind)
    assert_counts_match_replay(test, pooled, groups=groups, n_resamples=35)


@equality_tests
@pytest.mark.parametrize("sizes", [(2, 300), (290, 7)])
@pytest.mark.parametrize(("kind", "width"), [("normal", 1), ("cauchy", 3), ("tied", 2)])
def test_counts_match_replay_for_unbalanced_groups(test, sizes, kind, width):
    pooled, _ = create_shuffled_groups(sizes, width, kind)
    assert_counts_match_replay(test, *np.split(pooled, sizes[:1]), n_resamples=67)


@core_tests
@pytest.mark.parametrize("width", [1, 3])
def test_counts_match_replay_with_multiple_threads(test, width):
    assert_counts_match_replay(test, *test.create_data(150, width=width), n_resamples=700)


@core_tests
def test_counts_match_replay_across_batches(test):
    assert_counts_match_replay(test, *test.create_data(13, kind="tied"), n_resamples=5003)


@core_tests
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("scenario", ["binary", "outlier", "strong"])
def test_counts_match_replay_near_float32_error_bound(test, scenario, width):
    kind = "binary" if scenario == "binary" else "normal"
    arrays = test.create_data(70, width=width, kind=kind, effect=5.0 * (scenario == "strong"))
    if scenario == "outlier":
        arrays[0][3] = 1e5
    assert_counts_match_replay(test, *arrays)


@core_tests
@pytest.mark.parametrize("n_resamples", [1, 2, 15, 16, 17, 63, 64, 65])
def test_counts_match_replay_near_lane_counts(test, n_resamples):
    assert_counts_match_replay(test, *test.create_data(20), n_resamples=n_resamples)


@core_tests
@pytest.mark.parametrize("stop_after", [1, 20, 150, 1000])
def test_early_stopping_matches_replay(test, stop_after):
    assert_counts_match_replay(test, *test.create_data(20), n_resamples=400, stop_after=stop_after)


@parametrize_tests("distance_covariance", "hsic", "energy_distance", "ball_divergence", "mmd")
def test_tiles_are_recomputed_when_matrices_exceed_max_memory(test):
    # One float32 matrix of this size is 9 MB.
    arrays = test.create_data(1500, width=3)
    assert_counts_match_replay(test, *arrays, n_resamples=9, max_memory=8 * 2**20)


@core_tests
def test_memory_limit_preserves_counts_or_raises(test):
    arrays, options = test.create_data(400), {"n_resamples": 599, "rng": 1}
    expected = test(*arrays, **options)
    for power in range(26, 10, -1):
        try:
            result = test(*arrays, max_memory=2**power, **options)
        except MemoryError:
            assert power < 24
        else:
            assert_same_result(result, expected, rel=1e-12)
