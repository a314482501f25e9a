"""Every finite input is accepted, and counts are invariant to scale and offset."""

import numpy as np
import pytest

from distkern import independence

from .support.assertions import approx, get_counts
from .support.catalog import (
    MONTE_CARLO,
    core_tests,
    exponent_tests,
    independence_tests,
    kernel_tests,
    parametrize_tests,
)

# Small integers are exact at both ends of the float64 range.
extreme_powers = pytest.mark.parametrize("power", [1016, -1070])
column_counts = pytest.mark.parametrize("width", [1, 3])


def scale_arrays(arrays, power):
    return [np.ldexp(x, power) for x in arrays]


@core_tests
@extreme_powers
@column_counts
@pytest.mark.parametrize(
    "options", [{}, {"calibration": "monte-carlo"}], ids=["exact", "monte-carlo"]
)
def test_counts_are_scale_invariant(test, power, width, options):
    arrays = (
        test.create_data(40, width=width, kind="integers")
        if options
        else test.create_data(6, width=width, kind="integers", array_count=2)
    )
    result, expected = (test(*a, rng=7, **options) for a in (scale_arrays(arrays, power), arrays))
    assert get_counts(result) == get_counts(expected)
    if test.name not in ("distance_covariance", "energy_distance"):
        assert result.statistic == approx(expected.statistic, 1e-13)


@extreme_powers
@column_counts
def test_dcor_is_accurate_when_statistic_overflows_or_underflows(power, width):
    x, y = np.random.default_rng(0).integers(-100, 100, (2, 30, width)).astype(float)
    expected = independence.distance_covariance(x, y, **MONTE_CARLO)
    result = independence.distance_covariance(*scale_arrays([x, y], power), **MONTE_CARLO)
    assert result.statistic == (np.inf if power > 0 else 0)
    assert result.pvalue == expected.pvalue < 1
    assert result.dcor == approx(expected.dcor, 1e-14)
    assert result.dcor2_unbiased == approx(expected.dcor2_unbiased, 1e-12)
    assert independence.distance_correlation(*scale_arrays([x, y], power)) == approx(
        expected.dcor, 1e-13
    )


@independence_tests
@column_counts
def test_blocks_at_opposite_extreme_scales_preserve_counts(test, width):
    x, y, *rest = test.create_data(width=width, kind="integers")
    result = test(np.ldexp(x, 1016), np.ldexp(y, -1070), *rest, **MONTE_CARLO)
    expected = test(x, y, *rest, **MONTE_CARLO)
    factor = 2.0**-54 if test.name == "distance_covariance" else 1
    assert get_counts(result) == get_counts(expected)
    assert result.statistic == approx(factor * expected.statistic, 1e-13)


@core_tests
@column_counts
def test_overflowing_differences_preserve_counts(test, width):
    arrays = [x - 50 for x in test.create_data(width=width, kind="integers")]
    assert get_counts(test(*scale_arrays(arrays, 1018), **MONTE_CARLO)) == get_counts(
        test(*arrays, **MONTE_CARLO)
    )


@core_tests
@column_counts
@pytest.mark.parametrize("offset", [1e8, -(2.0**52)])
def test_counts_are_translation_invariant(test, width, offset):
    arrays = test.create_data(width=width, kind="integers")
    result, expected = (
        test(*(x + offset for x in arrays), **MONTE_CARLO),
        test(*arrays, **MONTE_CARLO),
    )
    assert get_counts(result) == get_counts(expected)
    assert result.statistic == approx(expected.statistic, 1e-12)


@core_tests
@pytest.mark.parametrize(("power", "constant"), [(0, 1.7e15), (0, 1e308), (-1000, 1e300)])
def test_constant_column_does_not_affect_scaling(test, power, constant):
    arrays = test.create_data(kind="integers")
    padded = [np.column_stack([x, np.full(len(x), constant)]) for x in scale_arrays(arrays, power)]
    assert get_counts(test(*padded, **MONTE_CARLO)) == get_counts(test(*arrays, **MONTE_CARLO))


@exponent_tests
@extreme_powers
@pytest.mark.parametrize("exponent", [0.3, 1.9])
def test_counts_are_scale_invariant_for_any_exponent(test, power, exponent):
    arrays, options = test.create_data(kind="integers"), MONTE_CARLO | {"exponent": exponent}
    assert get_counts(test(*scale_arrays(arrays, power), **options)) == get_counts(
        test(*arrays, **options)
    )


@parametrize_tests("energy_distance")
@pytest.mark.parametrize("power", [900, -900])
@pytest.mark.parametrize("exponent", [1.0, 0.75])
def test_energy_is_reported_in_data_units(test, power, exponent):
    arrays, options = test.create_data(), MONTE_CARLO | {"exponent": exponent}
    result, expected = test(*scale_arrays(arrays, power), **options), test(*arrays, **options)
    for field in ("statistic", "energy", "mean_distances"):
        assert getattr(result, field) / 2.0 ** (power * exponent) == approx(
            getattr(expected, field)
        )


@kernel_tests
@extreme_powers
def test_bandwidths_are_in_data_units(test, power):
    arrays = test.create_data(width=1, kind="integers")
    for before, after in [("median", "median"), (20.0, float(np.ldexp(20.0, power)))]:
        expected = test(*arrays, bandwidth=before, **MONTE_CARLO)
        result = test(*scale_arrays(arrays, power), bandwidth=after, **MONTE_CARLO)
        assert get_counts(result) == get_counts(expected)
        assert np.ldexp(result.bandwidths, -power) == approx(expected.bandwidths, 1e-14)


@core_tests
@extreme_powers
def test_cosine_counts_are_scale_invariant(test, power):
    arrays, options = test.create_data(width=4, kind="integers"), MONTE_CARLO | {"metric": "cosine"}
    assert get_counts(test(*scale_arrays(arrays, power), **options)) == get_counts(
        test(*arrays, **options)
    )


@core_tests
@extreme_powers
def test_precomputed_counts_are_scale_invariant(test, power):
    arrays, options = test.pool_arrays(test.create_data(width=1, kind="integers"))
    matrices, options = (
        [abs(x - x.T) for x in arrays],
        options | MONTE_CARLO | {"metric": "precomputed"},
    )
    assert get_counts(test(*scale_arrays(matrices, power), **options)) == get_counts(
        test(*matrices, **options)
    )
