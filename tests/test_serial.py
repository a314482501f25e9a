"""`serial` and `max_lag`, compared with explicit circular shifts."""

from contextlib import suppress

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest

from distkern import independence, screen

from .support import oracles
from .support.assertions import approx, run_on_all_backends
from .support.catalog import equality_tests, independence_tests, mutual_tests, parametrize_tests
from .support.designs import count_exceedances, list_shifts, score_shifts

mpl.use("Agg")


def create_lagged_series(n=200, lag=3):
    """Returns series in which y[t + lag] depends on the square of x[t]."""
    x, noise = np.random.default_rng(0).normal(size=(2, n))
    return x, np.roll(x, lag) ** 2 + 0.5 * noise


@independence_tests
@pytest.mark.parametrize(("n", "width"), [(61, 1), (64, 3)])
def test_two_blocks_enumerate_all_circular_shifts(test, n, width):
    blocks = test.create_data(n, width=width, array_count=2)
    statistic, *null = score_shifts(test.name, blocks, list_shifts(n, 2))
    for result in run_on_all_backends(test, *blocks, serial=True, n_resamples=5, stop_after=1):
        assert result.statistic == approx(statistic)
        assert result.null_distribution == approx(null, 1e-8)
        b = count_exceedances(statistic, np.array(null))
        assert (result.exceedances, result.n_resamples, result.pvalue) == (b, n - 1, (b + 1) / n)
        assert (result.calibration, result.mcse, result.row_order) == ("shifts", None, None)
        assert result.zscore == approx((statistic - np.mean(null)) / np.std(null), 1e-6)
        assert (result.lag, result.by_lag.tolist()) == (0, [result.statistic])


@parametrize_tests("distance_covariance", "hsic")
@pytest.mark.parametrize("levels", [None, 2])
@pytest.mark.parametrize(("n", "max_lag"), [(60, 1), (101, 2), (140, 3)])
def test_null_values_are_maxima_over_lag_window(test, levels, n, max_lag):
    rng = np.random.default_rng(n)
    x, y = rng.integers(0, levels, (2, n)) if levels else rng.normal(size=(2, n, 2))
    scores = score_shifts(test.name, [x, y], list_shifts(n, 2))
    lags = np.arange(-max_lag, max_lag + 1)
    statistic, *null = (scores[(s - lags) % n].max() for s in range(n))
    result = test(x, y, serial=True, max_lag=max_lag)
    assert result.by_lag == approx(scores[-lags], 1e-8, 1e-14)
    assert result.statistic == result.by_lag[result.lag + max_lag] == approx(statistic)
    assert result.null_distribution == approx(null, 1e-8, 1e-14)
    assert result.pvalue == (count_exceedances(statistic, np.array(null)) + 1) / n
    assert result.pvalue >= (2 * max_lag + 1) / n


@pytest.mark.parametrize("lag", [3, -2])
def test_result_fields_use_selected_lag(lag):
    x, y = create_lagged_series(lag=lag)
    result = independence.distance_covariance(x, y, serial=True, max_lag=4)
    assert (result.lag, result.pvalue) == (lag, 9 / 200)
    matrices = oracles.compute_distances(x), oracles.compute_distances(np.roll(y, -lag))
    assert result.dcor == approx(oracles.distance_correlation(*matrices))
    assert result.dcor2_unbiased == approx(oracles.compute_unbiased_dcor2(*matrices))
    assert f"lag={lag}" in repr(result)
    uncalibrated = independence.distance_covariance(x, y, serial=True, max_lag=4, calibration=None)
    assert (uncalibrated.statistic, uncalibrated.lag, uncalibrated.n_resamples) == (
        result.statistic,
        lag,
        0,
    )


def test_constant_series_gives_pvalue_one_at_lag_zero():
    result = independence.hsic(np.ones(200), create_lagged_series()[1], serial=True, max_lag=4)
    assert (*result, result.lag) == (0, 1, 0)


@mutual_tests
def test_small_shift_set_of_three_blocks_is_enumerated(test):
    blocks = test.create_data(13)
    statistic, *null = score_shifts(test.name, blocks, list_shifts(13, 3))
    result = test(*blocks, serial=True)
    b = count_exceedances(statistic, np.array(null))
    assert (result.exceedances, result.n_resamples, result.pvalue) == (b, 168, (b + 1) / 169)
    assert (result.calibration, result.mcse, result.lag) == ("shifts", None, None)


