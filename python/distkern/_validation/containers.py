"""Dispatches on the container type. A library is imported only when one of its objects arrives."""

import sys
from collections.abc import Iterable, Mapping, Set, Sized
from itertools import islice
from typing import Any

import numpy as np

from .numpy_reader import infer_types, read_array, read_objects
from .table import Ids, Table, join_tables

_FRAME_LIBRARIES = {"polars", "narwhals", "modin", "cudf", "duckdb", "ibis", "pyspark"}


def read_container(source: Any, name: str, split_tuples: bool = False) -> Table:
    """With `split_tuples`, a tuple entry is a vector. Otherwise it is one label."""
    return infer_types(_dispatch_reader(source, name), split_tuples)


def read_annotations(source: Any, name: str, row_count: int | None) -> Table:
    """Reads an argument, such as `groups`, that describes the `row_count` rows of the data."""
    is_iterator = isinstance(source, Iterable) and not isinstance(source, Sized)
    if is_iterator and not _has_any(source, "__array__", "tocsc", "ids", "read_all"):
        # One extra entry suffices to reject an infinite iterator.
        source = list(islice(source, None if row_count is None else row_count + 1))
        if row_count is not None and len(source) > row_count:
            raise ValueError(f"{name} has more than {row_count} rows but the data has {row_count}")
    is_list = isinstance(source, list | tuple) and len(source) not in (0, row_count)
    # A list of columns, as for pandas' `groupby`.
    if is_list and all(_is_column(entry) and len(entry) == row_count for entry in source):
        return join_tables(name, [read_container(column, name) for column in source], None)
    # np.matrix has no 1-D form.
    is_row_vector = isinstance(source, np.matrix) and len(source) == 1
    return read_container(source.T if is_row_vector else source, name)


def _is_column(entry: Any) -> bool:
    return isinstance(entry, list) or (
        hasattr(entry, "__array__") and getattr(entry, "ndim", 1) > 0
    )


def _has_any(source: Any, *attributes: str) -> bool:
    return any(hasattr(source, attribute) for attribute in attributes)


def _is_instance(source: Any, module: str, *class_names: str) -> bool:
    library = sys.modules.get(module)
    return isinstance(source, tuple([getattr(library, name, ()) for name in class_names]))


def _dispatch_reader(source: Any, name: str) -> Table:
    if isinstance(source, np.ndarray):
        return read_array(source, name)
    if isinstance(source, list | tuple):
        return read_objects(source, name)
    if isinstance(source, range):
        return read_array(np.arange(source.start, source.stop, source.step), name)
    if _is_instance(source, "polars", "DataFrame", "Series"):
        from .polars_reader import read_polars

        return read_polars(source, name)
    is_extension_array = _is_instance(source, "pandas.api.extensions", "ExtensionArray")
    if is_extension_array or _is_instance(source, "pandas", "DataFrame", "Series", "Index"):
        from .pandas_reader import read_pandas

        return read_pandas(source, name)
    if _is_instance(source, "pyarrow", "Table", "RecordBatch", "ChunkedArray", "Array"):
        from .arrow_reader import read_arrow

        return read_arrow(source, name)
    if _is_instance(source, "xarray", "DataArray", "Dataset", "Variable"):
        return _read_xarray(source, name)
    if _is_instance(source, "pint", "Quantity"):
        table = _dispatch_reader(source.magnitude, name)
        unit = f"{source.units:D}"
        return table._replace(content=[c._replace(unit=unit) for c in table.get_columns()])
    if type(source).__module__.partition(".")[0] in _FRAME_LIBRARIES:
        import narwhals.stable.v2 as nw

        frame = nw.from_native(source, allow_series=True, pass_through=True)
        if isinstance(frame, nw.LazyFrame):
            raise TypeError(f"{name} is a lazy query; pass its result, as from `{name}.collect()`")
        if isinstance(frame, nw.DataFrame | nw.Series):
            is_pandas_like = frame.implementation.is_pandas_like()
            native = frame.to_pandas() if is_pandas_like else frame.to_native()
            if native is not source:
                return _dispatch_reader(native, name)
    return _read_by_protocol(source, name)


def _read_by_protocol(source: Any, name: str) -> Table:
    if hasattr(source, "obs") and hasattr(source, "obsm"):
        raise TypeError(
            f"{name} is of type {type(source).__name__}, which holds many tables; pass one of "
            'them, such as its .X, .obsm["X_pca"], .to_df() or a column of .obs'
        )
    if hasattr(source, "__dask_graph__") and source.__dask_graph__() is not None:
        return _dispatch_reader(source.compute(), name)
    if hasattr(source, "todense"):
        dense = source.toarray() if hasattr(source, "toarray") else source.todense()
        return read_array(dense, name)._replace(is_sparse=True)
    if hasattr(source, "ids") and hasattr(source, "data"):
        # A scikit-bio matrix, whose `data` may be condensed.
        square = source.data if np.ndim(source.data) == 2 else source.redundant_form()
        ids = Ids(list(source.ids), name)
        return read_array(np.asarray(square), name)._replace(ids=[ids], names=ids.source)
    if isinstance(source, Mapping):
        for key, column in source.items():
            if isinstance(column, str | bytes | Mapping) or not np.iterable(column):
                raise TypeError(
                    f"{name} must map names to columns, but {name}[{key!r}] is {column!r:.40}; "
                    f"to map row ids to values, pass `pandas.Series({name})`"
                )
        return join_tables(name, [_dispatch_reader(c, name) for c in source.values()], list(source))
    if not isinstance(source, str | bytes | Set | np.generic):
        is_array = _has_any(source, "__array__", "__array_interface__", "__array_struct__")
        is_array = is_array or isinstance(source, memoryview)
        if is_array or hasattr(source, "__dlpack__"):
            try:
                array = np.asanyarray(source) if is_array else np.from_dlpack(source)
            except (TypeError, ValueError, RuntimeError, BufferError) as error:
                # For a GPU tensor, the library's message says how to convert it.
                raise TypeError(f"{name} cannot be read as an array: {error}") from error
            return read_array(array, name)
        if isinstance(source, Sized) and isinstance(source, Iterable):
            return read_objects(list(source), name)
    hint = "an array, a list, a series or a data frame"
    if isinstance(source, str):
        hint = f"the column itself, such as frame[{source!r:.40}], and not its name"
    elif _has_any(source, "read_all", "__next__"):
        hint = f"`{name}.read_all()`" if hasattr(source, "read_all") else f"`list({name})`"
    raise TypeError(
        f"{name} must have one entry per row, but is of type {type(source).__name__}; pass {hint}"
    )


def _read_xarray(source: Any, name: str) -> Table:
    if isinstance(source, Mapping):
        if len({variable.dims[:1] for variable in source.values()} - {()}) != 1:
            raise ValueError(
                f"{name} has variables with different first dimensions; select those that have "
                "the row dimension, and put it first with `.transpose(dimension, ...)`"
            )
        return join_tables(name, [_read_xarray(v, name) for v in source.values()], list(source))
    # `to_numpy` would drop a pandas dtype, such as a categorical, and a pint unit.
    is_pandas = source.ndim == 1 and not isinstance(source.dtype, np.dtype)
    table = _dispatch_reader(source.to_index() if is_pandas else source.data, name)
    row_ids, *column_ids = (getattr(source, "indexes", {}).get(dim) for dim in source.dims)
    if column_ids and column_ids[0] is not None:
        table = table._replace(names=column_ids[0].tolist(), column_ids=column_ids[0])
    ids = [] if row_ids is None else [Ids(row_ids, name)]
    return table._replace(ids=ids, dimensions=[(name, source.dims)])
