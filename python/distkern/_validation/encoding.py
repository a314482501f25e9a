"""Converts tables to the float arrays that the extension reads, with NaN for missing values."""

from collections.abc import Sequence
from datetime import date, timedelta
from itertools import chain, compress
from typing import Any

import numpy as np

from .._types import Array, Measure
from .containers import read_container
from .factorization import factorize
from .keys import AWARE, DURATION, get_key, get_time_tag, get_type_name, is_real
from .label_checks import check_comparable, check_spelling, check_text
from .numpy_reader import infer_types
from .row_ids import check_saved_index, read_matrix_ids
from .table import Column, Table

# An integer column with up to this many values may hold codes, however few its rows.
_MAX_CODE_COUNT = 20
_TIME_TYPES = (date, timedelta, np.datetime64, np.timedelta64)
_LABEL_HINT = (
    ". Convert it to a number or, if it is a label, use metric='standardized' for numbers and "
    "labels together, or metric='discrete' for labels alone"
)


def read_data(source: Any, name: str, measure: Measure) -> Table:
    split_tuples = not measure.is_discrete or isinstance(source, list | tuple)
    table = read_container(source, name, split_tuples)
    check_saved_index(table)
    if table.get_typed_columns and (measure.is_discrete or measure.is_precomputed):
        # Large integers are distinct labels, and a float32 matrix has a wider tolerance.
        table = table._replace(content=table.get_columns(), get_typed_columns=None)
    return read_matrix_ids(table) if measure.is_precomputed else table


def encode_tables(tables: Sequence[Table], measure: Measure) -> tuple[list[Array], list[int]]:
    """Returns an array for each table, and the indices of the columns that hold label codes."""
    if measure.is_precomputed:
        matrices = [encode_numbers(table, hint="", keep_float32=True) for table in tables]
        return [x[:, 0] if t.is_1d else x for x, t in zip(matrices, tables, strict=True)], []
    if measure.is_discrete or measure.is_standardized:
        return _encode_mixed(tables, measure.is_discrete)
    return list(map(encode_numbers, tables)), []


def encode_covariates(table: Table, is_linear: bool) -> tuple[Array, list[int]]:
    # Here a tuple entry is several covariates, whereas in `groups` it is one label.
    table = infer_types(table, split_tuples=True)
    check_saved_index(table)
    for index, column in enumerate(table.get_columns() if is_linear else ()):
        codes = factorize(column, table.name)[0] if column.kind == "integer" else np.zeros(0, int)
        count = len(sizes := np.bincount(codes[codes >= 0]))
        # The last condition covers paired subjects of whom a few have lost a row.
        if count >= 3 and (
            count <= _MAX_CODE_COUNT or sizes.mean() >= 2 or (sizes > 1).mean() >= 0.75
        ):
            raise ValueError(
                f"{table.name} has {count} different integers in column "
                f"{table.get_column_name(index)!r}, which could be labels or amounts. Cast that "
                "column: `.astype(str)` for labels such as batches or subjects, or "
                "`.astype(float)` for a linear term (in Polars, `.cast`)"
            )
    (values,), label_columns = _encode_mixed([table], is_discrete=False)
    return values, label_columns


def encode_numbers(table: Table, hint: str = _LABEL_HINT, keep_float32: bool = False) -> Array:
    content = table.content
    arrays = [column.values for column in content] if isinstance(content, list) else [content]
    is_float32 = keep_float32 and all(x.dtype.kind == "f" and x.itemsize == 4 for x in arrays)
    dtype = np.float32 if is_float32 else np.float64
    if not isinstance(content, list):
        return content.astype(dtype, copy=not content.flags.aligned)
    array = np.empty((table.column_count, table.row_count), dtype)
    for index, column in enumerate(content):
        array[index] = convert_to_floats(column, table, index, hint)
    return array.T


def convert_to_floats(column: Column, table: Table, index: int, hint: str = "") -> Array:
    """`table`, `index` and `hint` are for the error message."""
    if column.levels is None and column.values.dtype.kind in "biuf":
        if column.nulls is None:
            return column.values
        return np.where(column.nulls, np.nan, column.values.astype(np.float64))
    rows = np.flatnonzero(~column.get_missing_mask())
    values = column.get_labels(rows)
    other_types = {cls for cls in set(map(type, values)) if not is_real(cls)}
    for k in (k for k, value in enumerate(values) if type(value) in other_types):
        if get_key(values[k]) is not None or isinstance(values[k], tuple):
            raise TypeError(
                f"{table.name} must hold real numbers, but row {rows[k]}, column "
                f"{table.get_column_name(index)!r} is {values[k]!r:.40}{hint}"
            )
        values[k] = np.nan
    result = np.full(len(column.values), np.nan)
    try:
        result[rows] = np.array(values, np.float64)
    except OverflowError:
        raise ValueError(f"{table.name} has a number too large for float64") from None
    return result


