"""Screens with covariates or mixed frames match the single tests."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
from scipy import sparse

from distkern import equality, independence, screen

from .support.datasets import create_covariate_data, create_mixed_frame

OPTIONS = {"n_resamples": 99, "rng": 3, "stop_after": None, "nan_policy": "omit"}


@pytest.fixture(params=[False, True], ids=["local", "executor"])
def options(request):
    with ThreadPoolExecutor(2) as pool:
        yield OPTIONS | {"executor": pool if request.param else None}


def assert_rows_match(result, singles, effect=None):
    for field in ("statistic", "pvalue", "n", "effect_corrected"):
        expected = [getattr(single, field) for single in singles]
        assert getattr(result, field) == pytest.approx(expected, rel=1e-12)
    if effect:
        assert result.effect == pytest.approx([getattr(single, effect) for single in singles])


def create_incomplete_data():
    table, groups, given = create_covariate_data(60)
    table[4, 1] = given.loc[7, "age"] = np.nan
    return table, groups, given


@pytest.mark.parametrize("convert", [np.asarray, sparse.csc_array])
def test_partial_distance_covariance_screens_match_single_calls(options, convert):
    table, _, given = create_incomplete_data()
    measure = {"given": given, "metric": ("euclidean", "euclidean", "standardized")}
    test = "partial_distance_covariance"

    def run_single(x, y):
        return independence.partial_distance_covariance(x, y, **measure, **OPTIONS)

    result = screen.pairs(convert(table), test=test, **measure, **options)
    assert_rows_match(result, [run_single(x, y) for x, y in combinations(table.T, 2)], "pdcor")
    result = screen.columns(convert(table), table[:, 2:], test=test, **measure, **options)
    assert_rows_match(result, [run_single(x, table[:, 2:]) for x in table.T], "pdcor")


@pytest.mark.parametrize("adjusted", [False, True])
def test_permanova_screens_match_single_calls(options, adjusted):
    table, groups, given = create_incomplete_data()

    def run_single(data, rows=slice(None), labels=groups):
        covariates = given.iloc[rows] if adjusted else None
        return equality.permanova(data[rows], groups=labels[rows], given=covariates, **OPTIONS)

    def run_pair(data, first, second):
        rows = np.r_[np.flatnonzero(groups == first), np.flatnonzero(groups == second)]
        return run_single(data, rows)

    options |= {"test": "permanova", "given": given if adjusted else None}
    result = screen.columns(table, groups=groups, **options)
    assert_rows_match(result, list(map(run_single, table.T)), "r_squared")
    result = screen.columns(table[:, :1], groups=groups, control=2, **options)
    assert_rows_match(result, [run_pair(table[:, 0], group, 2) for group in result.second])
    for control in (None, 2):
        result = screen.groups(table, groups, control=control, **options)
        pairs = zip(result.first, result.second, strict=True)
        assert_rows_match(result, [run_pair(table, *pair) for pair in pairs], "r_squared")


def test_groups_determined_by_given_yield_nan_rows():
    table, groups, _ = create_covariate_data(60)
    with pytest.warns(UserWarning, match="2 of 3 tests are NaN.*given determines"):
        screen.groups(table, groups, test="permanova", given=groups == 0)


def test_mixed_frame_screens_match_single_calls(options):
    table, groups = create_mixed_frame(150).drop(columns=["currency", "rate"]), np.arange(150) // 70
    measure, columns = {"metric": "standardized"}, [table[name] for name in table]
    result = screen.columns(table, groups=groups, **measure, **options)
    assert_rows_match(
        result, [equality.energy_distance(x, groups=groups, **measure, **OPTIONS) for x in columns]
    )
    result = screen.columns(table, table[["plan", "age"]], **measure, **options)
    covariance = independence.distance_covariance
    assert_rows_match(
        result, [covariance(x, table[["plan", "age"]], **measure, **OPTIONS) for x in columns]
    )
    result = screen.pairs(table, **measure, **options)
    assert_rows_match(
        result, [covariance(x, y, **measure, **OPTIONS) for x, y in combinations(columns, 2)]
    )
    result = screen.groups(table, groups, control=0, **measure, **options)
    samples = [(table[groups == group], table[groups == 0]) for group in (1, 2)]
    assert_rows_match(
        result, [equality.energy_distance(*pair, **measure, **OPTIONS) for pair in samples]
    )


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"test": "partial_distance_covariance"}, TypeError, "needs the keyword 'given'"),
        ({"test": "hsic", "given": np.arange(60.0)}, TypeError, "no keyword 'given'"),
        (
            {"test": "partial_distance_covariance", "given": np.arange(59.0)},
            ValueError,
            "given has 59 rows",
        ),
    ],
)
def test_invalid_given_is_rejected(keywords, error, message):
    with pytest.raises(error, match=message):
        screen.pairs(create_covariate_data(60)[0], **keywords)
