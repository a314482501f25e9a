"""The conditional test's check of fit."""

import numpy as np
import pytest

from audit.conditional_confounders import simulate_field
from distkern import screen
from distkern.independence import conditional_hsic


def simulate_blocks(design, seed):
    """A true null whose confounder varies between neighboring rows as much as the noise does."""
    rng = np.random.default_rng(seed)
    if design == "random walk":
        given = np.arange(500.0)
        mean = np.cumsum(rng.normal(size=500))
    else:
        given = rng.random((300, 2))
        mean = simulate_field(given, 0.02, rng)
    x, y = mean + 0.5 * rng.normal(size=(2, len(mean)))
    return x, y, given


@pytest.mark.parametrize("design", ["random walk", "field"])
@pytest.mark.parametrize("options", [{}, {"calibration": "monte-carlo", "n_resamples": 99}])
def test_undersampled_confounder_raises(design, options):
    x, y, given = simulate_blocks(design, 0)
    with pytest.raises(ValueError, match="given is sampled too sparsely"):
        conditional_hsic(x, y, given=given, **options)


def test_statistic_alone_does_not_raise():
    x, y, given = simulate_blocks("random walk", 0)
    assert conditional_hsic(x, y, given=given, calibration=None).statistic > 4


def test_refit_removes_errors_that_neither_side_shows_alone():
    # Before the refit, the z-score of this data set is 9.7.
    x, y, given = simulate_blocks("field", 2)
    assert conditional_hsic(x, y, given=given).pvalue > 0.05


def test_screen_gives_nan_only_for_the_biased_test():
    x, y, given = simulate_blocks("random walk", 0)
    table = np.column_stack([x, np.random.default_rng(1).normal(size=500), 2 * given])
    with pytest.warns(UserWarning, match="1 of 3 tests are NaN: .* sampled too sparsely"):
        result = screen.columns(table, y, given=given, test="conditional_hsic")
    assert np.isnan(result.pvalue).tolist() == [True, False, False]
    assert result.to_pandas()["determined"].tolist() == [False, False, True]


def test_other_screens_have_no_determined_column():
    result = screen.pairs(np.random.default_rng(0).normal(size=(30, 2)), calibration=None)
    assert result.determined is None
    assert "determined" not in result.to_dict()
