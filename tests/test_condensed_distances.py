"""Condensed distances are not mistaken for observations, nor observations for distances."""

from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from distkern import independence


@pytest.mark.parametrize("object_count", [20, 60])
@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
@pytest.mark.parametrize("name", ["distance_covariance", "hsic", "partial_distance_covariance"])
def test_condensed_distances_raise_and_both_hints_work(name, metric, object_count):
    points = np.random.default_rng(0).normal(size=(3, object_count, 2))
    x, y, z = (pdist(block, metric) for block in points)
    given = {"given": z} if name.startswith("partial") else {}
    call = partial(getattr(independence, name), **given, calibration=None)
    with pytest.raises(ValueError, match=f'between {object_count} objects; pass metric "precomp'):
        call(x, y)
    assert call(x, y, metric="precomputed").n == object_count
    assert call(x - x.mean(), y - y.mean()).n == len(x)


OBSERVATIONS = {
    "narrow range": lambda rng, count: rng.normal(170, 10, count),
    "moderate range": lambda rng, count: rng.normal(10, 2, count),
    "skewed": lambda rng, count: rng.exponential(size=count),
    "rare ones": lambda rng, count: rng.random(count) < 0.02,
    "rare zeros": lambda rng, count: rng.random(count) < 0.9,
    "ascending": lambda rng, count: np.arange(count),
    "descending": lambda rng, count: np.arange(count, 0, -1),
    "descending groups": lambda rng, count: np.arange(count) < count // 3,
    "decay": lambda rng, count: np.geomspace(100, 1, count),
}


@pytest.mark.parametrize("row_count", [6, 45, 105, 190, 1225])
@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_observations_of_triangular_length_are_accepted(kind, row_count):
    rng = np.random.default_rng(0)
    for _ in range(20):
        x = OBSERVATIONS[kind](rng, row_count)
        assert independence.distance_covariance(x, x, calibration=None).n == row_count
