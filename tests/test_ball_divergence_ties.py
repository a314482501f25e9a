"""Ball divergence ties equal radii despite rounding, and distinguishes unequal radii."""

import numpy as np
import pytest

from distkern.equality import ball_divergence

from .support import oracles, replay
from .support.assertions import approx, assert_matches_replay, assert_same_result
from .support.catalog import MONTE_CARLO
from .support.datasets import create_polygon, load_iris_pair, rotate_randomly, sample_rows


def compute_statistic(*samples, **options):
    return ball_divergence(*samples, calibration=None, **options).statistic


@pytest.mark.parametrize("width", [1, 2, 5])
@pytest.mark.parametrize("kind", ["tied", "integers"])
@pytest.mark.parametrize("shift", [0, 2**32])
def test_integer_data_match_exact_fraction(width, kind, shift):
    pooled, codes = sample_rows(np.random.default_rng(width), 30, width, kind), np.arange(30) % 3
    squared = ((pooled[:, None] - pooled[None]).astype(int) ** 2).sum(axis=2)
    expected = oracles.ball_divergence(squared, codes)
    assert compute_statistic(pooled + shift, groups=codes) == approx(expected, 1e-14)


def test_integer_radii_stay_distinct_beyond_float64_precision():
    # The squared radii from the origin, 2^60, 2^60 + 1 and 2^60 + 4, round to the same float64.
    pooled = np.array([[0, 0], [2**30, 0], [2**30, 1], [2**30, 2], [5, 9], [1, -(2**30)]])
    codes = np.array([0, 0, 1, 1, 1, 0])
    squared = ((pooled[:, None] - pooled[None]) ** 2).sum(axis=2)
    expected = oracles.ball_divergence(squared, codes)
    assert expected != oracles.ball_divergence(squared.astype(float), codes)
    assert compute_statistic(pooled, groups=codes) == approx(expected, 1e-14)


@pytest.mark.parametrize("unit", [1, 10, 1 / 2.54, 0.01], ids=["cm", "mm", "inch", "m"])
@pytest.mark.parametrize("rotation", [None, *range(5)])
def test_iris_statistic_is_invariant_to_unit_and_rotation(unit, rotation):
    samples = [unit * x for x in load_iris_pair()]
    if rotation is not None:
        samples = [rotate_randomly(x, np.random.default_rng(rotation)) for x in samples]
    assert compute_statistic(*samples) == approx(2066663 / 6250000, 1e-13)


def test_decimal_data_match_integer_counts():
    integers = sample_rows(np.random.default_rng(0), 40, 2, "tied") + 7
    result, expected = (
        ball_divergence(x, groups=np.arange(40) % 2, **MONTE_CARLO)
        for x in (integers / 10, integers)
    )
    assert_same_result(result, expected)


def test_octagon_statistic_is_rotation_invariant():
    inside = np.isin(np.arange(8), [0, 1, 2, 5])
    for angle in np.linspace(0, 2 * np.pi, 50):
        assert compute_statistic(create_polygon(8, angle), groups=inside) == approx(11 / 64, 1e-14)


@pytest.mark.parametrize("n", [4, 5, 6, 7, 9, 12, 17, 24])
def test_regular_polygons_match_exact_ties(n):
    rng = np.random.default_rng(n)
    steps = abs(np.subtract.outer(np.arange(n), np.arange(n)))
    ball_counter = oracles.BallCounter(np.minimum(steps, n - steps))
    for angle in rng.uniform(0, 2 * np.pi, 10):
        codes = rng.permutation(np.arange(n) % 2)
        assert compute_statistic(create_polygon(n, angle), groups=codes) == approx(
            ball_counter(codes), 1e-14
        )


def test_radii_differing_by_few_ulps_stay_distinct():
    result = ball_divergence([6.66133815e-16, 3, -6.66133815e-16], [-1, 2, 2])
    assert result.statistic == approx(31 / 81, 1e-14)
    assert (result.exceedances, result.n_resamples) == (6, 20)


def test_large_offset_column_does_not_merge_radii():
    rng = np.random.default_rng(1)
    pooled, codes = (
        np.hstack([sample_rows(rng, 30, 1, "tied"), sample_rows(rng, 30)]),
        np.arange(30) % 2,
    )
    expected = oracles.compute_statistic("ball_divergence", pooled, groups=codes)
    assert compute_statistic(pooled + np.array([1.7e15, 0, 0]), groups=codes) == approx(
        expected, 1e-14
    )


def test_precomputed_distances_are_compared_exactly():
    pooled, codes = oracles.pool_samples(load_iris_pair())
    d, options = oracles.compute_distances(pooled), {"groups": codes, "metric": "precomputed"}
    expected = replay.run_monte_carlo(replay.create_plan("ball_divergence", [d], **options), 7, 199)
    assert expected.statistic != approx(2066663 / 6250000, 1e-4)
    assert_matches_replay(ball_divergence(d, **options, **MONTE_CARLO), expected)


@pytest.mark.parametrize("outlier", [1e9, 2.0**40, 1e14])
@pytest.mark.parametrize("classes", ["uv", "uvw", "stuvw"])
def test_ties_with_outlier_are_invariant_to_row_order(outlier, classes):
    codes = np.arange(24) // 12
    for seed in range(10):
        rng = np.random.default_rng(seed)
        numbers, order = rng.normal(size=24).round(), rng.permutation(24)
        numbers[0] = outlier
        labels = rng.choice(list(classes), 24)
        actual = [
            compute_statistic(
                {"v": numbers[o], "l": labels[o]}, groups=codes[o], metric="standardized"
            )
            for o in (slice(None), order)
        ]
        assert actual[0] == approx(actual[1], 1e-14)
