"""PyArrow tables, record batches and arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .columnar import MAX_OBJECT_ROWS, create_time_column, find_index_columns, split_vectors
from .table import Column, Ids, Table, join_tables, wrap_column

_LIST_TYPES = pa.ListType, pa.LargeListType, pa.FixedSizeListType


def read_arrow(source: Any, name: str) -> Table:
    if not isinstance(source, pa.Table | pa.RecordBatch):
        return _read_array(source, name)
    names = source.column_names
    # A RangeIndex is stored only as metadata, which a sort or a filter leaves stale: it is ignored.
    declared = (source.schema.pandas_metadata or {}).get("index_columns", [])
    index_names = find_index_columns(names, declared)
    indices = [index for index, column_name in enumerate(names) if column_name not in index_names]
    parts = [_read_array(source.column(index), name) for index in indices]
    names = [names[index] for index in indices]
    ids = [Ids(source.select(index_names), name)] if index_names else []
    return join_tables(name, parts, names)._replace(ids=ids)


def _read_array(array: Any, name: str) -> Table:
    array = pa.chunked_array([array]) if isinstance(array, pa.Array) else array
    dtype = array.type
    if isinstance(dtype, pa.BaseExtensionType):
        if dtype.extension_name.startswith("pandas."):
            return wrap_column(name, Column(array.to_pandas().to_numpy(object)))
        chunks = [chunk.storage for chunk in array.chunks]
        return _read_array(pa.chunked_array(chunks, dtype.storage_type), name)
    if isinstance(dtype, pa.StructType):
        fields = [_read_array(field, name) for field in array.flatten()]
        return join_tables(name, fields, [field.name for field in dtype])
    if isinstance(dtype, _LIST_TYPES):
        entries = _read_array(pc.list_flatten(array), name)
        lengths = pc.list_value_length(array).drop_null().to_numpy()
        return split_vectors(entries, lengths, array.is_null().to_numpy())
    return wrap_column(name, _read_column(array, name))


def _read_column(array: Any, name: str) -> Column:
    dtype = array.type
    if pa.types.is_floating(dtype):
        return Column(array.to_numpy())
    if pa.types.is_integer(dtype) or pa.types.is_boolean(dtype):
        if not array.null_count:
            return Column(array.to_numpy())
        # With nulls, `to_numpy` would convert integers to floats.
        filled = array.fill_null(pa.scalar(0).cast(dtype))
        return Column(filled.to_numpy(), array.is_null().to_numpy())
    if pa.types.is_dictionary(dtype):
        return _read_dictionary(array, name)._replace(is_categorical=True)
    if len(array) > MAX_OBJECT_ROWS and dtype in (pa.string(), pa.large_string()):
        return _read_dictionary(array.combine_chunks().dictionary_encode(), name)
    if dtype == pa.time64("ns") and (array.cast(pa.int64()).drop_null().to_numpy() % 1000).any():
        # `datetime.time` has no nanoseconds.
        return _read_column(array.cast(pa.int64()).cast(pa.duration("ns")), name)
    if pa.types.is_date(dtype) or pa.types.is_timestamp(dtype) or pa.types.is_duration(dtype):
        zone = getattr(dtype, "tz", None)
        return create_time_column(array.to_numpy(), zone, lambda rows: array.take(rows).to_pylist())
    return Column(np.fromiter(array.to_pylist(), object, len(array)))


def _read_dictionary(array: Any, name: str) -> Column:
    """Each chunk has a separate dictionary, which may hold nulls and duplicates."""
    chunks = getattr(array, "chunks", [array])
    dtype = array.type
    dictionaries = pa.chunked_array([chunk.dictionary for chunk in chunks], dtype.value_type)
    indices = pa.chunked_array([chunk.indices for chunk in chunks], dtype.index_type)
    offsets = np.cumsum([0, *(len(chunk.dictionary) for chunk in chunks)])[:-1]
    codes = _read_column(indices.cast(pa.int64()), name)
    rows = codes.values + np.repeat(offsets, np.array(list(map(len, chunks)), int))
    levels = _read_array(dictionaries, name).get_columns()[0]
    return Column(rows, levels.take_rows(rows, codes.get_missing_mask()).get_missing_mask(), levels)
