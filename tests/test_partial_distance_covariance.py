"""Partial distance covariance, compared with its formula and the R package energy."""

import json

import numpy as np
import pandas as pd
import pytest

from distkern.independence import distance_covariance
from distkern.independence import partial_distance_covariance as partial_dcov

from .support import replay
from .support.catalog import MONTE_CARLO
from .support.datasets import FIXTURES, sample_rows
from .support.oracles import compute_distance_powers
from .support.replay import PartialPlan


def create_blocks(n, widths=(2, 3, 2), kind="normal", seed=0):
    rng = np.random.default_rng([seed, n])
    x, y, z = (sample_rows(rng, n, width, kind) for width in widths)
    return x + z[:, :1], y + z[:, :1] ** 2, z


def test_statistics_match_r_energy():
    cases = json.loads((FIXTURES / "covariate_values.json").read_text())
    (case,) = (case for case in cases if case["test"] == "partial_distance_covariance")
    wine = pd.read_csv(FIXTURES / case["data"], comment="#")
    result = partial_dcov(*(wine[names] for names in case["blocks"]), given=wine[case["given"]])
    for name, value in case["expect"].items():
        assert getattr(result, name) == pytest.approx(value, rel=1e-10)


@pytest.mark.parametrize("calibration", ["monte-carlo", "cycles"])
@pytest.mark.parametrize("stop_after", [None, 10])
@pytest.mark.parametrize(
    ("n", "widths", "exponent"),
    [(11, (1, 1, 1), 1), (37, (2, 3, 2), 1), (64, (1, 70, 1), 0.5), (150, (3, 1, 70), 1.5)],
)
def test_counts_match_replay(n, widths, exponent, calibration, stop_after):
    x, y, z = create_blocks(n, widths)
    options = MONTE_CARLO | {"calibration": calibration, "stop_after": stop_after}
    result = partial_dcov(x, y, given=z, exponent=exponent, **options)
    plan = PartialPlan(*(compute_distance_powers(block, exponent) for block in (x, y, z)))
    run_replay = replay.run_cycles if calibration == "cycles" else replay.run_monte_carlo
    expected = run_replay(plan, 7, 199, stop_after)
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-10)
    assert result.pdcov == pytest.approx(expected.statistic / n, rel=1e-10)
    assert result.pdcor == result.effect_corrected == pytest.approx(plan.pdcor, rel=1e-10)
    assert (result.exceedances, result.pvalue) == (expected.exceedances, expected.pvalue)
    assert result.row_order is None


@pytest.mark.parametrize("strata", [None, [0, 1, 0, 1, 0, 0]])
def test_small_permutation_set_is_enumerated(strata):
    x, y, z = (np.round(block) for block in create_blocks(6))
    result = partial_dcov(x, y, given=z, strata=strata)
    expected = replay.run_exact(PartialPlan(*map(compute_distance_powers, (x, y, z)), strata))
    assert (result.calibration, result.exceedances) == ("exact", expected.exceedances)
    null = expected.null
    assert result.zscore == pytest.approx((expected.statistic - null.mean()) / null.std(), rel=1e-4)


def test_counts_match_replay_with_many_ties():
    x, y, z = np.random.default_rng(0).integers(0, 2, (3, 90))
    expected = replay.run_monte_carlo(PartialPlan(*map(compute_distance_powers, (x, y, z))), 7, 199)
    assert partial_dcov(x, y, given=z, **MONTE_CARLO).exceedances == expected.exceedances


def test_per_block_metrics_match_oracle():
    x, y, z = create_blocks(40)
    labels = np.where(z[:, 0] > 0, "high", "low")
    metric = ("precomputed", "euclidean", "discrete")
    result = partial_dcov(compute_distance_powers(x), y, given=labels, metric=metric, **MONTE_CARLO)
    assert result.pdcor == pytest.approx(
        PartialPlan(*map(compute_distance_powers, (x, y, 1.0 * (z[:, 0] > 0)))).pdcor
    )


def test_serial_pvalue_matches_circular_shifts():
    x, y, z = create_blocks(60)
    plan = PartialPlan(*map(compute_distance_powers, (x, y, z)))
    scores = np.array([plan.score([np.roll(np.arange(60), shift)]) for shift in range(60)])
    assert partial_dcov(x, y, given=z, serial=True).pvalue == np.mean(scores >= scores[0])


def test_approximate_pvalue_matches_monte_carlo():
    x, y, z = np.random.default_rng(3).normal(size=(3, 300, 2))
    y += 0.12 * x
    result = partial_dcov(x, y, given=z, calibration="approximate")
    assert result.calibration == "approximate"
    assert result.pvalue == pytest.approx(partial_dcov(x, y, given=z, rng=0).pvalue, abs=0.01)


@pytest.mark.parametrize("width", [1, 3])
def test_block_determined_by_given_has_zero_statistic(width):
    x, _, z = create_blocks(200, (2, 2, width))
    result = partial_dcov(x, 3.7 * z + 1000, given=z)
    assert (result.statistic, result.pdcor, result.pvalue, result.undecidable) == (0, 0, 1, 0)


def test_constant_given_matches_unbiased_distance_correlation():
    x, y, _ = create_blocks(30)
    expected = distance_covariance(x, y).dcor2_unbiased
    assert partial_dcov(x, y, given=np.ones(30)).pdcor == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_counts_are_scale_invariant(scale):
    x, y, z = create_blocks(40)
    result, expected = (
        partial_dcov(x * scale, y, given=z / scale, **MONTE_CARLO),
        partial_dcov(x, y, given=z, **MONTE_CARLO),
    )
    assert result.exceedances == expected.exceedances
    assert result.pdcov == pytest.approx(expected.pdcov * scale, rel=1e-10)


def test_clusters_are_permuted_as_units():
    x, y, z = create_blocks(20)
    clusters = np.repeat(np.arange(20), 3)
    result = partial_dcov(
        x[clusters], y[clusters], given=z[clusters], clusters=clusters, **MONTE_CARLO
    )
    assert result.exceedances == partial_dcov(x, y, given=z, **MONTE_CARLO).exceedances
    with pytest.raises(ValueError, match="given"):
        partial_dcov(x[clusters], y[clusters], given=np.arange(60.0), clusters=clusters)


def test_invalid_arguments_are_rejected():
    x, y, z = create_blocks(10)
    with pytest.raises(ValueError, match="confidence_level"):
        partial_dcov(x, y, given=z, confidence_level=0.9)
    with pytest.raises(ValueError, match="given has 9 rows"):
        partial_dcov(x, y, given=z[1:])
    with pytest.raises(ValueError, match="4"):
        partial_dcov(x[:3], y[:3], given=z[:3])


def test_series_with_shared_trend_are_rejected():
    x, y, z = create_blocks(300)
    trend = np.linspace(0, 10, 300)[:, None]
    with pytest.raises(ValueError, match="stationary"):
        partial_dcov(x + trend, y + trend, given=z, serial=True)
