"""With a bandwidth grid, counts match a replay of the maximum z-score."""

from itertools import product

import numpy as np
import pytest

from distkern import equality, independence, screen

from .support import oracles, replay
from .support.assertions import (
    approx,
    assert_matches_replay,
    assert_same_result,
    create_replay_plan,
    run_on_all_backends,
)
from .support.catalog import MONTE_CARLO, parametrize_tests

adaptive_tests = parametrize_tests("hsic", "mmd")
CUSTOM_GRID = {0.2, 0.9, 3.0}


def create_bandwidth_grid(test, arrays, bandwidth):
    if bandwidth != "adaptive":
        return list(product(bandwidth, repeat=2)) if test.is_paired else list(bandwidth)
    medians = [
        oracles.compute_median_bandwidth(oracles.compute_distances(x))
        for x in test.pool_arrays(arrays)[0]
    ]
    if not test.is_paired:
        return [medians[0] * 2.0**k for k in range(-5, 2)]
    halvings = [(0, 0), (1, 1), (2, 2), (3, 0), (0, 3)]
    return [(medians[0] / 2**a, medians[1] / 2**b) for a, b in halvings]


def create_max_zscore_plan(test, result, arrays, bandwidths, **options):
    """Returns a plan that scores the maximum z-score, and each kernel's observed z-score."""
    plans = [
        create_replay_plan(test, result, arrays, bandwidth=grid_point, **options)
        for grid_point in bandwidths
    ]
    scorers = []
    for plan, bandwidth in zip(plans, bandwidths, strict=True):
        if test.is_paired:
            a, b = (
                oracles.double_center(plan.first) / len(plan.first) ** 2,
                oracles.double_center(plan.rest[0]),
            )
        else:
            codes, sizes = plan.observed, np.bincount(plan.observed)
            same = codes[:, None] == codes
            a = np.where(same, 1, -1) / (sizes[codes][:, None] * (sizes[codes] - same))
            np.fill_diagonal(a, 0)
            b = oracles.compute_matrix("mmd", np.vstack(arrays), bandwidth=bandwidth) * (a != 0)
        scorers.append((plan.score, *oracles.compute_permutation_moments(a, b)))

    def compute_zscores(permutation):
        return [(score(permutation) - mean) / sd for score, mean, sd in scorers]

    plans[0].score = lambda permutation: max(compute_zscores(permutation))
    return plans[0], compute_zscores(plans[0].observed)


@adaptive_tests
@pytest.mark.parametrize("bandwidth", ["adaptive", CUSTOM_GRID], ids=["adaptive", "custom"])
@pytest.mark.parametrize(("kind", "width"), [("normal", 1), ("cauchy", 2), ("tied", 2)])
@pytest.mark.parametrize(
    ("calibration", "options"),
    [("monte-carlo", {}), ("cycles", {}), ("monte-carlo", {"strata": [0, 1, 2] * 11})],
    ids=["free", "cycles", "strata"],
)
def test_counts_match_replay(test, bandwidth, kind, width, calibration, options):
    arrays, resampling = test.create_data(33, width=width, kind=kind), {"rng": 7, "n_resamples": 65}
    results = run_on_all_backends(
        test, *arrays, bandwidth=bandwidth, calibration=calibration, **resampling, **options
    )
    plan, _ = create_max_zscore_plan(
        test, results[0], arrays, create_bandwidth_grid(test, arrays, bandwidth), **options
    )
    expected = (replay.run_cycles if calibration == "cycles" else replay.run_monte_carlo)(
        plan, **resampling
    )
    for result in results:
        assert_matches_replay(result, expected)


@adaptive_tests
def test_small_permutation_set_is_enumerated(test):
    arrays = test.create_data(5 if test.is_paired else 9, width=1)
    result = test(*arrays, bandwidth=CUSTOM_GRID)
    assert_matches_replay(
        result,
        replay.run_exact(
            create_max_zscore_plan(
                test, result, arrays, create_bandwidth_grid(test, arrays, CUSTOM_GRID)
            )[0]
        ),
    )


