"""Plain arrays and lists, which have no ids, column names or nulls, and need no `Table`."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np

from .._types import Array, Measure
from .label_checks import check_grouping

# Up to this many labels, a dict factorizes faster than array operations.
_MAX_DICT_ROWS = 500


def is_sparse(source: object) -> bool:
    return hasattr(type(source), "tocsc") and hasattr(type(source), "toarray")


def read_plain_array(source: Any, measure: Measure) -> Array | None:
    if type(source) is list and not measure.is_discrete:
        is_nested = set(map(type, source)) == {list} and len(set(map(len, source))) == 1
        if set(map(type, chain.from_iterable(source) if is_nested else source)) <= {float, int}:
            with suppress(OverflowError):
                source = np.array(source, np.float64)
    if type(source) is not np.ndarray or not 1 <= source.ndim <= 2:
        return None
    kind = source.dtype.kind
    if kind != "f" and (measure.is_discrete or kind not in "biu"):
        return None
    if kind == "b" and measure.is_standardized:
        return None
    is_matrix = measure.is_precomputed
    dtype = np.float32 if is_matrix and kind == "f" and source.itemsize == 4 else np.float64
    array: Array = source.astype(dtype, copy=not source.flags.aligned)
    return array if is_matrix or array.ndim == 2 else array[:, None]


def read_plain_samples(samples: Sequence[Any], measure: Measure) -> list[Array] | None:
    """Returns None unless all samples are plain, with one column count and one precision."""
    arrays, layouts = [], set()
    for source in samples:
        if (array := read_plain_array(source, measure)) is None:
            return None
        is_float = type(source) is np.ndarray and source.dtype.kind == "f"
        layouts.add((array.shape[-1], source.itemsize if is_float else 8))
        arrays.append(array)
    return arrays if len(layouts) <= 1 else None


def read_plain_labels(source: Any, name: str) -> tuple[Array, tuple[Hashable, ...]] | None:
    if type(source) is np.ndarray and source.ndim == 1 and len(source) <= _MAX_DICT_ROWS:
        kind = source.dtype.kind
        if kind not in "biuUf" or (kind == "f" and np.isnan(source).any()):
            return None
        source = source.tolist()
    elif type(source) is not list or not set(map(type, source)) <= {int, str, bool}:
        return None
    labels = tuple(dict.fromkeys(source))
    check_grouping(labels, len(source), name)
    codes = {label: code for code, label in enumerate(labels)}
    return np.fromiter(map(codes.__getitem__, source), np.int64, len(source)), labels
