"""Every container preserves the equality of labels and their missing values."""

from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from itertools import cycle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

from distkern import screen
from distkern.equality import energy_distance
from distkern.independence import distance_covariance

from .support.assertions import assert_equal_fields
from .support.catalog import FAST_OPTIONS, parametrize_cases

pa = pytest.importorskip("pyarrow")

N = 30
X = np.random.default_rng(8).standard_normal(N)
CODES = (2 - np.arange(N)) % 3
NULL_MASK = np.arange(N) == 4
BIG = 2**60 + CODES
NANOS = BIG.astype("datetime64[ns]")
DAYS = np.datetime64("2024-02-28") + CODES
WORDS = np.array(list("abc"))[CODES]


def insert_null(values):
    return [
        None if is_null else value for value, is_null in zip(list(values), NULL_MASK, strict=True)
    ]


def mask_null(values):
    return np.ma.masked_array(values, NULL_MASK)


# Each has the three levels of CODES, and row 4 missing.
WITH_NULL = {
    "big-list": insert_null(BIG.tolist()),
    "big-scalars": insert_null(BIG),
    "big-masked": mask_null(BIG),
    "big-unsigned": mask_null(np.uint64(2**64 - 3) + CODES.astype(np.uint64)),
    "big-pandas": pd.Series(insert_null(BIG.tolist()), dtype="Int64"),
    "big-polars": pl.Series(insert_null(BIG.tolist())),
    "big-arrow": pa.array(insert_null(BIG.tolist())),
    "big-chunked": pa.chunked_array([insert_null(BIG.tolist())[:9], BIG[9:]]),
    "big-beside-floats": pd.DataFrame({"a": BIG, "b": np.where(NULL_MASK, np.nan, 0.5)}),
    "big-beside-floats-polars": pl.DataFrame({"a": BIG, "b": np.where(NULL_MASK, np.nan, 0.5)}),
    "big-beside-floats-rows": [
        [int(a), np.nan if h else 0.5] for a, h in zip(BIG, NULL_MASK, strict=True)
    ],
    "big-among-floats": insert_null([0.5 if code == 0 else 2**60 + int(code) for code in CODES]),
    "huge": pl.Series(insert_null([2**100 + int(code) for code in CODES]), dtype=pl.Int128),
    "small-signed": mask_null(np.array([-128, 0, 127], np.int8)[CODES]),
    "nanoseconds": np.where(NULL_MASK, np.datetime64("NaT", "ns"), NANOS),
    "nanoseconds-masked": mask_null(NANOS),
    "nanoseconds-list": insert_null(NANOS),
    "nanoseconds-pandas": pd.Series(NANOS).mask(NULL_MASK),
    "nanoseconds-index": pd.DatetimeIndex(NANOS, tz="UTC").where(~NULL_MASK),
    "nanoseconds-polars": pl.Series(NANOS).scatter(4, None),
    "nanoseconds-zoned": pl.Series(NANOS).scatter(4, None).dt.replace_time_zone("UTC"),
    "nanoseconds-arrow": pa.array(NANOS, mask=NULL_MASK),
    "durations": pl.Series(BIG.astype("timedelta64[ns]")).scatter(4, None),
    "clock": pl.Series(insert_null([time(int(code)) for code in CODES])),
    "clock-nanoseconds": pl.Series(insert_null(CODES.tolist())).cast(pl.Time),
    "clock-nanoseconds-arrow": pa.array(insert_null(CODES.tolist()), pa.time64("ns")),
    "dates-of-two-types": insert_null([day if k % 2 else day.item() for k, day in enumerate(DAYS)]),
    "periods": pd.Series(DAYS).mask(NULL_MASK).dt.to_period("D"),
    "intervals": pd.cut(np.where(NULL_MASK, np.nan, CODES), 3),
    "decimals": pl.Series(insert_null([Decimal(2**60 + int(code)) for code in CODES])),
    "binary": pa.array(insert_null(WORDS.astype("S").tolist())),
    "text-masked": mask_null(WORDS),
    "text-pandas": pd.array(insert_null(WORDS.tolist()), "string"),
    "text-nan": pd.Series(WORDS).mask(NULL_MASK),
    "text-view": pa.array(insert_null(WORDS.tolist()), pa.string_view()),
    "arrow-scalars": list(pa.array(insert_null(WORDS.tolist()))),
    "categorical": pd.Categorical(insert_null(WORDS.tolist())),
    "categorical-index": pd.CategoricalIndex(insert_null(WORDS.tolist())),
    "dictionary": pa.array(pd.Categorical(insert_null(WORDS.tolist()))),
    "dictionary-with-repeats": pa.DictionaryArray.from_arrays(
        np.where(NULL_MASK, 6, CODES + 3 * (np.arange(N) % 2)), [*"abcabc", None]
    ),
    "nan-polars": pl.Series(np.where(NULL_MASK, np.nan, CODES)),
    "nan-arrow": pd.Series(pa.array(np.where(NULL_MASK, np.nan, CODES)), dtype="float64[pyarrow]"),
    "sparse": pd.Series(np.where(NULL_MASK, np.nan, CODES), dtype="Sparse[float]"),
    "xarray": xr.DataArray(np.where(NULL_MASK, np.nan, CODES)),
    "tuples-nan": list(zip(WORDS, np.where(NULL_MASK, np.nan, 1), strict=True)),
    "tuples-masked": list(zip(WORDS, mask_null(np.ones(N)), strict=True)),
    "tuples-nested": pd.Series(
        [(w, (1, v)) for w, v in zip(WORDS, insert_null([1] * N), strict=True)]
    ),
    "multi-index": pd.MultiIndex.from_arrays([CODES == 0, insert_null(CODES == 1)]),
    "two-columns": mask_null(CODES)[:, None] == np.array([0, 1]),
    "repeated-names": pd.DataFrame(np.c_[CODES == 0, insert_null(CODES == 1)], columns=["a", "a"]),
    "records": insert_null([{"a": code == 0, "b": code == 1} for code in CODES]),
    "structured": mask_null(np.rec.fromarrays([BIG, np.ones(N)]).view(np.ndarray)),
    "struct-polars": pl.Series(insert_null([{"a": int(a), "b": "x"} for a in BIG])),
    "struct-arrow": pa.array(insert_null([{"a": int(a), "b": "x"} for a in BIG])),
    "lists-polars": pl.Series(insert_null([[int(a), 1] for a in BIG])),
    "lists-arrow": pa.array([[int(a), v] for a, v in zip(BIG, insert_null([1] * N), strict=True)]),
}


