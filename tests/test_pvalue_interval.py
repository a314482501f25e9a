"""Monte Carlo standard errors and p-value intervals match SciPy."""

import numpy as np
import pytest
from scipy.stats import beta

from distkern import _core

from .support.assertions import approx
from .support.catalog import MONTE_CARLO, core_tests


def compute_clopper_pearson_interval(b, n_resamples):
    """The 95% interval for `b` exceedances in `n_resamples` resamples."""
    lower = beta.ppf(0.025, b, n_resamples - b + 1) if b else 0
    return lower, beta.ppf(0.975, b + 1, n_resamples - b) if b < n_resamples else 1


def compute_stopped_interval(h, n_resamples):
    """The negative binomial interval: the last resample is known to be an exceedance."""
    return beta.ppf(0.025, h, n_resamples - h + 1), beta.ppf(
        0.975, h, n_resamples - h
    ) if h < n_resamples else 1


@pytest.mark.parametrize("n_resamples", [1, 2, 19, 999, 9999, 10**5, 10**6, 10**7, 10**8, 10**9])
@pytest.mark.parametrize("stopped", [False, True])
def test_intervals_match_scipy(n_resamples, stopped):
    counts = {0, 1, 2, 20, 500, n_resamples // 1000, n_resamples // 20, n_resamples // 2}
    for b in sorted(counts | {n_resamples - b for b in counts}):
        if stopped <= b <= n_resamples:
            expected = (compute_stopped_interval if stopped else compute_clopper_pearson_interval)(
                b, n_resamples
            )
            assert _core.compute_pvalue_interval(b, n_resamples, stopped) == approx(
                expected, 1e-7
            ), b


@core_tests
@pytest.mark.parametrize("effect", [0.0, 3.0])
def test_full_run_uncertainty_matches_binomial_formulas(test, effect):
    result = test(*test.create_data(effect=effect), **MONTE_CARLO)
    b, q = result.exceedances, result.exceedances / 199
    assert result.pvalue == approx((b + 1) / 200)
    assert result.mcse == approx(np.sqrt(199 * q * (1 - q)) / 200)
    assert result.pvalue_interval == approx(compute_clopper_pearson_interval(b, 199), 1e-8)


@core_tests
def test_stopped_run_uncertainty_matches_negative_binomial_formulas(test):
    result = test(*test.create_data(), stop_after=10, rng=7)
    p = 10 / result.n_resamples
    assert result.exceedances == 10
    assert result.pvalue == approx(p)
    assert result.mcse == approx(p * np.sqrt((1 - p) / 10))
    assert result.pvalue_interval == approx(compute_stopped_interval(10, result.n_resamples), 1e-8)
