"""What a `Reference` stores about its columns, so that each batch is read as a second sample."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._types import Array, Measure
from .encoding import encode_labels, encode_numbers, read_data
from .factorization import factorize
from .fast_path import read_plain_samples
from .row_ids import merge_ids
from .samples import align_samples, get_float_sizes, reduce_precision
from .table import Column, Ids, Table

_LABEL_HINT = (
    ". Convert it to a number or, if all columns are labels, use metric='discrete'. A Reference "
    "cannot mix numbers and labels: use `energy_distance(rows, batch, metric='standardized')`"
)


class ReferenceSchema(NamedTuple):
    # Has no rows. If `is_discrete`, its columns hold the distinct labels, indexed by code.
    header: Table
    is_discrete: bool

    @classmethod
    def from_rows(cls, source: Any, measure: Measure) -> tuple[ReferenceSchema, Array]:
        """Returns the schema, and the rows as floats."""
        table = read_data(source, "rows", measure)
        content: Any = np.empty((0, table.column_count))
        if measure.is_discrete:
            content = list(map(_get_levels, table.get_columns()))
        elif isinstance(table.content, list):
            content = [Column(np.empty(0), unit=column.unit) for column in table.content]
        header = Table("the reference", 0, content, None if table.is_1d else table.names)
        header = header._replace(float_sizes=get_float_sizes(table), dimensions=table.dimensions)
        schema = cls(header, measure.is_discrete)
        return schema, schema._encode_rows(header, table)

    def read_batch(self, source: Any, measure: Measure) -> tuple[Array, Sequence[Ids], list[int]]:
        """Returns the batch, its ids, and any float sizes to round the reference to."""
        content = self.header.content
        if not isinstance(content, list) and set(self.header.float_sizes or ()) == {8}:
            arrays = read_plain_samples([content, source], measure)
            if arrays is not None:
                return arrays[1], (), []
        header, table = align_samples([self.header, read_data(source, "batch", measure)])
        sizes = get_float_sizes(table)
        reference_sizes = get_float_sizes(header)
        if sizes == reference_sizes or len(sizes) != len(reference_sizes):
            return self._encode_rows(self.header, table), merge_ids([], table.ids), []
        is_coarser = np.less(sizes, reference_sizes).any()
        array = self._encode_rows(*reduce_precision([self.header, table]))
        return array, merge_ids([], table.ids), sizes if is_coarser and not self.is_discrete else []

    def _encode_rows(self, header: Table, table: Table) -> Array:
        if not self.is_discrete:
            return encode_numbers(table, _LABEL_HINT)
        array = np.zeros((table.row_count, table.column_count))
        # The extension reports unequal column counts.
        pairs = zip(header.get_columns(), table.get_columns(), strict=False)
        for index, (levels, column) in enumerate(pairs):
            known, values = encode_labels([(header, levels), (table, column)], index, True)
            distinct, inverse = np.unique(np.concatenate([known, values]), return_inverse=True)
            # A label that the reference lacks gets a code beyond its levels.
            codes = len(known) + np.arange(len(distinct))
            codes[inverse[: len(known)]] = np.arange(len(known))
            array[:, index] = np.where(np.isfinite(values), codes[inverse[len(known) :]], values)
        return array


def round_rows(rows: Array, float_sizes: list[int]) -> Array:
    batch = Table("batch", 0, rows[:0], float_sizes=float_sizes)
    return encode_numbers(reduce_precision([Table("rows", len(rows), rows), batch])[0])


def _get_levels(column: Column) -> Column:
    first_rows = factorize(column, "rows")[1]
    if column.is_numeric:
        return Column(column.values[first_rows], unit=column.unit)
    # Scalars can be pickled, and keep no container alive.
    labels = np.fromiter(column.get_labels(first_rows), object, len(first_rows))
    return Column(labels, is_categorical=column.is_categorical)