@parametrize_cases(WITH_NULL)
def test_nullable_labels_match_codes_as_groups_strata_and_data(case):
    calls = [
        lambda x, labels, **options: energy_distance(x, groups=labels, **options),
        lambda x, labels, **options: distance_covariance(x, x**2, strata=labels, **options),
        lambda x, labels, **options: distance_covariance(
            x, labels, metric=("euclidean", "discrete"), **options
        ),
    ]
    for call in calls:
        assert_equal_fields(
            call(X, case, nan_policy="omit", **FAST_OPTIONS),
            call(X[~NULL_MASK], CODES[~NULL_MASK], **FAST_OPTIONS),
        )
        with pytest.raises(ValueError, match=r"missing value .* row 4\b"):
            call(X, case)
    assert len(set(energy_distance(X, groups=case, nan_policy="omit", **FAST_OPTIONS).labels)) == 3


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float32", "U3", "S3", ">i4", "datetime64[s]"])
@pytest.mark.parametrize("scale", [1, 10**6])
def test_long_arrays_are_coded_in_order_of_first_appearance(dtype, scale):
    labels = (np.random.default_rng(0).integers(-100, 100, 2000) // 25 * 25 * scale).astype(dtype)
    x = np.arange(2000) % 7
    result = energy_distance(x, groups=labels, calibration=None)
    distinct = list(dict.fromkeys(labels))
    assert list(result.labels) == distinct
    assert list(result.sizes) == [(labels == label).sum() for label in distinct]


WITHOUT_NULLS = {
    "matrix-column": lambda: np.matrix(CODES).T,
    "matrix-row": lambda: np.matrix(CODES),
    "generator": lambda: (code for code in CODES),
    "zip": lambda: zip(CODES == 0, CODES == 1, strict=True),
    "dict-values": lambda: dict(enumerate(WORDS)).values(),
    "list-of-columns": lambda: [pd.Series(CODES == 0), pl.Series(CODES == 1)],
    "dict-of-columns": lambda: {"a": CODES == 0, "b": list(CODES == 1)},
    "ragged-tuples": lambda: [(1,) * code for code in CODES],
}


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@parametrize_cases(WITHOUT_NULLS)
def test_other_group_containers_match_codes(case):
    assert_equal_fields(
        energy_distance(X, groups=case(), **FAST_OPTIONS),
        energy_distance(X, groups=CODES, **FAST_OPTIONS),
    )


def test_multicolumn_labels_are_reported_as_tuples():
    groups = pl.DataFrame({"word": WORDS, "late": np.arange(N) >= 27})
    assert energy_distance(X, groups=groups).labels[2:4] == (("a", False), ("c", True))
    result = screen.groups(X, groups, control=("a", False), calibration=None)
    assert set(result.second) == {("a", False)}


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (cycle("ab"), "more than 30 rows"),
        (dict(enumerate(WORDS)), r"pandas\.Series\(groups\)"),
        ("word", "type str"),
        (set(range(N)), "type set"),
        ([{1}] * N, "hashable"),
        (np.zeros((N, 0)), "no columns"),
        (np.zeros((2, N)), "has 2 rows"),
    ],
)
def test_invalid_label_containers_are_rejected(groups, message):
    with pytest.raises((TypeError, ValueError), match=f"groups.*{message}"):
        energy_distance(X, groups=groups)


