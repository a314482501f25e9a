"""Every test and screen gives the same result for every storage format."""

import io
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest

from .support.assertions import assert_equal_fields
from .support.catalog import CALLS, GROUPED_CALLS, equality_tests

pa = pytest.importorskip("pyarrow")
arrow_csv = pytest.importorskip("pyarrow.csv")
pq = pytest.importorskip("pyarrow.parquet")

N = 36
_rng = np.random.default_rng(5)
# Multiples of 1/8 round-trip through CSV exactly. As floats, the three batch ids would be equal.
VALUES = {
    "dose": (_rng.integers(-80, 80, N) / 8).tolist(),
    "count": _rng.integers(0, 9, N).tolist(),
    "score": (_rng.integers(-80, 80, N) / 8).tolist(),
    "arm": ["b", "a"] * (N // 2),
    "batch": (2**60 + np.arange(N) // 2 % 3).tolist(),
    "site": [0.5] * (N // 2) + [1.5] * (N // 2),
}
NULL_ROWS = {"dose": 3, "count": 8, "score": 13, "arm": 20, "batch": 31, "site": 25}
# The data's columns, the strata and the metric.
DESIGNS = [(["dose", "count"], "batch", "euclidean"), (["count", "batch"], "site", "discrete")]


def create_columns(nulls):
    return {
        name: [None if nulls and row == NULL_ROWS[name] else v for row, v in enumerate(values)]
        for name, values in VALUES.items()
    }


def create_numpy_frame(table):
    # Large integers keep their values beside a null only as objects.
    return pd.DataFrame(table).assign(batch=pd.Series(table["batch"], dtype=object))


def create_nullable_frame(table):
    return pd.DataFrame({name: pd.array(values) for name, values in table.items()})


def create_chunked_table(table):
    return pa.table({name: pa.chunked_array([v[:7], v[7:]]) for name, v in table.items()})


def create_dictionary_table(table, **options):
    def encode_chunks(values):
        array_count = [
            pa.array(part).dictionary_encode(**options) for part in (values[:7], values[7:])
        ]
        return pa.chunked_array(array_count)

    return pa.table({name: encode_chunks(values) for name, values in table.items()})


def create_categorical_frame(table):
    return create_nullable_frame(table).astype({"arm": "category", "batch": "category"})


def create_round_trip(write, read):
    def round_trip(table):
        file = io.BytesIO()
        write(table, file)
        return read(io.BytesIO(file.getvalue()))

    return round_trip


def write_csv(table, file):
    pl.DataFrame(table).write_csv(file)


def write_parquet(table, file):
    create_nullable_frame(table).astype({"arm": "category"}).set_axis(
        [f"row {k}" for k in range(N)]
    ).to_parquet(file)


STORAGE_FORMATS = {
    "objects": lambda table: {name: np.array(values, object) for name, values in table.items()},
    "lists": dict,
    "pandas-numpy": create_numpy_frame,
    "pandas-nullable": create_nullable_frame,
    "pandas-categorical": create_categorical_frame,
    "pandas-arrow": lambda table: create_chunked_table(table).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.DataFrame,
    "polars-enum": lambda table: pl.DataFrame(table).cast({"arm": pl.Enum(["a", "z", "b"])}),
    "arrow-chunked": create_chunked_table,
    "arrow-batch": pa.RecordBatch.from_pydict,
    "arrow-dictionary": create_dictionary_table,
    "arrow-dictionary-of-nulls": lambda table: create_dictionary_table(
        table, null_encoding="encode"
    ),
    "arrow-from-polars": lambda table: (
        pl.DataFrame(table)
        .cast({"arm": pl.Categorical})
        .to_arrow(compat_level=pl.CompatLevel.newest())
    ),
    "csv-pandas": create_round_trip(
        write_csv, lambda file: pd.read_csv(file, dtype={"batch": "Int64"})
    ),
    "csv-polars": create_round_trip(write_csv, pl.read_csv),
    "csv-arrow": create_round_trip(
        write_csv,
        lambda file: arrow_csv.read_csv(
            file, convert_options=arrow_csv.ConvertOptions(strings_can_be_null=True)
        ),
    ),
    "parquet-pandas": create_round_trip(write_parquet, pd.read_parquet),
    "parquet-polars": create_round_trip(write_parquet, pl.read_parquet),
    "parquet-arrow": create_round_trip(write_parquet, pq.read_table),
}


@cache
def load_table(storage, nulls):
    return STORAGE_FORMATS[storage](create_columns(nulls))


def select_columns(table, names):
    if isinstance(table, dict):
        return {name: table[name] for name in names}
    if isinstance(table, pd.DataFrame):
        return table[names]
    column_names = table.columns if isinstance(table, pl.DataFrame) else table.column_names
    return table.select(
        [name for name in column_names if name in names or name.startswith("__index")]
    )


def create_clean_array(names, dropped):
    """Plain arrays of small numbers, without the rows that are null in the columns `dropped`."""
    small = VALUES | {"arm": [0, 1] * (N // 2), "batch": np.arange(N) // 2 % 3}
    array = np.column_stack([small[name] for name in names]).astype(float)
    return np.delete(array, [NULL_ROWS[name] for name in dropped], axis=0)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("storage", STORAGE_FORMATS)
def test_every_storage_format_matches_clean_arrays(storage, call):
    second = "arm" if call in GROUPED_CALLS else "score"
    for nulls in (False, True):
        table = load_table(storage, nulls)
        for names, strata_column, metric in DESIGNS:
            unused = {"screen-pairs": second, "distance_correlation": strata_column}.get(call)
            used = {*names, second, strata_column} - {unused}
            x, y, strata = (
                create_clean_array(column_names, used if nulls else ())
                for column_names in (names, [second], [strata_column])
            )
            expected = CALLS[call](x, y[:, 0], strata=strata[:, 0], metric=metric)
            arguments, options = (
                (select_columns(table, names), table[second]),
                {"strata": table[strata_column]},
            )
            result = CALLS[call](*arguments, **options, metric=metric, nan_policy="omit")
            if nulls and call in ("screen-target", "screen-between"):
                # A screen omits rows per test, so a null in one column does not affect another.
                x, y, strata = (
                    create_clean_array(column_names, ())
                    for column_names in (names, [second], [strata_column])
                )
                for array, column_names in (x, names), (y, [second]), (strata, [strata_column]):
                    array[[NULL_ROWS[name] for name in column_names], range(len(column_names))] = (
                        np.nan
                    )
                expected = CALLS[call](x, y, strata=strata, metric=metric, nan_policy="omit")
            assert_equal_fields(result, expected)
    with pytest.raises(ValueError, match="missing value"):
        CALLS[call](*arguments, **options, metric=metric)


@equality_tests
@pytest.mark.parametrize("storage", STORAGE_FORMATS)
def test_labels_match_across_storage_formats(test, storage):
    names = ["count", "arm", "batch"]
    other = pd.DataFrame({name: VALUES[name][:20] for name in reversed(names)})
    result = test(
        select_columns(load_table(storage, False), names),
        other,
        metric="discrete",
        rng=7,
        n_resamples=49,
    )
    expected = test(
        create_clean_array(names, ()),
        create_clean_array(names, ())[:20],
        metric="discrete",
        rng=7,
        n_resamples=49,
    )
    assert_equal_fields(result, expected)