@mutual_tests
@pytest.mark.parametrize("array_count", [3, 4])
def test_random_shifts_match_replay(test, array_count):
    blocks, reference_rng, passed_rng = (
        test.create_data(37, array_count=array_count),
        *map(np.random.default_rng, (7, 7)),
    )
    shifts = [reference_rng.integers(37, size=array_count - 1) for _ in range(199)]
    statistic, *null = score_shifts(test.name, blocks, [[0] * (array_count - 1), *shifts])
    result = test(*blocks, serial=True, n_resamples=199, rng=passed_rng)
    assert result.pvalue == (count_exceedances(statistic, np.array(null)) + 1) / 200
    assert result.null_distribution == approx(null, 1e-3)
    assert (result.calibration, result.mcse > 0) == ("shifts", True)
    assert (
        passed_rng.integers(1000, size=3).tolist() == reference_rng.integers(1000, size=3).tolist()
    )
    stopped = test(*blocks, serial=True, n_resamples=199, rng=7, stop_after=3)
    assert stopped.pvalue == 3 / (np.flatnonzero(np.array(null) >= statistic)[2] + 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strata": np.arange(200) % 2}, "serial .* strata"),
        ({"clusters": np.arange(200) // 2}, "serial .* clusters"),
        ({"confidence_level": 0.95}, "confidence_level .* serial"),
        ({"calibration": "cycles"}, "serial .* calibration .cycles"),
        ({"calibration": "approximate"}, "serial .* calibration .approximate"),
        ({"serial": False, "calibration": "shifts"}, "calibration .shifts. requires serial"),
        ({"serial": False, "max_lag": 1}, "max_lag requires serial"),
        ({"max_lag": 5}, "max_lag can be at most 4 for 200 rows"),
        ({"max_lag": 2**63}, "max_lag can be at most 4"),
        ({"max_lag": -1}, "max_lag must be"),
    ],
)
def test_incompatible_options_are_rejected(options, message):
    x, y = create_lagged_series()
    with pytest.raises(ValueError, match=message):
        independence.hsic(x, y, **{"serial": True} | options)
    with pytest.raises(ValueError, match=message):
        screen.columns(x, y, **{"serial": True} | options)


def test_max_lag_requires_two_blocks():
    with pytest.raises(ValueError, match=r"max_lag is not available.*three or more blocks"):
        independence.dhsic(*create_lagged_series(), np.ones(200), serial=True, max_lag=1)


@equality_tests
def test_equality_tests_reject_serial_with_clusters_hint(test):
    with pytest.raises(ValueError, match=f"serial is not available for {test.name}.*clusters"):
        test(*test.create_data(), serial=True)


def test_screens_match_single_calls_and_report_lags():
    x, y = create_lagged_series(400)
    table = np.column_stack([x, y, np.roll(x, 1)])
    result = screen.pairs(table, serial=True, max_lag=3, adjust=None)
    assert result.lag.tolist() == result.to_dict()["lag"].tolist() == [3, 1, -2]
    for k, pair in enumerate(zip(result.first, result.second, strict=True)):
        single = independence.distance_covariance(*table.T[list(pair)], serial=True, max_lag=3)
        assert (result.statistic[k], result.pvalue[k], result.effect[k]) == (*single, single.dcor)
    plain = screen.columns(table, y, serial=True)
    assert (plain.lag, set(plain.calibration)) == (None, {"shifts"})
    assert "lag" not in plain.to_dict()


def test_plot_shows_statistic_by_lag():
    result = independence.hsic(*create_lagged_series(), serial=True, max_lag=4)
    lag_line, best, threshold = result.plot().lines
    assert lag_line.get_xydata().T.tolist() == [list(range(-4, 5)), result.by_lag.tolist()]
    assert best.get_xydata().tolist() == [[3, result.statistic]]
    assert threshold.get_ydata()[0] < result.statistic
    assert result.plot(kind="null").get_ylabel() == "resamples"
    with pytest.raises(ValueError, match="needs a test of two series"):
        independence.hsic(*create_lagged_series()).plot(kind="lags")


TIME = np.arange(240)
SHARED_MEANS = {
    "trend": (TIME / 120, "both have a trend"),
    "hump": (1.5 * np.sin(TIME * np.pi / 240), "both have a trend"),
    "weak season": (0.7 * np.sin(TIME * np.pi / 6), "share a season of about 12 rows"),
    "uneven season": (np.sin(TIME * 2 * np.pi / 8.77), "share a season of about 9 rows"),
    "sharp season": (2.0 * (TIME % 7 == 0), "share a season of about 7 rows"),
}


@independence_tests
@pytest.mark.parametrize("pattern", SHARED_MEANS)
def test_mean_pattern_is_rejected_only_when_shared(test, pattern):
    signal, message = SHARED_MEANS[pattern]
    *rest, x, y = np.random.default_rng(1).normal(size=(test.array_count, 240))
    with pytest.raises(
        ValueError, match=f"serial requires stationary .*{message}.*difference them"
    ):
        test(*rest, x + signal, y + signal, serial=True)
    assert test(*rest, x + signal, y + signal, serial=True, calibration=None).statistic > 0
    accepted_count = 0
    for y in np.random.default_rng(2).normal(size=(20, 240)):
        with suppress(ValueError):
            accepted_count += test(*rest, x + signal, y, serial=True, n_resamples=9).pvalue > 0
    assert accepted_count >= 17


@pytest.mark.parametrize("scale", [1e-300, 1.0, 1e300])
def test_random_walks_are_rejected_and_increments_accepted(scale):
    x, y = scale * np.random.default_rng(0).normal(size=(2, 500))
    with pytest.raises(ValueError, match=r"unit root|autocorrelated"):
        independence.distance_covariance(x.cumsum(), y.cumsum(), serial=True)
    assert independence.distance_covariance(x, x + y, serial=True).pvalue == 1 / 500


def test_screen_skips_pairs_with_shared_trend():
    table = np.random.default_rng(0).normal(size=(240, 3)) + np.outer(TIME / 80, [1, 0, 1])
    with pytest.warns(UserWarning, match="1 of 3 tests are NaN: their series share a trend"):
        result = screen.pairs(table, serial=True, adjust=None)
    assert np.isnan(result.pvalue).tolist() == [False, True, False]


@pytest.mark.parametrize("period", [5, 7, 12, 24, 52])
@pytest.mark.parametrize("amplitude", [0.7, 3.0])
@pytest.mark.parametrize("shape", ["sinusoid", "sawtooth"])
def test_error_reports_the_fundamental_period(period, amplitude, shape):
    phases = np.arange(600) % period / period
    signal = np.sin(2 * np.pi * phases) if shape == "sinusoid" else 3 * phases
    for x, y in amplitude * signal + np.random.default_rng(0).normal(size=(5, 2, 600)):
        with pytest.raises(ValueError, match=f"a season of about {period} rows"):
            independence.distance_covariance(x, y, serial=True)


STEPS = np.arange(960)
SHARED_SCALES = {
    "season": (np.exp(np.sin(STEPS * np.pi / 12) / 2), "a season of about 24 rows"),
    "step": (1 + (STEPS >= 480), "a trend or step"),
    "late step": (1 + (STEPS >= 800), "a trend or step"),
    "ramp": (1 + STEPS / 960, "a trend or step"),
    "burst": (1 + 2 * (abs(STEPS - 400) < 50), "a trend or step"),
}


@independence_tests
@pytest.mark.parametrize("pattern", SHARED_SCALES)
def test_shared_variance_is_rejected_until_rescaled(test, pattern):
    scale, cause = SHARED_SCALES[pattern]
    series = scale * np.random.default_rng(0).normal(size=(test.array_count, 960))
    with pytest.raises(ValueError, match=f"share {cause} that changes the variance.*running scale"):
        test(*series, serial=True)
    frame = pd.DataFrame(series.T)
    deviations = (frame - frame.mean()).abs()
    if pattern == "season":
        running_scale = deviations.groupby(STEPS % 24).transform("mean")
    else:
        running_scale = deviations.rolling(25, center=True, min_periods=1).mean()
    rescaled = (frame / running_scale).to_numpy().T
    assert test(*rescaled, serial=True, n_resamples=99, rng=0).pvalue > 0.01


def test_differenced_growth_is_rejected_until_log_transformed():
    levels = np.geomspace(1, 5, 201) * (1 + np.random.default_rng(0).normal(size=(2, 201)) / 20)
    with pytest.raises(
        ValueError, match=r"changes the variance.*take logarithms.*test the result$"
    ):
        independence.hsic(*np.diff(levels), serial=True)
    assert independence.hsic(*np.diff(np.log(levels)), serial=True).pvalue > 0.05


def test_screen_skips_pairs_with_shared_variance_trend():
    table = np.random.default_rng(0).normal(size=(960, 3)) * (1 + np.outer(STEPS / 480, [1, 0, 1]))
    with pytest.warns(UserWarning, match="1 of 3 tests are NaN"):
        result = screen.pairs(table, serial=True, adjust=None)
    assert np.isnan(result.pvalue).tolist() == [False, True, False]


def run_pair_screen(x, y, **options):
    return screen.pairs(np.column_stack([x, y]), adjust=None, **options)


def run_column_screen(x, y, **options):
    return screen.columns(x, y, adjust=None, **options)


def run_partial_test(x, y, **options):
    return independence.partial_distance_covariance(x, y, given=np.cos(9 * y), **options)


@pytest.mark.parametrize(
    "call", [independence.hsic, run_partial_test, run_pair_screen, run_column_screen]
)
def test_missing_value_hints_work_under_serial(call):
    x, y = create_lagged_series(lag=0)
    x[:2] = y[-1] = np.nan
    with pytest.raises(ValueError, match=r'nan_policy="omit" drops incomplete rows at the start'):
        call(x, y, serial=True)
    result = call(x, y, serial=True, nan_policy="omit")
    expected = call(x[2:-1], y[2:-1], serial=True)
    assert (result.statistic, result.pvalue, result.n) == (expected.statistic, expected.pvalue, 197)
    x[50] = np.nan
    with pytest.raises(ValueError, match=r"serial .* row 50 from inside the series; interpolate"):
        call(x, y, serial=True, nan_policy="omit")
    assert call(pd.Series(x).interpolate().to_numpy(), y, serial=True, nan_policy="omit").n == 197
