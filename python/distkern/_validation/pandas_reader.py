"""pandas data frames, series, indexes and extension arrays."""

from typing import Any

import numpy as np
import pandas as pd

from .table import Column, Ids, Table, join_tables, wrap_column


def read_pandas(source: Any, name: str) -> Table:
    if isinstance(source, pd.MultiIndex):
        levels = [_read_series(source.get_level_values(k), name) for k in range(source.nlevels)]
        return join_tables(name, levels, None)
    ids = [Ids(source.index, name)] if isinstance(source, pd.Series | pd.DataFrame) else []
    if not isinstance(source, pd.DataFrame):
        is_sparse = isinstance(source.dtype, pd.SparseDtype)
        return _read_series(source, name)._replace(ids=ids, is_sparse=is_sparse)
    dtypes = source.dtypes.tolist()
    distinct = set(dtypes)
    fields = source.columns.tolist(), ids, source.columns
    if len(distinct) == 1 and _has_kind(dtypes[0], "biuf"):
        return Table(name, len(source), source.to_numpy(), *fields)
    if distinct and all(_has_kind(getattr(d, "numpy_dtype", d), "iuf") for d in distinct):
        return Table(name, len(source), source.to_numpy(float, na_value=np.nan), *fields)._replace(
            get_typed_columns=lambda: _read_columns(source, dtypes, name).get_columns(),
            float_sizes=[dtype.itemsize if dtype.kind == "f" else 8 for dtype in dtypes],
        )
    is_sparse = any(isinstance(dtype, pd.SparseDtype) for dtype in distinct)
    table = _read_columns(source, dtypes, name)._replace(row_count=len(source))
    return table._replace(ids=ids, column_ids=source.columns, is_sparse=is_sparse)


def _has_kind(dtype: Any, kinds: str) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in kinds


def _read_columns(frame: Any, dtypes: list[Any], name: str) -> Table:
    if len(dtypes) < 20:
        return join_tables(name, [_read_series(s, name) for _, s in frame.items()], list(frame))
    # In a wide frame, it is faster to fetch the columns of each NumPy dtype together.
    parts: dict[int, Table] = {}
    for dtype in {dtype for dtype in dtypes if _has_kind(dtype, "biuf")}:
        indices = [k for k, other in enumerate(dtypes) if other is dtype]
        block = frame.iloc[:, indices].to_numpy().T
        parts |= {k: wrap_column(name, Column(v)) for k, v in zip(indices, block, strict=True)}
    ordered = [parts.get(k) or _read_series(frame.iloc[:, k], name) for k in range(len(dtypes))]
    return join_tables(name, ordered, frame.columns.tolist())


def _read_series(series: Any, name: str) -> Table:
    array = getattr(series, "array", series)
    if isinstance(series.dtype, pd.ArrowDtype):
        from .arrow_reader import read_arrow

        return read_arrow(array.__arrow_array__(), name)
    return wrap_column(name, _read_column(array, series.dtype))


def _read_column(array: Any, dtype: Any) -> Column:
    if isinstance(dtype, pd.CategoricalDtype):
        levels = _read_column(dtype.categories.to_flat_index().array, dtype.categories.dtype)
        return Column(array.codes, array.codes < 0, levels, is_categorical=True)
    if dtype.kind in "mM" and not isinstance(dtype, pd.SparseDtype):
        is_aware = isinstance(dtype, pd.DatetimeTZDtype)
        values = np.asarray(array.tz_convert(None) if is_aware else array)
        return Column(values, is_aware=is_aware, get_objects=lambda rows: list(array[rows]))
    numpy_dtype = getattr(dtype, "numpy_dtype", None)
    if isinstance(dtype, np.dtype | pd.SparseDtype) or _has_kind(numpy_dtype, "O"):
        return Column(np.asarray(array))
    if _has_kind(numpy_dtype, "biuf"):
        return Column(array.to_numpy(numpy_dtype, na_value=False), np.asarray(array.isna()))
    codes, distinct = array.factorize()
    return Column(codes, codes < 0, Column(np.asarray(distinct, object)))