def _encode_mixed(tables: Sequence[Table], is_discrete: bool) -> tuple[list[Array], list[int]]:
    """Encodes labels and times consistently between tables. If discrete, all columns are labels."""
    is_numeric = _is_exact_in_float64 if is_discrete else lambda array: array.dtype.kind != "b"
    if all(not isinstance(t.content, list) and is_numeric(t.content) for t in tables):
        return list(map(encode_numbers, tables)), []
    arrays = [np.zeros((table.column_count, table.row_count)) for table in tables]
    label_columns = []
    # The extension reports unequal column counts.
    samples = [t.get_columns() for t in tables] if len(set(map(len, arrays))) == 1 else []
    for index, columns in enumerate(zip(*samples, strict=True)):
        if not is_discrete:
            columns = tuple(map(_convert_time_objects, tables, columns))
        parts = list(zip(tables, columns, strict=True))
        kinds = {"labels": ""} if is_discrete else {_get_kind(c): t.name for t, c in parts}
        kinds.pop("", None)
        if len(kinds) > 1:
            (first, a), (second, b), *_ = kinds.items()
            raise TypeError(
                f"column {tables[0].get_column_name(index)!r} holds {first} in {a} and {second} "
                f"in {b}; convert them to one type"
            )
        if "labels" in kinds:
            encoded = encode_labels(parts, index, is_discrete)
            label_columns += [] if is_discrete else [index]
        elif kinds.keys() - {"numbers"}:
            encoded = _encode_times(columns)
        else:
            encoded = [convert_to_floats(column, table, index) for table, column in parts]
        for array, values in zip(arrays, encoded, strict=True):
            array[index] = values
    return [array.T for array in arrays], label_columns


def _convert_time_objects(table: Table, column: Column) -> Column:
    """Converts a column that holds only date, datetime or timedelta objects to NumPy's times."""
    values = column.values
    if values.dtype != object or column.is_categorical or isinstance(next(iter(values), ""), str):
        return column
    if not any(issubclass(cls, _TIME_TYPES) for cls in set(map(type, values))):
        return column
    keys = column.get_keys(np.arange(len(values)))
    nulls = column.get_missing_mask() | [key is None for key in keys]
    keys = list(compress(keys, ~nulls))
    key_by_tag = {get_time_tag(key): key for key in keys}
    if not keys or None in key_by_tag:
        return column
    if len(key_by_tag) > 1:
        type_names = " and ".join(map(get_type_name, key_by_tag.values()))
        raise TypeError(f"a column of {table.name} holds {type_names}; convert them to one type")
    # Keys count attoseconds. Microseconds cover every Python date, but pandas has nanoseconds.
    has_nanoseconds = any(count % 10**12 for _, count in keys)
    unit, divisor = ("ns", 10**9) if has_nanoseconds else ("us", 10**12)
    ticks = np.zeros(len(values), np.int64)
    try:
        ticks[~nulls] = [count // divisor for _, count in keys]
    except OverflowError:
        raise ValueError(f"{table.name} has a time that overflows int64 in unit {unit!r}") from None
    dtype = f"m8[{unit}]" if DURATION in key_by_tag else f"M8[{unit}]"
    return Column(ticks.view(dtype), nulls, is_aware=AWARE in key_by_tag)


def _get_kind(column: Column) -> str:
    kind = column.values.dtype.kind
    if column.get_missing_mask().all():
        return ""
    if column.levels is None and kind in "mM":
        return "durations" if kind == "m" else "times with a zone" if column.is_aware else "times"
    return "labels" if column.kind == "label" and kind != "c" else "numbers"


def _encode_times(columns: Sequence[Column]) -> list[Array]:
    """Subtracting the earliest time keeps digits that float64 would lose."""
    masks = [~column.get_missing_mask() for column in columns]
    present = [c.values[mask] for c, mask in zip(columns, masks, strict=True) if mask.any()]
    ticks = np.concatenate(present).astype(np.int64)
    elapsed = np.full(sum(map(len, masks)), np.nan)
    elapsed[np.concatenate(masks)] = (ticks - ticks.min()).astype(np.uint64)
    return np.split(elapsed, np.cumsum(list(map(len, masks)))[:-1])


def encode_labels(parts: list[tuple[Table, Column]], index: int, is_discrete: bool) -> list[Array]:
    """Returns codes for column `index` of each table, which are equal where the labels are.

    Numbers are their own codes where possible, so that no seed depends on their container.
    """
    if all(column.is_numeric and _is_exact_in_float64(column.values) for _, column in parts):
        return [convert_to_floats(column, table, index) for table, column in parts]
    codes, labels = {}, {}
    for table, column in parts:
        name = table.name
        codes[name], first_rows = factorize(column, name)
        labels[name] = column.get_keys(first_rows)
        # A table without rows is the header of a Reference, whose labels have been checked.
        if table.row_count and not column.is_categorical:
            column_name = table.get_column_name(index)
            check_text(labels[name], table.row_count, name, column_name, is_discrete)
            if name == "given":
                check_spelling(labels[name], name)
    if len(parts) > 1:
        check_comparable(labels, any(column.is_categorical for _, column in parts))
    keys = list(dict.fromkeys(chain.from_iterable(labels.values())))
    if all(type(key) is float or (isinstance(key, int) and abs(key) <= 2**53) for key in keys):
        shared = {key: key for key in keys}
    else:
        # Infinity is not a label: it stays, and the extension rejects it.
        shared = {key: code for code, key in enumerate(keys)} | {np.inf: np.inf, -np.inf: -np.inf}
    return [np.array([*map(shared.get, labels[name]), np.nan])[codes[name]] for name in codes]


def _is_exact_in_float64(array: Array) -> bool:
    is_integer = array.dtype.kind in "iu"
    return not is_integer or max(int(array.max(initial=0)), -int(array.min(initial=0))) <= 2**53
