"""Counts of cycles match a replay with `np.roll`, and "auto" selects cycles by cost."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import squareform
from scipy.stats import binomtest

from distkern import equality, independence, screen

from .support import oracles, replay
from .support.assertions import (
    approx,
    assert_counts_match_replay,
    assert_matches_replay,
    assert_same_result,
    assert_same_screen,
    create_replay_plan,
)
from .support.catalog import CORE_TESTS, mutual_tests, parametrize_tests
from .support.datasets import KINDS, sample_rows

cycle_tests = parametrize_tests(where=lambda test: test.name != "ball_divergence")
assert_cycles_match_replay = partial(assert_counts_match_replay, calibration="cycles")
CYCLES = {"calibration": "cycles", "rng": 7}


@cycle_tests
@pytest.mark.parametrize("n", [4, 5, 16, 33, 37, 64, 66])
@pytest.mark.parametrize(("kind", "width"), [("normal", 1), ("cauchy", 3), ("tied", 2)])
def test_counts_match_replay_at_prime_even_and_odd_sizes(test, n, kind, width):
    result = assert_cycles_match_replay(
        test, *test.create_data(n, width=width, kind=kind, array_count=2)
    )
    assert result.n_resamples == -(-102 // n) * n - 1


@parametrize_tests("hsic", "energy_distance")
@pytest.mark.parametrize("n", [257, 300])
def test_counts_match_replay_across_parallel_tasks(test, n):
    assert_cycles_match_replay(test, *test.create_data(n, width=3), n_resamples=n)


@cycle_tests
@pytest.mark.parametrize("stop_after", [1, 30, 1000])
def test_early_stopping_completes_current_cycle(test, stop_after):
    arrays = test.create_data(23, array_count=2, effect=0.1)
    result = assert_cycles_match_replay(test, *arrays, n_resamples=300, stop_after=stop_after)
    b, n_resamples = result.exceedances, result.n_resamples
    assert result.stopped == (b >= stop_after)
    assert result.mcse == approx(np.sqrt(b * (1 - b / n_resamples)) / (n_resamples + 1))
    assert result.pvalue_interval == approx(tuple(binomtest(b, n_resamples).proportion_ci()), 1e-8)


@parametrize_tests("energy_distance", "mmd")
@pytest.mark.parametrize(
    "sizes", [(2, 45), (40, 3), (9, 9, 9, 9), (1, 5, 30), (2, 1) * 12], ids=str
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("width", [1, 2])
def test_counts_match_replay_for_unbalanced_and_many_groups(test, sizes, kind, width):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    groups = groups % 2 if test.name == "mmd" else groups
    assert_cycles_match_replay(test, sample_rows(rng, len(groups), width, kind), groups=groups)


@cycle_tests
@pytest.mark.parametrize("metric", ["cosine", "discrete", "precomputed", "condensed", "wide"])
def test_counts_match_replay_for_any_metric(test, metric):
    kind = "normal" if metric == "cosine" else "tied"
    arrays = test.create_data(41, width=70 if metric == "wide" else 2, kind=kind, array_count=2)
    arrays, options = test.pool_arrays([x + 1 for x in arrays])
    options |= {"kernel": "laplacian"} if test.has_kernel else {"exponent": 0.5}
    if metric in ("precomputed", "condensed"):
        arrays = [oracles.compute_distances(x).astype("f4") for x in arrays]
    options["metric"] = {"wide": "euclidean", "condensed": "precomputed"}.get(metric, metric)
    result = assert_cycles_match_replay(test, *arrays, **options)
    if metric == "condensed":
        assert_same_result(
            test(*map(squareform, arrays), n_resamples=101, **options, **CYCLES), result
        )


@parametrize_tests("hsic", "mmd")
def test_counts_match_replay_for_any_gram_matrix(test):
    arrays, options = test.pool_arrays(test.create_data(37))
    assert_cycles_match_replay(test, *(x @ x.T for x in arrays), kernel="precomputed", **options)


@cycle_tests
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("power", [1010, -1070])
def test_counts_are_scale_invariant(test, width, power):
    arrays = test.create_data(30, width=width, kind="integers", array_count=2)
    result = test(*(np.ldexp(x, power) for x in arrays), **CYCLES)
    assert result.exceedances == test(*arrays, **CYCLES).exceedances


@parametrize_tests("distance_covariance", "energy_distance")
@pytest.mark.parametrize("outlier", [1e6, 1e11])
def test_outlier_creates_no_false_ties(test, outlier):
    arrays = test.create_data(14, width=1, effect=0.5)
    arrays[0][3] = outlier
    result = test(*arrays, n_resamples=55, **CYCLES)
    plan = create_replay_plan(test, result, arrays, exact=True)
    plan.tie_tolerance = 0
    assert result.exceedances == replay.run_cycles(plan, 7, 55).exceedances


@pytest.mark.parametrize("class_size", [2, 60])
def test_ties_between_distinct_contingency_tables_are_counted_exactly(class_size):
    # Under the discrete metric, equal classes make the statistic a count of shared pairs.
    n, rng = 6000, np.random.default_rng(1)
    x, y = (rng.permutation(n) // class_size for _ in range(2))
    result = independence.distance_covariance(x, y, metric="discrete", n_resamples=99, **CYCLES)
    order = result.row_order[np.random.default_rng(7).permutation(n)]
    first, second = ((x, y)[k][order] for k in result.block_order)
    cells = (np.sort(first * n + np.roll(second, s)) for s in range(n))
    shared_pair_counts = [
        np.square(np.diff(np.flatnonzero(np.diff(c, prepend=-1, append=-1)))).sum() for c in cells
    ]
    assert shared_pair_counts.count(shared_pair_counts[0]) > 20
    assert result.exceedances == np.sum(np.array(shared_pair_counts[1:]) >= shared_pair_counts[0])


@parametrize_tests("hsic", "energy_distance")
@pytest.mark.parametrize("stop_after", [None, 40])
def test_generator_advances_by_completed_cycles(test, stop_after):
    arrays, passed_rng, reference_rng = (
        test.create_data(),
        np.random.default_rng(5),
        np.random.default_rng(5),
    )
    result = test(
        *arrays, calibration="cycles", rng=passed_rng, n_resamples=500, stop_after=stop_after
    )
    assert_matches_replay(
        result,
        replay.run_cycles(create_replay_plan(test, result, arrays), reference_rng, 500, stop_after),
    )
    assert passed_rng.bit_generator.state == reference_rng.bit_generator.state


@parametrize_tests("distance_covariance", "mmd")
def test_min_memory_limit_preserves_counts(test):
    arrays, limit = test.create_data(1009), 100_000
    while limit < 4_000_000:
        try:
            result = test(*arrays, max_memory=limit, **CYCLES)
            break
        except MemoryError:
            limit += limit // 4
    assert 500_000 < limit < 4_000_000
    assert_same_result(result, test(*arrays, **CYCLES))


@mutual_tests
def test_three_blocks_are_rejected(test):
    with pytest.raises(ValueError, match=r"cycles.*three or more blocks"):
        test(*test.create_data(), **CYCLES)


@cycle_tests
def test_strata_are_rejected(test):
    with pytest.raises(ValueError, match=r"cycles.*strata"):
        test(*test.create_data(array_count=2), strata=[0, 1] * 12, **CYCLES)


def test_ball_divergence_is_rejected():
    with pytest.raises(ValueError, match=r"cycles.*ball"):
        equality.ball_divergence([1, 2, 3], [4, 5, 6], **CYCLES)


@pytest.mark.parametrize(
    ("name", "n", "width", "options", "expected_calibration"),
    [
        ("distance_covariance", 499, 2, {}, "monte-carlo"),
        ("distance_covariance", 500, 2, {}, "cycles"),
        ("distance_covariance", 500, 1, {}, "cycles"),
        ("distance_covariance", 3000, 1, {"stop_after": 20}, "monte-carlo"),
        ("hsic", 500, 1, {"n_resamples": 9}, "monte-carlo"),
        ("hsic", 503, 1, {"stop_after": 20}, "cycles"),
        ("hsic", 500, 2, {"strata": [0, 1] * 250, "n_resamples": 99}, "monte-carlo"),
        ("dhsic", 500, 1, {"n_resamples": 99}, "monte-carlo"),
        ("energy_distance", 6399, 2, {"n_resamples": 2999}, "monte-carlo"),
        ("energy_distance", 6400, 2, {"n_resamples": 2999}, "cycles"),
        ("mmd", 2000, 2, {}, "cycles"),
        ("ball_divergence", 500, 2, {"n_resamples": 999}, "monte-carlo"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_auto_selects_expected_calibration(name, n, width, options, expected_calibration):
    test = CORE_TESTS[name]
    arrays = test.create_data(n, width=width)
    result = test(*arrays, rng=7, **options)
    assert result.calibration == expected_calibration
    assert_same_result(result, test(*arrays, rng=7, calibration=expected_calibration, **options))


@pytest.mark.parametrize("expected_calibration", ["cycles", "monte-carlo"])
def test_screen_row_keeps_calibration_across_rounds(expected_calibration):
    rng = np.random.default_rng(0)
    table = rng.standard_normal((500 if expected_calibration == "cycles" else 727, 3))
    target = table[:, 0] ** 2
    options = {"alpha": 1e-3, "rng": 7}
    result = screen.columns(table, target, **options)
    assert result.calibration == (expected_calibration,) * 3
    assert result.n_resamples[0] > 70_000
    assert result.pvalue[0] == approx(
        20 / (result.n_resamples[0] + (1 if expected_calibration == "cycles" else 20))
    )
    assert (
        result.pvalue[2]
        == independence.distance_covariance(table[:, 2], target, rng=7, stop_after=20).pvalue
    )
    with ThreadPoolExecutor(2) as executor:
        assert_same_screen(screen.columns(table, target, executor=executor, **options), result)
