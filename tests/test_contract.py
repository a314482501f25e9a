"""Every test in the catalog, with every option, container and invalid input."""

import inspect
from datetime import date

import numpy as np
import pandas as pd
import polars as pl
import pytest

from distkern import equality, independence

from .support.assertions import approx, assert_same_result
from .support.catalog import (
    CAPABILITIES,
    CORE_TESTS,
    MONTE_CARLO,
    PUBLIC_TESTS,
    kernel_tests,
    parametrize_tests,
    public_tests,
)
from .support.containers import (
    COLUMN_FACTORIES,
    LABEL_FACTORIES,
    MISSING_VALUE_FACTORIES,
    TABLE_FACTORIES,
)

independence_tests = parametrize_tests(*PUBLIC_TESTS, where=lambda test: test.is_paired)
equality_tests = parametrize_tests(*PUBLIC_TESTS, where=lambda test: not test.is_paired)
stratified_tests = parametrize_tests(*PUBLIC_TESTS, where=lambda test: test.supports("strata"))
exponent_tests = parametrize_tests(
    *PUBLIC_TESTS, where=lambda test: "exponent" in inspect.signature(test.function).parameters
)

BAD_INPUT = (ValueError, TypeError)
DEFAULTS = {
    "metric": "euclidean",
    "n_resamples": 9999,
    "calibration": "auto",
    "rng": None,
    "workers": None,
    "max_memory": None,
    "strata": None,
    "stop_after": None,
    "nan_policy": "raise",
    "progress": None,
}


def supports_options(test, options):
    """Only a test that supports `metric="standardized"` has a `metric` keyword."""
    features = {"strata": "strata", "metric": "standardized"}
    return all(test.supports(features[key]) for key in options.keys() & features.keys())


def parametrize_supported(options):
    """Parametrizes over each public test and each entry of `options` that it supports."""
    return pytest.mark.parametrize(
        ("test", "option"),
        [
            pytest.param(test, option, id=f"{name}-{next(iter(option))}")
            for name, test in PUBLIC_TESTS.items()
            for option in options
            if supports_options(test, option)
        ],
    )


def test_catalog_lists_every_public_test():
    public = {
        name
        for module in (independence, equality)
        for name, value in vars(module).items()
        if inspect.isfunction(value)
        and value.__module__ == module.__name__
        and not name.startswith("_")
    }
    assert public == {*PUBLIC_TESTS, "distance_correlation"}
    assert {name.partition(",")[0] for name in CAPABILITIES} == {*PUBLIC_TESTS, "Reference"}


@public_tests
def test_defaults_match_explicit_values(test):
    arrays = test.create_data()
    kernel_options = {"kernel": "rbf", "bandwidth": "median"} if test.has_kernel else {}
    result = test(*arrays, rng=1)
    defaults = {
        key: value for key, value in DEFAULTS.items() if supports_options(test, {key: value})
    }
    assert_same_result(result, test(*arrays, **defaults | kernel_options | {"rng": 1}))
    expected = ("approximate", 0) if test.name == "conditional_hsic" else ("monte-carlo", 9999)
    assert (result.calibration, result.n_resamples, result.n) == (*expected, 24)


@parametrize_supported(
    [
        {"calibration": "auto"},
        {"n_resamples": np.int32(199)},
        {"rng": np.uint8(7)},
        {"workers": 1},
        {"workers": np.int64(5)},
        {"max_memory": 2**40},
        {"strata": ["one"] * 24},
        {"stop_after": 200},
        {"nan_policy": "omit"},
        {"progress": True},
        {"progress": False},
    ],
)
def test_neutral_options_preserve_result(test, option):
    arrays = test.create_data()
    options = MONTE_CARLO
    if test.name == "conditional_hsic" and "calibration" in option:
        options = MONTE_CARLO | {"calibration": "approximate"}
    assert_same_result(test(*arrays, **options | option), test(*arrays, **options))


