"""`pvalue_is_bound` reports a p-value that equals the calibration's minimum."""

import warnings

import numpy as np
import pytest

from distkern import equality, independence, screen

X, NOISE = np.random.default_rng(2).normal(size=(2, 300))


@pytest.mark.parametrize(
    "options",
    [
        {"calibration": "monte-carlo"},
        {"calibration": "monte-carlo", "stop_after": 5},
        {"calibration": "cycles"},
        {"calibration": "approximate"},
        {"serial": True},
        {"serial": True, "max_lag": 3},
    ],
    ids=str,
)
def test_pvalue_is_bound_only_for_strong_effect(options):
    table = np.column_stack([X, NOISE])
    results = [independence.hsic(column, X, rng=0, **options) for column in table.T]
    assert [result.pvalue_is_bound for result in results] == [True, False]
    rows = screen.columns(table, X, test="hsic", rng=0, **options)
    assert rows.to_dict()["pvalue_is_bound"].tolist() == [True, False]


def test_exact_pvalue_is_bound_at_design_minimum():
    assert equality.energy_distance([1, 2, 3], [7, 8, 9]).pvalue_is_bound
    assert equality.permanova([1, 2, 3], [7, 8, 9, 10]).pvalue_is_bound
    assert not equality.energy_distance([1, 2, 8], [7, 3, 9]).pvalue_is_bound
    assert not equality.energy_distance([1, 2, 3], [7, 8, 9], calibration=None).pvalue_is_bound


def test_sparse_energy_screen_reports_bounds():
    groups = np.arange(300) % 2
    rows = screen.columns(np.column_stack([X + 3 * groups, X]), groups=groups, rng=0)
    assert rows.pvalue_is_bound.tolist() == [True, False]


@pytest.mark.parametrize("by_groups", [False, True])
def test_screen_warns_when_n_resamples_prevents_discoveries(by_groups):
    table = np.random.default_rng(1).normal(size=(60, 20))
    options = {"groups": table[:, 0] > 0} if by_groups else {"target": table[:, 0]}
    with pytest.warns(UserWarning, match="20 of 20 tests.*unattainable.*leave out n_resamples"):
        screen.columns(table, **options, n_resamples=99, rng=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert screen.columns(table, **options, rng=0).pvalue_adjusted[0] <= 0.05


def test_serial_screen_with_discoveries_does_not_warn():
    table = np.random.default_rng(1).normal(size=(200, 8))
    table[:, :4] += 3 * X[:200, None]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rows = screen.pairs(table, serial=True)
    assert 6 <= np.count_nonzero(rows.pvalue_adjusted <= 0.05) < len(rows)


def test_unknown_control_hint_works():
    with pytest.raises(ValueError, match=r"control is 'rest'.*control=screen\.REST"):
        screen.groups(X, np.arange(300) % 3, control="rest")
    assert len(screen.groups(X, np.arange(300) % 3, control=screen.REST)) == 3
