"""The oracles match independently known values. This module does not import distkern."""

from fractions import Fraction

import numpy as np
import pytest

from .support import oracles, replay
from .support.datasets import (
    X,
    Y,
    format_case_id,
    load_arguments,
    load_cases,
    load_iris_pair,
    sample_rows,
)


@pytest.mark.parametrize("case", load_cases("peer_values.json"), ids=format_case_id)
def test_formulas_match_r_packages(case):
    arrays, options = load_arguments(case, as_integers=case["test"] == "ball_divergence")
    value = oracles.compute_statistic(case["test"], *arrays, **options)
    assert float(value) == pytest.approx(case["expect"]["statistic"], rel=1e-11)


def test_distance_covariance_matches_exact_fraction():
    dx, dy = oracles.compute_exact_distances(X), oracles.compute_exact_distances(Y)
    assert oracles.distance_covariance(dx, dy) == 6 * Fraction(2345, 324)
    assert oracles.distance_correlation(dx, dy) == pytest.approx(0.858672804590705, rel=1e-14)
    assert oracles.compute_unbiased_dcor2(dx, dy) == pytest.approx(0.634635667875062, rel=1e-14)


def test_energy_matches_exact_fraction():
    x, y = [0, -4, -7, 2, 2, 2**31], [1, -4, -7, 2, 2, 2**31]
    assert oracles.compute_statistic("energy_distance", x, y, exact=True) == 3 * Fraction(1, 18)


@pytest.mark.parametrize("exact", [False, True])
def test_mmd_matches_closed_form(exact):
    value = oracles.compute_statistic("mmd", [0, 1], [0, 1], bandwidth=1, exact=exact)
    assert float(value) == pytest.approx(np.expm1(-0.5), rel=1e-14)


def test_ball_divergence_matches_exact_fraction():
    millimeters = [np.rint(10 * x) for x in load_iris_pair()]
    assert oracles.compute_statistic("ball_divergence", *millimeters) == Fraction(2066663, 6250000)


@pytest.mark.parametrize("sizes", [(1, 4), (6, 6), (2, 7, 4, 4)])
def test_ball_counter_matches_definition(sizes):
    rng = np.random.default_rng(0)
    codes = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    d = oracles.compute_distances(sample_rows(rng, len(codes), kind="tied"))
    assert oracles.BallCounter(d)(codes) == oracles.ball_divergence(d, codes)


@pytest.mark.parametrize(
    ("name", "arrays", "exceedances", "size"),
    [
        ("energy_distance", ([0.1, 0.2, 0.4], [0.7, 1.1, 1.3]), 2, 20),
        ("energy_distance", ([0.1, 0.1, 0.1], [0.1, 0.1, 0.7]), 20, 20),
        ("energy_distance", ([0, 1], [10, 11], [20, 21]), 6, 90),
        ("distance_covariance", ([0, 1, 3, 7, 8],) * 2, 1, 120),
    ],
)
def test_enumeration_gives_known_counts(name, arrays, exceedances, size):
    actual = replay.run_exact(replay.create_plan(name, arrays))
    assert (actual.exceedances, len(actual.null)) == (exceedances, size)


@pytest.mark.parametrize(
    "case", load_cases("numpy_permutations.json"), ids="{0[seed]}-{0[n]}".format
)
def test_numpy_permutations_match_fixture(case):
    # NumPy does not promise this. If it fails, NumPy changed and the replays no longer apply.
    rng = np.random.default_rng(case["seed"])
    assert [rng.permutation(case["n"]).tolist() for _ in range(3)] == case["permutations"]