TOKYO = timezone(timedelta(hours=9))
INSTANTS = pd.DatetimeIndex(DAYS, tz="UTC")
# Representations of the same three times.
EQUAL_TIMES = {
    "dates": [
        DAYS,
        DAYS.tolist(),
        DAYS.astype("datetime64[ns]"),
        DAYS.astype("datetime64[us]").tolist(),
        pd.Series(DAYS),
        pd.Categorical(DAYS),
        pl.Series(DAYS),
        pa.array(DAYS.tolist(), pa.date64()),
    ],
    "months": [CODES.astype("datetime64[M]"), [date(1970, 1 + code, 1) for code in CODES]],
    "instants": [
        INSTANTS,
        INSTANTS.tz_convert("Asia/Tokyo"),
        [datetime.combine(day, time(9), TOKYO) for day in DAYS.tolist()],
        pl.Series(INSTANTS).dt.convert_time_zone("America/Lima"),
        pa.array(INSTANTS),
    ],
    "nanoseconds": [NANOS, list(pd.Series(NANOS)), pl.Series(NANOS), pa.array(NANOS)],
    "durations": [
        CODES.astype("timedelta64[D]"),
        [timedelta(int(code)) for code in CODES],
        list(pd.to_timedelta(CODES, "D")),
        pl.Series([timedelta(int(code)) for code in CODES]),
    ],
}


@parametrize_cases(EQUAL_TIMES)
def test_equal_times_match_across_storage_types(case):
    for other in case:
        assert energy_distance(case[0], other, metric="discrete", **FAST_OPTIONS).pvalue == 1
        control = energy_distance(X, groups=other, calibration=None).labels[1]
        for groups in case:
            result = screen.groups(X, groups, control=control, calibration=None)
            assert (
                result.effect.tolist()
                == screen.groups(X, CODES, control=1, **FAST_OPTIONS).effect.tolist()
            )


def test_incomparable_times_are_rejected():
    for first, second in (DAYS, DAYS.astype(str)), (INSTANTS, DAYS):
        with pytest.raises(TypeError, match="convert them to one type"):
            energy_distance(first, second, metric="discrete")


def test_result_labels_have_container_scalar_type():
    for groups in pd.Series(DAYS), pl.Series(DAYS), pl.Series(INSTANTS), pl.Series(BIG):
        label = energy_distance(X, groups=groups, calibration=None).labels[0]
        assert (type(label), label) == (type(groups[0]), groups[0])


@pytest.mark.parametrize("control", [pd.NA, np.nan, [1], np.array([0, 1]), "1"], ids=repr)
def test_unknown_control_is_rejected(control):
    with pytest.raises(ValueError, match="not among the labels"):
        screen.groups(X, CODES, control=control)


def test_infinity_is_rejected_in_discrete_data():
    x = pd.DataFrame({"word": WORDS, "number": np.where(NULL_MASK, np.inf, 1)})
    with pytest.raises(ValueError, match="infinite value in row 4"):
        distance_covariance(x, CODES, metric="discrete")