@public_tests
@pytest.mark.parametrize(
    ("feature", "option"),
    [
        ("strata", {"strata": np.arange(24) % 2}),
        ("clusters", {"clusters": np.arange(24)}),
        ("standardized", {"metric": "standardized"}),
        ("confidence_level", {"confidence_level": 0.9}),
        ("cycles", {"calibration": "cycles"}),
        ("approximate", {"calibration": "approximate"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_feature_is_accepted_only_if_declared(test, feature, option):
    arrays = test.create_data(array_count=3 if test.requires_given else 2)
    if test.supports(feature):
        assert test(*arrays, **MONTE_CARLO | option).n == 24
    else:
        with pytest.raises(BAD_INPUT, match=next(iter(option))):
            test(*arrays, **MONTE_CARLO | option)


@public_tests
def test_calibration_none_returns_statistic_only(test):
    arrays = test.create_data()
    result = test(*arrays, calibration=None)
    assert result.statistic == approx(test(*arrays, **MONTE_CARLO).statistic, 1e-12)
    assert np.isnan(result.pvalue)
    assert (result.calibration, result.mcse, result.pvalue_interval) == (None, None, None)
    assert (result.n_resamples, result.exceedances) == (0, 0)


BAD_OPTIONS = {
    "n_resamples": [0, -1, 10**9 + 1, 2**70, 9.5, "many"],
    "calibration": ["bootstrap", 1],
    "rng": [-1, "seed", 0.5],
    "workers": [0, -2, 1.5],
    "max_memory": [-1, "1 GB"],
    "strata": [[0] * 23, 3],
    "stop_after": [0, -1, 2.5],
    "nan_policy": ["propagate", None],
    "progress": ["yes"],
    "metric": ["cityblock", 2, ("euclidean",) * 5],
    "no_such_keyword": [1],
}


def assert_rejected(test, keyword, values):
    for value in values:
        with pytest.raises(BAD_INPUT, match=keyword):
            test(*test.create_data(), **{keyword: value})


@public_tests
@pytest.mark.parametrize("keyword", BAD_OPTIONS)
def test_invalid_options_are_rejected(test, keyword):
    assert_rejected(test, keyword, BAD_OPTIONS[keyword])


@kernel_tests
def test_invalid_kernel_options_are_rejected(test):
    assert_rejected(test, "kernel", ["linear", None, ("rbf",) * 5])
    assert_rejected(test, "bandwidth", [0, -1.0, np.nan, np.inf, "mean", (1.0,) * 5])


@exponent_tests
def test_invalid_exponents_are_rejected(test):
    # PERMANOVA also accepts squared distances.
    too_large = 2.1 if test.name == "permanova" else 2
    assert_rejected(test, "exponent", [0, too_large, -1, np.nan, np.inf, "one"])


@public_tests
@pytest.mark.parametrize("container", TABLE_FACTORIES)
def test_table_containers_match_arrays(test, container):
    arrays = test.create_data(width=3, kind="integers")
    assert_same_result(
        test(*map(TABLE_FACTORIES[container], arrays), **MONTE_CARLO), test(*arrays, **MONTE_CARLO)
    )


@public_tests
@pytest.mark.parametrize("container", COLUMN_FACTORIES)
def test_column_containers_match_arrays(test, container):
    arrays = test.create_data(width=1, kind="binary")
    wrapped = (COLUMN_FACTORIES[container](x[:, 0]) for x in arrays)
    assert_same_result(test(*wrapped, **MONTE_CARLO), test(*arrays, **MONTE_CARLO))


@public_tests
def test_float32_matches_float64_copy(test):
    arrays = [x.astype(np.float32) for x in test.create_data()]
    assert_same_result(
        test(*arrays, **MONTE_CARLO), test(*(x.astype(float) for x in arrays), **MONTE_CARLO)
    )


@parametrize_supported(
    [{"metric": "euclidean"}, {"metric": "cosine"}, {"metric": "discrete"}, {"nan_policy": "omit"}]
)
def test_inputs_are_not_modified(test, option):
    arrays = test.create_data()
    test(*arrays, **option, **MONTE_CARLO)
    np.testing.assert_equal(arrays, test.create_data())


@pytest.mark.parametrize(
    ("test", "k"),
    [
        pytest.param(test, k, id=f"{name}-{k}")
        for name, test in PUBLIC_TESTS.items()
        for k in range(test.array_count)
    ],
)
@pytest.mark.parametrize("container", MISSING_VALUE_FACTORIES)
def test_missing_values_raise_or_are_omitted(test, container, k):
    arrays = test.create_data(kind="integers")
    incomplete = [
        MISSING_VALUE_FACTORIES[container](x, 2, 1) if r == k else x for r, x in enumerate(arrays)
    ]
    with pytest.raises(ValueError, match=test.get_argument_pattern(k)) as caught:
        test(*incomplete)
    caught.match(r"row 2\b")
    complete = [
        np.delete(x, 2, axis=0) if test.is_paired or r == k else x for r, x in enumerate(arrays)
    ]
    result = test(*incomplete, nan_policy="omit", **MONTE_CARLO)
    assert_same_result(result, test(*complete, **MONTE_CARLO))
    assert result.n == 23


@public_tests
@pytest.mark.parametrize("value", [np.inf, -np.inf])
@pytest.mark.parametrize("nan_policy", ["raise", "omit"])
def test_infinity_is_rejected_under_any_nan_policy(test, value, nan_policy):
    arrays = test.create_data()
    arrays[1][5, 0] = value
    with pytest.raises(ValueError, match=test.get_argument_pattern(1)) as caught:
        test(*arrays, nan_policy=nan_policy)
    caught.match(r"row 5\b")


BAD_ARRAYS = {
    "scalar": lambda x: 1.0,
    "none": lambda x: None,
    "three-dimensional": lambda x: np.stack([x, x], axis=2),
    "no-columns": lambda x: x[:, :0],
    "no-rows": lambda x: x[:0],
    "ragged": lambda x: [[1.0], *x[1:].tolist()],
    "complex": lambda x: x + 1j,
    "text": lambda x: np.full(x.shape, "a"),
    "text-column": lambda x: pd.DataFrame({0: x[:, 0], 1: "a"}),
    "dates": lambda x: np.ones(x.shape, "datetime64[s]"),
    "durations": lambda x: [[np.timedelta64(1, "D"), 0.5]] * len(x),
    "pandas-dates": lambda x: pd.DataFrame({0: x[:, 0], 1: date(2020, 1, 1)}),
    "polars-dates": lambda x: pl.DataFrame({"a": x[:, 0], "b": [date(2020, 1, 1)] * len(x)}),
    "wrong-shape": lambda x: np.ones((len(x) - 1, 3)),
}
TEXT_AND_TIME_CASES = ("text", "text-column", "dates", "durations", "pandas-dates", "polars-dates")


@public_tests
@pytest.mark.parametrize("case", BAD_ARRAYS)
def test_invalid_arrays_are_rejected(test, case):
    arrays = test.create_data()
    arrays[1] = BAD_ARRAYS[case](arrays[1])
    if test.name == "conditional_hsic" and case in TEXT_AND_TIME_CASES:
        # It accepts labels and times. These columns are constant, so they have no effect.
        has_numbers = case in ("text-column", "pandas-dates", "polars-dates")
        x, y, given = test.create_data()
        expected = test(x, y[:, 0] if has_numbers else np.zeros(24), given)
        assert tuple(test(*arrays)) == approx(tuple(expected))
        return
    with pytest.raises(BAD_INPUT, match=test.get_argument_pattern(1)):
        test(*arrays)


@public_tests
def test_min_row_count_is_enforced(test):
    arrays = test.create_data(test.min_rows)
    assert test(*arrays, n_resamples=9).n == test.min_rows
    with pytest.raises(ValueError):
        test(*(x[1:] if test.is_paired or k else x for k, x in enumerate(arrays)))


@public_tests
def test_omitting_all_rows_is_rejected(test):
    first, *rest = test.create_data()
    with pytest.raises(ValueError):
        test(first * np.nan, *rest, nan_policy="omit")


@public_tests
@pytest.mark.parametrize("argument_count", [0, 1])
def test_too_few_arguments_are_rejected(test, argument_count):
    with pytest.raises(BAD_INPUT):
        test(*test.create_data()[:argument_count])


@parametrize_tests("distance_covariance", "hsic", "mmd")
def test_too_many_arguments_are_rejected(test):
    with pytest.raises(BAD_INPUT):
        test(*test.create_data(array_count=3))


@parametrize_tests("distance_multivariance")
def test_max_block_count_is_enforced(test):
    blocks = test.create_data(5, width=1, array_count=257)
    assert 0 < test(*blocks[1:], n_resamples=9).pvalue <= 1
    with pytest.raises(ValueError, match="256"):
        test(*blocks)


@equality_tests
@pytest.mark.parametrize("container", LABEL_FACTORIES)
def test_groups_are_ordered_by_first_appearance(test, container):
    samples, labels = test.create_data(23), LABEL_FACTORIES[container]([1] * 12 + [0] * 11)
    result, expected = (
        test(np.vstack(samples), groups=labels, **MONTE_CARLO),
        test(*samples, **MONTE_CARLO),
    )
    assert_same_result(result, expected)
    assert list(result.labels) == [labels[0], labels[22]]
    assert list(expected.labels) == [0, 1]
    assert list(result.sizes) == list(expected.sizes) == [12, 11]


@stratified_tests
@pytest.mark.parametrize("container", LABEL_FACTORIES)
def test_strata_accept_any_label_type(test, container):
    arrays, codes = test.create_data(), [1, 0, 1] * 8
    result = test(*arrays, strata=LABEL_FACTORIES[container](codes), **MONTE_CARLO)
    assert_same_result(result, test(*arrays, strata=codes, **MONTE_CARLO))


NULL_LABELS = {
    "none": lambda v: v,
    "nan": lambda v: np.array(v, dtype=float),
    "masked": lambda v: np.ma.masked_invalid(np.array(v, dtype=float)),
    "pandas": lambda v: pd.Series(v, dtype="Int64"),
    "categorical": pd.Categorical,
    "polars": pl.Series,
}


@pytest.mark.parametrize(
    ("name", "keyword"),
    [(name, "strata") for name, test in PUBLIC_TESTS.items() if test.supports("strata")]
    + [(name, "groups") for name, test in PUBLIC_TESTS.items() if not test.is_paired],
)
@pytest.mark.parametrize("container", NULL_LABELS)
def test_null_labels_are_missing_values(name, keyword, container):
    test, labels = PUBLIC_TESTS[name], [0, 1, None] + [0, 1, 1] * 7
    arrays, options = test.pool_arrays(test.create_data())
    incomplete = options | {keyword: NULL_LABELS[container](labels)}
    with pytest.raises(ValueError, match=keyword) as caught:
        test(*arrays, **incomplete)
    caught.match(r"row 2\b")
    complete = {key: np.delete(v, 2).tolist() for key, v in (options | {keyword: labels}).items()}
    expected = test(*(np.delete(x, 2, axis=0) for x in arrays), **complete, **MONTE_CARLO)
    assert_same_result(test(*arrays, **incomplete, nan_policy="omit", **MONTE_CARLO), expected)


@equality_tests
@pytest.mark.parametrize("groups", [[0, 1] * 11, [0] * 24, [[0], [1, 2]] * 12, 2])
def test_invalid_groups_are_rejected(test, groups):
    with pytest.raises(BAD_INPUT, match="group"):
        test(np.vstack(test.create_data()), groups=groups)


@equality_tests
def test_groups_require_one_pooled_sample(test):
    with pytest.raises(BAD_INPUT, match="groups"):
        test(*test.create_data(), groups=[0, 1] * 12)


@independence_tests
def test_paired_frames_in_different_orders_are_rejected(test):
    *frames, last = map(pd.DataFrame, test.create_data())
    with pytest.raises(ValueError, match="index"):
        test(*frames, last[::-1])
    assert_same_result(
        test(*frames, last[::-1].sort_index(), **MONTE_CARLO),
        test(*test.create_data(), **MONTE_CARLO),
    )


@stratified_tests
def test_misaligned_labels_are_rejected(test):
    arrays, options = test.pool_arrays(test.create_data())
    for keyword in ("strata", *options):
        with pytest.raises(ValueError, match="index"):
            test(*map(pd.DataFrame, arrays), **options | {keyword: pd.Series([0, 1] * 12)[::-1]})


@equality_tests
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "polars"])
def test_samples_are_matched_by_column_name(test, frame):
    x, y = test.create_data()
    first, second = frame({"a": x[:, 0], "b": x[:, 1]}), frame({"b": y[:, 1], "a": y[:, 0]})
    assert_same_result(test(first, second, **MONTE_CARLO), test(x, y, **MONTE_CARLO))


@equality_tests
def test_conflicting_column_names_are_rejected(test):
    x, y = test.create_data()
    with pytest.raises(ValueError, match="column names"):
        test(pd.DataFrame(x, columns=["a", "b"]), pd.DataFrame(y, columns=["b", "c"]))


@equality_tests
def test_strata_index_must_match_separate_frames(test):
    frame, strata = pd.DataFrame(np.vstack(test.create_data())), pd.Series([0, 0, 1] * 8)
    with pytest.raises(ValueError, match="index"):
        test(frame[::2], frame[1::2], strata=strata)


@equality_tests
def test_empty_group_error_names_its_first_row(test):
    pooled = np.vstack(test.create_data())
    pooled[7] = np.nan
    with pytest.raises(ValueError, match="label of row 7"):
        test(pooled, groups=np.arange(24) == 7, nan_policy="omit")


@pytest.mark.parametrize("container", TABLE_FACTORIES)
def test_distance_correlation_accepts_all_containers(container):
    x, y = CORE_TESTS["distance_covariance"].create_data(kind="integers")
    expected = independence.distance_covariance(x[1:], y[1:], calibration=None).dcor
    value = independence.distance_correlation(
        TABLE_FACTORIES[container](x),
        MISSING_VALUE_FACTORIES["nan"](y, 0, 0),
        nan_policy="omit",
        workers=1,
    )
    assert type(value) is float
    assert value == approx(expected, 1e-13)
