"""Converts a screen's sparse table to a form that the extension reads without a copy."""

from operator import is_
from typing import Any

import numpy as np

from .._types import Measure
from .arguments import ArgumentReader


def prepare_sparse(table: Any, measure: Measure) -> Any:
    """Returns a CSR or CSC matrix that shares each array of `table` that needs no conversion."""
    values = table.data
    if values.dtype.kind not in "biuf":
        # Raises the same TypeError as for dense data.
        ArgumentReader().read_block(
            np.append(values[:1], np.zeros(1, values.dtype)), "table", measure
        )
    is_64_bit_labels = measure.is_discrete and values.dtype.kind in "iu" and values.itemsize == 8
    if is_64_bit_labels and max(int(values.max(initial=0)), -int(values.min(initial=0))) > 2**53:
        # Labels that float64 would merge are replaced by codes.
        table = table.copy()
        table.sum_duplicates()
        values = (np.unique(table.data, return_inverse=True)[1] + 1) * (table.data != 0)
    is_supported = values.dtype.kind in "biu" or values.itemsize in (4, 8)
    values = values.astype(
        values.dtype.newbyteorder("=") if is_supported else np.float64, copy=False
    )
    originals = table.data, table.indices, table.indptr
    arrays = tuple(np.require(array, requirements=["C", "A"]) for array in (values, *originals[1:]))
    return table if all(map(is_, arrays, originals)) else type(table)(arrays, shape=table.shape)