@adaptive_tests
def test_fields_come_from_bandwidth_with_max_zscore(test):
    x, noise = np.random.default_rng(0).standard_normal((2, 300, 1))
    arrays = [x, np.sin(8 * x) + noise / 2] if test.is_paired else [x, noise.round()]
    options = {"calibration": None, "confidence_level": 0.9}
    result, bandwidths = (
        test(*arrays, bandwidth="adaptive", **options),
        create_bandwidth_grid(test, arrays, "adaptive"),
    )
    singles = [test(*arrays, bandwidth=grid_point, **options) for grid_point in bandwidths]
    best = max(singles, key=lambda single: single.zscore)
    assert best.zscore > 3 * test(*arrays, **options).zscore
    assert result.statistic == result.zscore == approx(best.zscore)
    for field in ("bandwidths", "effect_corrected", "effect_interval", "witness")[
        : 4 - test.is_paired
    ]:
        assert getattr(result, field) == approx(getattr(best, field), 1e-8, 1e-12)


@adaptive_tests
def test_kernels_with_zero_null_variance_are_skipped(test):
    arrays = test.create_data()
    assert_same_result(
        test(*arrays, bandwidth={1e-9, 1.0}, **MONTE_CARLO),
        test(*arrays, bandwidth={1.0}, **MONTE_CARLO),
    )
    assert test(*(0 * x for x in arrays), bandwidth="adaptive", **MONTE_CARLO).pvalue == 1


def test_adaptive_bandwidth_applies_to_single_block():
    x, noise = np.random.default_rng(0).standard_normal((2, 200))
    result = independence.hsic(
        x, np.sin(8 * x) + noise / 2, bandwidth=("adaptive", 0.7), **MONTE_CARLO
    )
    assert result.bandwidths == approx(
        [oracles.compute_median_bandwidth(oracles.compute_distances(x)) / 8, 0.7]
    )


def test_serial_statistic_is_max_over_kernels_and_lags():
    x, noise = np.random.default_rng(0).standard_normal((2, 200))
    y = np.roll(np.sin(8 * x), 2) + noise / 2
    result = independence.hsic(x, y, bandwidth="adaptive", serial=True, max_lag=3)
    by_lag = [
        independence.hsic(x, np.roll(y, -k), bandwidth="adaptive", calibration=None)
        for k in range(-3, 4)
    ]
    assert result.by_lag == approx([single.statistic for single in by_lag], 1e-8)
    assert (result.lag, result.pvalue, result.bandwidths) == (2, 7 / 200, by_lag[5].bandwidths)


@adaptive_tests
def test_cluster_kernels_use_row_level_bandwidths(test):
    arrays, options = (
        test.create_data(40, effect=0.5),
        {"clusters": np.arange(40) // 4, "calibration": None},
    )
    singles = [
        test(*arrays, bandwidth=grid_point, **options)
        for grid_point in create_bandwidth_grid(test, arrays, "adaptive")
    ]
    assert test(*arrays, bandwidth="adaptive", **options).statistic == approx(
        max(s.zscore for s in singles), 1e-8
    )


def test_screens_match_single_calls():
    table, options = (
        np.random.default_rng(0).standard_normal((40, 3)),
        MONTE_CARLO | {"bandwidth": "adaptive", "stop_after": 20},
    )
    groups = np.arange(40) % 2
    for result, singles in (
        (
            screen.columns(table, table[:, 0] ** 2, test="hsic", **options),
            [independence.hsic(x, table[:, 0] ** 2, **options) for x in table.T],
        ),
        (
            screen.columns(table, groups=groups, test="mmd", **options),
            [equality.mmd(x, groups=groups, **options) for x in table.T],
        ),
    ):
        for field in ("statistic", "pvalue", "effect_corrected"):
            assert getattr(result, field).tolist() == [getattr(single, field) for single in singles]


@parametrize_tests("hsic", "mmd", "dhsic")
@pytest.mark.parametrize(
    "options",
    [{"bandwidth": grid_point} for grid_point in (set(), {1, -1}, {"a"}, set(range(1, 18)))]
    + [{"bandwidth": "adaptive", "calibration": "approximate"}],
    ids=lambda options: str(options)[:30],
)
def test_invalid_bandwidth_grid_is_rejected(test, options):
    with pytest.raises((ValueError, TypeError), match="bandwidth"):
        test(*test.create_data(), **options)


@pytest.mark.parametrize("blocks", [2, 3])
def test_dhsic_rejects_adaptive_bandwidth(blocks):
    with pytest.raises(ValueError, match=r"adaptive.*dhsic"):
        independence.dhsic(*np.eye(blocks, 20), bandwidth="adaptive")
