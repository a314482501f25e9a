"""Assertions that compare a result with a replay or with another result."""

import os
from unittest import mock

import numpy as np
import pytest

import distkern

from . import replay


def approx(expected, rel=1e-10, atol=0.0):
    """Like `pytest.approx`, but the absolute tolerance `atol` defaults to 0."""
    return pytest.approx(np.asarray(expected, dtype=float)[()], rel=rel, abs=atol)


def get_counts(result):
    return result.n, result.n_resamples, result.exceedances, result.pvalue


def assert_same_result(result, expected, rel=0.0):
    assert get_counts(result) == get_counts(expected)
    assert result.statistic == approx(expected.statistic, rel)


def assert_same_screen(result, expected):
    np.testing.assert_equal(
        *({k: list(v) for k, v in r.to_dict().items()} for r in (result, expected))
    )


def assert_same_null(null, expected):
    """Compares each resample at float32 accuracy, since wrong scores can give a correct count."""
    tolerance = 0.02 * np.ptp(expected) + 1e-4 * abs(expected).max() + 1e-12
    np.testing.assert_allclose(null, expected, rtol=0, atol=tolerance)


def assert_matches_replay(result, expected):
    assert result.statistic == approx(expected.statistic, 1e-9, 1e-12)
    assert (result.exceedances, result.n_resamples) == (expected.exceedances, len(expected.null))
    assert result.pvalue == approx(expected.pvalue, 1e-14)
    # A statistic of zero gives p = 1 without resampling.
    if result.calibration != "exact" and result.statistic != 0:
        assert_same_null(result.null_distribution, expected.null[:10_000])


def run_on_all_backends(test, *arrays, **options):
    """Returns one result for each instruction set and worker count."""
    results = []
    for name in distkern.instruction_sets():
        with mock.patch.dict(os.environ, DISTKERN_SIMD=name):
            serial, parallel = (test(*arrays, workers=workers, **options) for workers in (1, 2))
        assert serial.statistic == parallel.statistic, name
        results += [serial, parallel]
    return results


def create_replay_plan(test, result, arrays, **options):
    """Returns the replay plan of a call, in the row and block order that `result` reports."""
    if test.is_paired:
        options.update(row_order=result.row_order, block_order=result.block_order)
    return replay.create_plan(test.name, arrays, **options)


def assert_counts_match_replay(
    test,
    *arrays,
    n_resamples=101,
    rng=7,
    stop_after=None,
    max_memory=None,
    calibration="monte-carlo",
    **options,
):
    """Asserts that every backend matches the NumPy replay, and returns one result."""
    resampling = {"rng": rng, "n_resamples": n_resamples, "stop_after": stop_after}
    results = run_on_all_backends(
        test, *arrays, calibration=calibration, max_memory=max_memory, **resampling, **options
    )
    run_replay = {"monte-carlo": replay.run_monte_carlo, "cycles": replay.run_cycles}[calibration]
    expected = run_replay(create_replay_plan(test, results[0], arrays, **options), **resampling)
    for result in results:
        assert result.calibration == calibration
        assert_matches_replay(result, expected)
    return results[0]


def assert_counts_match_enumeration(test, *arrays, **options):
    """Asserts that every backend matches full enumeration, and returns one result."""
    expected = replay.run_exact(replay.create_plan(test.name, arrays, **options))
    size = len(expected.null)
    results = run_on_all_backends(test, *arrays, calibration="exact", n_resamples=size, **options)
    for result in results:
        assert result.calibration == "exact"
        assert_matches_replay(result, expected)
    return results[0]


def get_numeric_fields(result):
    if isinstance(result, float):
        return result
    return [np.ravel(getattr(result, field)).tolist() for field in ("statistic", "pvalue", "n")]


def assert_equal_fields(result, expected):
    np.testing.assert_equal(get_numeric_fields(result), get_numeric_fields(expected))
