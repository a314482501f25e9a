"""Ambiguous inputs raise an error, and similar unambiguous inputs are accepted."""

from decimal import Decimal
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

from distkern import screen
from distkern.equality import Reference, ball_divergence, energy_distance, mmd, permanova
from distkern.independence import (
    conditional_hsic,
    distance_covariance,
    partial_distance_covariance,
)

from .support.assertions import assert_equal_fields
from .support.catalog import CALLS, FAST_OPTIONS, GROUPED_CALLS, parametrize_cases

ROW_COUNT = 48
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, ROW_COUNT, 2))
INDICES = np.arange(ROW_COUNT)
GROUPS = INDICES % 2
MEASUREMENT = RNG.uniform(0, 10, ROW_COUNT).round(1)
CONTAINERS = {
    "list": list,
    "array": np.array,
    "pandas": pd.Series,
    "polars": pl.Series,
    "xarray": lambda values: xr.DataArray(np.array(values)),
    "two-columns": lambda values: {"constant": [0] * len(values), "value": values},
}
CATEGORICALS = {
    "pandas": pd.Categorical,
    "polars": lambda values: pl.Series(values, dtype=pl.Categorical),
    "enum": lambda values: pl.Series(values, dtype=pl.Enum(sorted(set(values)))),
    "xarray": lambda values: xr.Dataset.from_dataframe(pd.DataFrame({"a": pd.Categorical(values)})),
}
# Each takes one column of covariates.
GIVEN_CALLS = [
    lambda given: permanova(X, groups=INDICES // 24, given=given, **FAST_OPTIONS),
    lambda given: conditional_hsic(X, Y, given=given),
    lambda given: partial_distance_covariance(
        X, Y, given=given, metric="standardized", **FAST_OPTIONS
    ),
    lambda given: screen.columns(
        X, groups=INDICES // 24, test="permanova", given=given, **FAST_OPTIONS
    ),
]


def repeat_values(values, row_count=ROW_COUNT):
    return [values[row % len(values)] for row in range(row_count)]


def get_codes(values):
    return pd.factorize(pd.Series(values, dtype=object))[0]


@parametrize_cases(CONTAINERS | {"tuples": lambda values: [(0, value) for value in values]})
def test_measurement_is_rejected_as_labels(case):
    values = case(MEASUREMENT.tolist())
    for call in GROUPED_CALLS.values():
        with pytest.raises(ValueError, match=r"groups .* measurement.*distance_covariance"):
            call(X, values)
    with pytest.raises(ValueError, match=r"strata .* measurement"):
        distance_covariance(X, Y, strata=values)


@pytest.mark.parametrize(
    "groups",
    [
        repeat_values(np.arange(10) + 0.5, 20),
        repeat_values(np.arange(16) + 0.5),
        repeat_values(np.arange(24.0)),
        pd.Categorical(MEASUREMENT),
        MEASUREMENT.astype(str),
    ],
    ids=["ten-doses", "three-rows-each", "whole-numbers", "categorical", "text"],
)
def test_valid_numeric_groups_pass(groups):
    data = X[: len(groups)]
    expected = permanova(data, groups=get_codes(groups), **FAST_OPTIONS)
    assert_equal_fields(permanova(data, groups=groups, **FAST_OPTIONS), expected)


def test_fractional_pair_ids_pass_as_strata():
    result = energy_distance(X, groups=GROUPS, strata=INDICES // 2 / 10, **FAST_OPTIONS)
    assert_equal_fields(
        result, energy_distance(X, groups=GROUPS, strata=INDICES // 2, **FAST_OPTIONS)
    )


@pytest.mark.parametrize("row_count", [47, 48])
@pytest.mark.parametrize("name", ["list", "array", "pandas", "polars", "xarray"])
def test_subject_ids_are_rejected_as_linear_covariate(name, row_count):
    given = CONTAINERS[name]((INDICES[:row_count] // 2).tolist())
    options = {"groups": GROUPS[:row_count], "given": given}
    for call in permanova, partial(screen.columns, test="permanova"):
        with pytest.raises(ValueError, match=r"24 different integers.*\(str\).*\(float\)"):
            call(X[:row_count], **options)


def test_mostly_distinct_integers_pass_as_linear_covariate():
    ages = np.random.default_rng(1).integers(20, 80, ROW_COUNT)
    assert permanova(X, groups=GROUPS, given=ages, **FAST_OPTIONS).df == (1, 45)


SPELLINGS = {
    "case": ("ctrl", "Ctrl"),
    "space": ("ctrl", "ctrl "),
    "period": ("ctrl", "ctrl."),
    "inner-space": ("day 1", "day  1"),
    "no-break-space": ("day 1", "day\xa01"),
    "composition": ("caf\xe9", "cafe\u0301"),
    "micro-sign": ("5 \xb5g", "5 \u03bcg"),
    "byte-order-mark": ("ctrl", "\ufeffctrl"),
    "sharp-s": ("stra\xdfe", "STRASSE"),
}


@parametrize_cases(SPELLINGS, "spellings")
@parametrize_cases(CONTAINERS)
def test_respelled_labels_are_rejected(case, spellings):
    labels = case(repeat_values([*spellings, "other"]))
    calls = [partial(call, X) for call in GROUPED_CALLS.values()] + GIVEN_CALLS
    calls += [lambda labels: distance_covariance(X, Y, strata=labels)]
    calls += [lambda labels: energy_distance(X, groups=GROUPS, clusters=labels)]
    calls += [lambda labels: Reference(X[:30]).test(X[30:], strata=labels)]
    for call in calls:
        with pytest.raises(ValueError, match="differ only in") as caught:
            call(labels)
        assert all(repr(spelling) in str(caught.value) for spelling in spellings)


@pytest.mark.parametrize(
    "labels",
    [[b"a", b"A"], [("a", 1), ("A", 2)], [1, 2, "1", "2"], pl.Series(["a", "A"] * 1200)],
    ids=["bytes", "tuples", "number-and-text", "long-polars"],
)
def test_other_respelled_labels_are_rejected(labels):
    with pytest.raises(ValueError, match="differ only in"):
        energy_distance(np.arange(len(labels)), groups=labels)


@parametrize_cases(CATEGORICALS)
@pytest.mark.parametrize("values", [["AA", "Aa", "aa"], ["0.5", "1.5", "n.d."]], ids=str)
def test_categorical_dtype_declares_labels(case, values):
    labels = case(repeat_values(values))
    calls = [*GIVEN_CALLS, lambda labels: energy_distance(X, groups=labels, **FAST_OPTIONS)]
    for call in calls:
        assert_equal_fields(call(labels), call(repeat_values(["u", "v", "w"])))


def test_genotypes_pass_as_data():
    first, second = repeat_values(["AA", "Aa", "aa"]), repeat_values(["aa", "aa", "Aa"])
    expected = energy_distance(INDICES % 3, 2 - INDICES % 3 // 2, metric="discrete", **FAST_OPTIONS)
    assert_equal_fields(energy_distance(first, second, metric="discrete", **FAST_OPTIONS), expected)


NUMERIC_TEXT = {
    "thousands": ["1,200.5", "980.25", "13,400.0"],
    "whole-thousands": ["1,200", "980", "13,400"],
    "european": ["1.200,5", "980,25"],
    "spaces": ["1\u202f200", "13 400", "7"],
    "apostrophes": ["1'200", "13'400"],
    "percent": ["12.3%", "4%", "50 %"],
    "currency": ["$4.50", "-$3", "4,50 €", "(£2.00)"],
    "exponent": ["1e-3", "2.5E+4"],
    "minus-sign": ["\u22121.5", "2"],
    "not-detected": ["0.5", "1.25", "3.5", "n.d."],
    "censored": ["<0.05", "0.3", "0.7"],
    "whole-not-detected": [*"1234567", "n.d."],
    "whole-missing": ["12", "15", "NA"],
    "unit": [f"{60 + k / 2} kg" for k in range(30)],
    "currency-code": [f"USD {k}.50" for k in range(30)],
}


@parametrize_cases(NUMERIC_TEXT, "values")
@parametrize_cases(CONTAINERS)
def test_numeric_text_is_rejected_in_data_and_given(case, values):
    text = case(repeat_values(values))
    calls = [
        *GIVEN_CALLS,
        lambda text: conditional_hsic(text, Y, given=X),
        lambda text: distance_covariance(X, text, metric="standardized"),
        lambda text: mmd(text, text, metric="standardized"),
        lambda text: screen.columns(text, X, metric="standardized"),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=r"has text in column .* numbers"):
            call(text)


@pytest.mark.parametrize("metric", ["standardized", "discrete"])
@pytest.mark.parametrize(
    "values", [[f"{k},5" for k in range(8)], [*np.arange(7) / 4, "n.d."], [*"1234567", "nd"]]
)
def test_eight_numeric_texts_are_rejected(values, metric):
    with pytest.raises(TypeError, match="has text in column"):
        energy_distance(values, groups=GROUPS[:8], metric=metric)


@pytest.mark.parametrize(
    "values",
    [
        ["T1", "T2", "T3"],
        ["10mg", "20mg", "2.5 mg", "placebo"],
        [f"sample {k}" for k in range(22)],
        [f"{k}h" for k in range(12)],
        [f"{k}{letter}" for k in range(8) for letter in "ABC"],
        [str(1000 + 37 * k) for k in range(22)],
        ["1.0", "2.0", "3.0"],
        ["007", "012", "-3"],
        [*map(str, range(1, 21)), "X", "Y", "MT"],
        ["0", "1", "2", "3+"],
        ["<18", "18-65", ">65"],
        ["(0,10]", "(10,20]"],
        ["2024-01-02", "02.01.2024", "12:30"],
        ["0/0", "0/1", "1/1"],
        ["E11.9", "I10", "J45.0"],
        ["#1", "#2"],
    ],
    ids=lambda values: values[0],
)
def test_labels_with_digits_pass(values):
    for call in GIVEN_CALLS[2:]:
        expected = call(pd.Categorical(INDICES % len(values)))
        assert_equal_fields(call(repeat_values(values)), expected)


@parametrize_cases(NUMERIC_TEXT)
def test_groups_accept_any_text(case):
    result = energy_distance(X, groups=repeat_values(case), calibration=None)
    assert result.labels == tuple(case)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([1, 2, 3], ["1", "2", "3"], "numbers where .* text"),
        ([True, False], ["True", "False"], "booleans where .* text"),
        ([b"a", b"b"], ["a", "b"], "bytes where .* text"),
        (pd.Categorical([1, 2]), pd.Categorical(["1", "2"]), "numbers where .* text"),
        (np.arange(2).astype("M8[D]"), [0, 1], "dates .* where .* numbers"),
        (["a", "b"], ["A", "b"], "'a' and 'A'"),
        ([1, 2, "x"], ["1", "2", "x"], "1 and '1'"),
    ],
)
def test_samples_with_incomparable_labels_are_rejected(first, second, message):
    with pytest.raises((TypeError, ValueError), match=message):
        energy_distance(first, second, metric="discrete")
    with pytest.raises((TypeError, ValueError), match=message):
        Reference(first, metric="discrete").test(second)


def test_booleans_compare_with_numbers_but_not_with_text():
    flags = [True, False] * 10
    assert energy_distance(flags, [1, 0] * 10, metric="discrete", **FAST_OPTIONS).pvalue == 1
    with pytest.raises(TypeError, match=r"booleans where .* text"):
        energy_distance(flags, ["yes", "no"] * 10, metric="standardized")


TIED = np.tile([0.1, 0.2, 0.7], 16)
LOW_PRECISION = {
    "float32": lambda values: values.astype("f4"),
    "float16": lambda values: values.astype("f2"),
    "scalars": lambda values: list(values.astype("f4")),
    "pandas": lambda values: pd.Series(values, dtype="Float32"),
    "polars": lambda values: pl.Series(values, dtype=pl.Float32),
    "decimals": lambda values: [Decimal(str(value)) for value in values],
}


@parametrize_cases(LOW_PRECISION)
@pytest.mark.parametrize("metric", ["euclidean", "discrete"])
def test_samples_are_compared_at_the_lower_precision(case, metric):
    for first, second in (TIED, case(TIED)), (case(TIED), TIED):
        assert ball_divergence(first, second, metric=metric, **FAST_OPTIONS).pvalue == 1
        reference = Reference(first, "mmd", metric=metric, bandwidth=1e-9)
        for batch in second, first, second:
            assert reference.test(batch, **FAST_OPTIONS).pvalue == 1


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, dict])
def test_precision_is_per_column(frame):
    first = {"a": TIED, "b": X[:, 0], "c": INDICES}
    second = {"c": INDICES, "b": Y[:, 0], "a": TIED.astype("f4")}
    expected = energy_distance(
        *(np.c_[second["a"], x[:, 0], INDICES] for x in (X, Y)), **FAST_OPTIONS
    )
    assert_equal_fields(energy_distance(frame(first), frame(second), **FAST_OPTIONS), expected)
    result = Reference(frame(first)).test(frame(second), **FAST_OPTIONS)
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-12)


@pytest.mark.parametrize("precise", [1 + INDICES * 1e-12, np.r_[1e300, TIED]])
def test_rounding_never_merges_or_overflows(precise):
    coarse = TIED.astype("f4")
    expected = energy_distance(precise, coarse.astype("f8"), **FAST_OPTIONS)
    assert_equal_fields(energy_distance(precise, coarse, **FAST_OPTIONS), expected)


@pytest.mark.parametrize(
    "names",
    [["Pay", "Age"], ["pay ", "age "], ["PAY", "height"], ["pay_2024", "age_2024"], ["p.ay", "x"]],
    ids=str,
)
def test_respelled_column_names_are_not_matched_by_position(names):
    first = pd.DataFrame(X, columns=["age", "pay"])
    for call in energy_distance, lambda rows, batch: Reference(rows).test(batch):
        with pytest.raises(ValueError, match="column names") as caught:
            call(first, pl.DataFrame(Y, names))
        assert f"['age', 'pay'] and {names}" in str(caught.value)


@pytest.mark.parametrize("names", [["Age", "Pay"], ["u", "v"], ["age_y", "pay_y"]], ids=str)
def test_consistent_column_names_are_matched_by_position(names):
    samples = pd.DataFrame(X, columns=["age", "pay"]), pd.DataFrame(Y, columns=names)
    assert_equal_fields(
        energy_distance(*samples, **FAST_OPTIONS), energy_distance(X, Y, **FAST_OPTIONS)
    )


def test_xarray_keeps_a_categorical_dtype():
    frame = pd.DataFrame({"site": pd.Categorical(INDICES % 23)})
    dataset = xr.Dataset.from_dataframe(frame)
    coordinate = xr.DataArray(INDICES, {"site": pd.CategoricalIndex(frame.site)}).site
    for given in dataset, dataset.site, dataset.site.variable, coordinate:
        for call in GIVEN_CALLS:
            assert_equal_fields(call(given), call(frame))


def test_transposed_xarray_is_rejected():
    square = xr.DataArray(RNG.normal(size=(12, 12)), dims=("time", "site"))
    labels = xr.DataArray(GROUPS[:12], dims="site")
    calls = [partial(call, square, labels) for name, call in CALLS.items() if "pairs" not in name]
    calls += [partial(call, square, square.T) for call in (distance_covariance, energy_distance)]
    calls += [lambda: Reference(square).test(square.T.variable)]
    calls += [lambda: distance_covariance(square.to_dataset(name="a"), square.T)]
    for call in calls:
        with pytest.raises(ValueError, match=r"dimensions .*transpose"):
            call()
    distances = abs(square[:, 0].rename(time="site") - square[:, 0]).T
    result = energy_distance(distances, groups=labels, metric="precomputed", **FAST_OPTIONS)
    assert result.pvalue == energy_distance(square[:, 0], groups=GROUPS[:12], **FAST_OPTIONS).pvalue
