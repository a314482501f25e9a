"""Polars data frames and series."""

from importlib import import_module
from typing import Any

import numpy as np

from .columnar import MAX_OBJECT_ROWS, create_time_column, find_index_columns, split_vectors
from .table import Column, Ids, Table, join_tables, wrap_column

# Polars is optional, also for type checking.
pl = import_module("polars")

_FLOAT_SIZES = {"Float16": 2, "Float32": 4, "Float64": 8}
_INTEGER_TYPES = {f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
_NUMERIC_TYPES = _INTEGER_TYPES | _FLOAT_SIZES.keys()


def read_polars(source: Any, name: str) -> Table:
    if isinstance(source, pl.Series):
        return _read_series(source, name)
    index_names = find_index_columns(source.columns)
    ids = [Ids(source.select(index_names), name)] if index_names else []
    frame = source.drop(index_names) if index_names else source
    names = frame.columns
    types = [type(dtype).__name__ for dtype in frame.dtypes]
    if not types or not _NUMERIC_TYPES.issuperset(types):
        return _read_columns(frame, name)._replace(ids=ids)
    is_mixed = len(set(types)) > 1
    # The supertype of UInt64 and a signed type is Int128, which NumPy lacks.
    array = (frame.cast(pl.Float64) if is_mixed and "UInt64" in types else frame).to_numpy()
    table = Table(name, len(frame), array, names, ids, names)
    # `to_numpy` also converts integers to floats if any is null.
    if is_mixed or (array.dtype.kind == "f" and types[0] in _INTEGER_TYPES):
        return table._replace(
            get_typed_columns=lambda: _read_columns(frame, name).get_columns(),
            float_sizes=[_FLOAT_SIZES.get(type_name, 8) for type_name in types],
        )
    return table


def _read_columns(frame: Any, name: str) -> Table:
    parts = [_read_series(series, name) for series in frame.get_columns()]
    return join_tables(name, parts, frame.columns)


def _read_series(series: Any, name: str) -> Table:
    type_name = type(series.dtype).__name__
    if type_name == "Struct":
        return _read_columns(series.struct.unnest(), name)
    if type_name in ("List", "Array"):
        lists = (series.arr.to_list() if type_name == "Array" else series).drop_nulls()
        entries = _read_series(lists.explode(), name)
        return split_vectors(entries, lists.list.len().to_numpy(), series.is_null().to_numpy())
    return wrap_column(name, _read_column(series, type_name))


def _read_column(series: Any, type_name: str) -> Column:
    nulls = series.is_null().to_numpy() if series.null_count() else None
    if type_name in _NUMERIC_TYPES or type_name == "Boolean":
        # With nulls, `to_numpy` would convert integers to floats.
        filled = series if nulls is None else series.fill_null(strategy="zero")
        return Column(filled.to_numpy(), nulls)
    is_categorical = type_name in ("Categorical", "Enum")
    if (is_categorical or type_name == "String") and len(series) > MAX_OBJECT_ROWS:
        text = series.cast(pl.String)
        distinct = text.unique().drop_nulls()
        codes = text.cast(pl.Enum(distinct)).to_physical().fill_null(0).to_numpy()
        levels = Column(np.array(distinct.to_list(), object))
        return Column(codes, nulls, levels, is_categorical=is_categorical)
    if type_name == "Time" and (series.to_physical() % 1000).sum():
        # `datetime.time` has no nanoseconds.
        return _read_column(series.to_physical().cast(pl.Duration("ns")), "Duration")
    if type_name in ("Date", "Datetime", "Duration"):
        time_zone = getattr(series.dtype, "time_zone", None)
        return create_time_column(series.to_numpy(), time_zone, lambda rows: series[rows].to_list())
    objects = np.fromiter(series.to_list(), object, len(series))
    return Column(objects, is_categorical=is_categorical)
