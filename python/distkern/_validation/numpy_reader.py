"""NumPy arrays and Python sequences, including those of arbitrary objects."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from .._types import Array
from .keys import get_key
from .table import Column, Table, join_tables, wrap_column


def read_array(source: Array, name: str) -> Table:
    if not 1 <= source.ndim <= 2:
        error_type = TypeError if source.ndim == 0 else ValueError
        raise error_type(f"{name} must have one or two dimensions, but has shape {source.shape}")
    if fields := source.dtype.names:
        return join_tables(name, [read_array(source[field], name) for field in fields], fields)
    is_1d = source.ndim == 1
    array = np.asarray(source, object if source.dtype.kind == "T" else None)
    array = array[:, None] if is_1d else array
    if type(source) is not np.ndarray and np.ma.is_masked(source):
        nulls = np.ma.getmaskarray(source).reshape(array.shape)
        if array.dtype != object:
            return Table(name, len(array), list(map(Column, array.T, nulls.T)), is_1d=is_1d)
        array = np.where(nulls, np.array(None), array)
    content = array if array.dtype.kind in "biuf" else list(map(Column, array.T))
    return Table(name, len(array), content, is_1d=is_1d)


def read_objects(values: Sequence[Any], name: str) -> Table:
    return wrap_column(name, Column(np.fromiter(values, object, len(values))))


def infer_types(table: Table, split_tuples: bool) -> Table:
    """Gives object columns a dtype, and splits vectors and records into columns."""
    if not isinstance(table.content, list) or all(c.values.dtype != object for c in table.content):
        return table
    parts = [_infer_column(column, table.name, split_tuples) for column in table.content]
    if all(part.is_1d for part in parts):
        return table._replace(content=[part.get_columns()[0] for part in parts])
    joined = parts[0] if table.is_1d else join_tables(table.name, parts, table.names)
    return table._replace(content=joined.content, names=joined.names, is_1d=False)


def _infer_column(column: Column, name: str, split_tuples: bool) -> Table:
    values = column.values.tolist() if column.values.dtype == object else []
    types = set(map(type, values))
    if types <= {str, type(None)} and types != {type(None)}:
        return wrap_column(name, column)
    nested = set(filter(_is_nested, types))
    if any(hasattr(cls, "magnitude") for cls in nested):
        raise TypeError(
            f"{name} holds quantities whose units may differ; use `numpy.stack({name})`"
        )
    if any(hasattr(cls, "__array__") for cls in nested):
        indexes = [row.index for row in values if hasattr(getattr(row, "index", None), "equals")]
        if not all(index.equals(indexes[0]) for index in indexes):
            raise ValueError(
                f"{name} holds series with different indexes; use `pandas.DataFrame({name})`"
            )
        values = [_unwrap_entry(value) if type(value) in nested else value for value in values]
        types = set(map(type, values))
        nested = set(filter(_is_nested, types))
    if nested and all(issubclass(cls, tuple) for cls in nested):
        rows = [row for row in values if get_key(row) is not None] if types - nested else values
        is_table = all(type(row) in nested for row in rows) and len(set(map(len, rows))) == 1
        nested = nested if split_tuples and is_table else set()
    if nested:
        return _split_rows(values, nested, name)
    return wrap_column(name, _convert_scalars(values, types))


def _is_nested(cls: type) -> bool:
    is_scalar = issubclass(cls, str | bytes | np.generic)
    return not is_scalar and (issubclass(cls, Sequence | dict) or hasattr(cls, "__array__"))


def _unwrap_entry(value: Any) -> Any:
    """Converts an array-like entry to a NumPy array, or to a scalar if it has no dimensions."""
    if not hasattr(value, "__array__"):
        return value
    array = np.asanyarray(value)
    return array if array.ndim else None if np.ma.is_masked(array) else array[()]


def _convert_scalars(values: list[Any], types: set[type]) -> Column:
    """Returns integers or floats if the conversion changes no value, and otherwise objects."""
    integer_types = {cls for cls in types if cls is int or issubclass(cls, np.integer)}
    integer_types -= {np.timedelta64}
    float_types = types & {float, np.float64, np.float32, np.float16}
    objects = np.fromiter(values, object, len(values))
    if float_types == types:
        return Column(objects.astype(np.result_type(*float_types)))
    numeric = integer_types or float_types
    others = [] if numeric == types else [k for k, v in enumerate(values) if type(v) not in numeric]
    with suppress(OverflowError):
        if all(get_key(values[index]) is None for index in others):
            nulls = np.zeros(len(values), bool)
            nulls[others] = True
            filled = np.where(nulls, 0, objects).tolist()
            exact = list(map(int, filled)) if integer_types - {int} else filled
            dtype = np.int64 if integer_types else np.result_type(*float_types or [float])
            return Column(np.array(exact, dtype), nulls)
        if types == integer_types | float_types:
            floats = objects.astype(np.float64)
            return Column(objects if (np.abs(floats) >= 2**53).any() else floats)
    return Column(objects)


def _split_rows(values: list[Any], nested: set[type], name: str) -> Table:
    """Converts vectors or records to columns. A missing row is missing in each column."""
    if set(map(type, values)) <= {list, tuple, np.ndarray} and len(set(map(len, values))) == 1:
        return _stack_rows(values, name)
    nulls = np.array([type(value) not in nested for value in values])
    first = values[nulls.argmin()]
    is_record = isinstance(first, Mapping)
    for index, value in enumerate(values):
        if nulls[index]:
            is_valid = get_key(value) is None
        elif is_record:
            is_valid = isinstance(value, Mapping) and value.keys() == first.keys()
        else:
            is_valid = not isinstance(value, Mapping) and len(value) == len(first)
        if not is_valid:
            raise ValueError(
                f"{name} is not a rectangular table: row {index} is {value!r:.40} "
                f"but row {nulls.argmin()} is {first!r:.40}"
            )
    rows = [[v[f] for f in first] if is_record else v for v in values if type(v) in nested]
    table = _stack_rows(rows, name)._replace(names=list(first) if is_record else None)
    if not nulls.any():
        return table
    indices = np.cumsum(~nulls) - 1
    columns = [column.take_rows(indices, nulls) for column in table.get_columns()]
    return table._replace(row_count=len(values), content=columns)


def _stack_rows(rows: list[Any], name: str) -> Table:
    if all(type(row) is np.ndarray and row.dtype == rows[0].dtype for row in rows):
        return infer_types(read_array(np.array(rows), name), split_tuples=False)
    entries = list(chain.from_iterable(rows))
    types = set(map(type, entries))
    if any(issubclass(cls, list) for cls in types) or getattr(rows[0], "ndim", 1) > 1:
        raise ValueError(f"{name} must have one or two dimensions, but its rows hold lists")
    array = np.fromiter(entries, object, len(entries)).reshape(len(rows), len(rows[0]))
    if types in ({float}, {int}):
        with suppress(OverflowError):
            array = array.astype(np.float64 if float in types else np.int64)
    return infer_types(read_array(array, name), split_tuples=False)
