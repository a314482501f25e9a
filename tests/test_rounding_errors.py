"""Error bounds compared with exact fractions, and resamples that rounding makes undecidable."""

from fractions import Fraction

import numpy as np
import pytest

from distkern import equality

from .support import oracles, replay
from .support.assertions import approx, create_replay_plan, run_on_all_backends
from .support.catalog import (
    MONTE_CARLO,
    core_tests,
    exponent_tests,
    kernel_tests,
    parametrize_tests,
)

# Each takes one column of normals.
CANCELLATION_CASES = {
    "plain": lambda x: x,
    "outlier": lambda x: np.append(x[1:], 2.0**31),
    "two-clusters": lambda x: x + 1e9 * (np.arange(len(x)) % 2),
    "offset": lambda x: x * 1e-3 + 1e9,
    "many-scales": lambda x: x * 10.0 ** np.linspace(-8, 8, len(x)),
}


def compute_error(value, exact):
    return abs(Fraction(float(value)) - exact)


def assert_error_is_bounded(test, arrays, **options):
    exact = oracles.compute_statistic(test.name, *arrays, exact=True, **options)
    for calibration in (None, "monte-carlo"):
        for result in run_on_all_backends(
            test, *arrays, calibration=calibration, n_resamples=1, **options
        ):
            assert compute_error(result.statistic, exact) <= result.statistic_error


@parametrize_tests("distance_covariance", "distance_multivariance", "energy_distance")
@pytest.mark.parametrize("shape", CANCELLATION_CASES)
@pytest.mark.parametrize("n", [12, 35])
def test_statistic_error_bounds_distance_error(test, shape, n):
    assert_error_is_bounded(
        test, [CANCELLATION_CASES[shape](x[:, 0]) for x in test.create_data(n, width=1)]
    )


@kernel_tests
@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
@pytest.mark.parametrize("bandwidth", [0.3, 1.0, 1e3, 1e6])
def test_statistic_error_bounds_kernel_error(test, kernel, bandwidth):
    assert_error_is_bounded(test, test.create_data(10, width=1), kernel=kernel, bandwidth=bandwidth)


@parametrize_tests("ball_divergence")
def test_statistic_error_bounds_ball_divergence_error(test):
    assert_error_is_bounded(test, test.create_data(31, width=1, kind="integers", array_count=3))


@parametrize_tests("distance_covariance", "distance_multivariance")
@pytest.mark.parametrize("perturbation", [0, 1e-12, 1e-6])
def test_statistic_error_bounds_error_near_independence(test, perturbation):
    x, y = np.repeat([0.1, 0.7, 1.9], 4), np.tile([0.3, 1.1, 1.2, 5.7], 3)
    y[0] += perturbation
    assert_error_is_bounded(test, [x, y])


@pytest.mark.parametrize("shape", CANCELLATION_CASES)
def test_energy_error_bounds_each_pair(shape):
    x = CANCELLATION_CASES[shape](np.random.default_rng(0).standard_normal(9))
    samples = [x, np.nextafter(x, np.inf), x + 0.1]
    pooled, codes = oracles.pool_samples(samples)
    exact = oracles.compute_energy_matrix(oracles.compute_exact_distances(pooled), codes)
    result = equality.energy_distance(*samples, calibration=None)
    for pair in np.ndindex(3, 3):
        assert compute_error(result.energy[pair], exact[pair]) <= result.energy_error[pair]
    assert result.energy_error.max() <= 1e-12 * np.ptp(pooled)


@core_tests
@pytest.mark.parametrize("width", [1, 3])
def test_well_conditioned_data_have_small_error_and_no_undecidable_resamples(test, width):
    result = test(*test.create_data(60, width=width, effect=0.1), **MONTE_CARLO)
    assert 0 <= result.statistic_error <= 1e-9 * abs(result.statistic)
    assert (result.undecidable, result.pvalue_conservative) == (0, result.pvalue)
    assert "undecidable" not in repr(result)


@pytest.mark.parametrize("constant_column_count", [0, 1])
def test_energy_is_accurate_with_large_outlier(constant_column_count):
    x, y = (np.array([[first, -4, -7, 2, 2, 2**31]]).T for first in (0, 1))
    samples = (np.pad(v, [(0, 0), (0, constant_column_count)]) for v in (x, y))
    assert equality.energy_distance(*samples).energy[0, 1] == approx(1 / 18, 1e-12)


@kernel_tests
@pytest.mark.parametrize("kernel", ["rbf", "laplacian"])
def test_large_bandwidth_preserves_statistic_and_count(test, kernel):
    arrays, options = test.create_data(8, width=1, effect=0.5), {"kernel": kernel, "bandwidth": 1e6}
    result = test(*arrays, calibration="monte-carlo", n_resamples=39, rng=7, **options)
    expected = replay.run_monte_carlo(
        create_replay_plan(test, result, arrays, exact=True, **options), 7, 39
    )
    assert result.statistic == approx(expected.statistic, 1e-8)
    assert result.exceedances == expected.exceedances < 39


@pytest.mark.parametrize("calibration", ["exact", "monte-carlo"])
def test_undecidable_resamples_are_reported(calibration):
    # Every labeling has MMD exactly 0, and exp() leaves each with an error.
    result = equality.mmd([0.7, 0, 0], np.zeros(8), calibration=calibration, n_resamples=199, rng=0)
    assert 0 < result.undecidable <= result.n_resamples
    assert result.pvalue == result.pvalue_conservative == 1
    assert "undecidable" in repr(result)


@exponent_tests
@pytest.mark.parametrize("outlier", [1e12, 1e15, 1e18])
def test_conservative_pvalue_bounds_exact_arithmetic_pvalue(test, outlier):
    arrays = test.create_data(10, width=1, array_count=2)
    for x in arrays:
        x[0] = outlier
    result = test(*arrays, calibration="monte-carlo", n_resamples=49, rng=7)
    expected = replay.run_monte_carlo(create_replay_plan(test, result, arrays, exact=True), 7, 49)
    assert max(expected.pvalue, result.pvalue) <= result.pvalue_conservative
    assert result.pvalue_conservative <= result.pvalue + result.undecidable / 50 + 1e-15


@pytest.mark.parametrize(("gap", "exceedances"), [(2.0**-31, 4), (2.0**-20, 2)])
def test_energy_ties_use_relative_tolerance(gap, exceedances):
    # On a square, two labelings tie. Stretching it separates their statistics by about `gap`.
    corners = np.array([[0, 0], [0, 1], [1 + gap, 0], [1 + gap, 1]])
    assert equality.energy_distance(corners[:2], corners[2:]).exceedances == exceedances
