"""Reads the row-paired arguments of one call. Modules beyond the fast path load on first use."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._types import MIXED_MEASURE, Array, Measure
from .fast_path import is_sparse, read_plain_array, read_plain_labels, read_plain_samples

if TYPE_CHECKING:
    from .table import Dimensions, Ids, Table


class Variables(NamedTuple):
    """Columns of numbers or of label codes. NaN is missing in both."""

    values: Array
    label_columns: Sequence[int] = ()


class ArgumentReader:
    """Reads data first, then labels. Missing values become NaN in data, and -1 in codes."""

    def __init__(self, samples: Sequence[tuple[int, Sequence[Ids]]] = ()) -> None:
        # The row count and ids of each separate sample. Labels cover their concatenation.
        self._samples = samples
        self._ids: list[Ids] = []
        self._dimensions: list[Dimensions] = []
        # The name, row count and column count of the latest block.
        self._shape: tuple[str, int, int] | None = None
        self._label_columns: dict[str, list[int]] = {}

    def read_block(self, source: Any, name: str, measure: Measure) -> Array:
        """Returns the rows as a 2-D array of floats, or a precomputed matrix."""
        array = read_plain_array(source, measure)
        if array is None:
            return self.read_named_block(source, name, measure)[0]  # type: ignore[no-any-return]
        if array.ndim == 2:
            self._shape = self._check_shape(name, *array.shape)
        return array

    def read_named_block(
        self, source: Any, name: str, measure: Measure, sparse_layout: str | None = None
    ) -> tuple[Any, Sequence[Hashable] | None]:
        """Returns a block and its column names. With `sparse_layout`, sparse input stays sparse."""
        from .encoding import encode_tables, read_data

        if sparse_layout and getattr(source, "ndim", 0) == 2 and not measure.is_precomputed:
            # pydata's sparse arrays convert to SciPy's.
            if hasattr(source, "asformat") and getattr(source, "fill_value", None) == 0:
                source = source.asformat("coo").tocsr()
            if is_sparse(source):
                self._shape = self._check_shape(name, *source.shape)
                return source.asformat(sparse_layout), None
        table = read_data(source, name, measure)
        if not (measure.is_precomputed and table.is_1d):
            self._shape = self._check_shape(name, table.row_count, table.column_count)
        self._check_pairing(table)
        (array,), self._label_columns[name] = encode_tables([table], measure)
        return array, table.names

    def read_variables(self, source: Any, name: str) -> Variables:
        """Reads text, booleans and categoricals as labels, and times as numbers."""
        return Variables(
            self.read_block(source, name, MIXED_MEASURE), self._label_columns.get(name, ())
        )

    def read_covariates(
        self, source: Any, name: str = "given", *, linear: bool = False
    ) -> Variables:
        """Reads zero or more variables. `linear` rejects integers that may be label codes."""
        if source is None or (isinstance(source, list | tuple | dict) and not source):
            return Variables(np.empty((self._get_row_count() or 0, 0)))
        if type(source) is np.ndarray and not self._samples and not linear:
            return self.read_variables(source, name)
        from .encoding import encode_covariates

        table = self.read_table(source, name)
        if not (table.column_count or table.row_count):
            return self.read_covariates(None)
        return Variables(*encode_covariates(table, linear))

    def read_samples(self, samples: Sequence[Any], measure: Measure) -> list[Array]:
        """Reads one pooled sample, or separate samples with their columns aligned."""
        if len(samples) == 1:
            return [self.read_block(samples[0], "samples", measure)]
        if (arrays := read_plain_samples(samples, measure)) is not None:
            self._samples = [(len(array), ()) for array in arrays]
            return arrays
        from .encoding import encode_tables, read_data
        from .row_ids import merge_ids
        from .samples import align_samples, reduce_precision

        tables = [read_data(source, f"samples[{k}]", measure) for k, source in enumerate(samples)]
        self._samples = [(table.row_count, merge_ids([], table.ids)) for table in tables]
        self._dimensions += [entry for table in tables for entry in table.dimensions]
        tables = reduce_precision(align_samples(tables))
        arrays, self._label_columns["samples"] = encode_tables(tables, measure)
        return arrays

    def get_measure(self, name: str, measure: Measure) -> Measure:
        """Returns `measure` with the label columns of an argument that has been read."""
        columns = self._label_columns.get(name)
        return measure._replace(label_columns=columns) if columns else measure

    def read_groups(self, source: Any, name: str = "groups") -> tuple[Array, tuple[Hashable, ...]]:
        """Returns codes in order of first appearance, and the label of each code."""
        if plain := read_plain_labels(source, name):
            self._check_shape(name, len(plain[0]), 1)
            return plain
        from .factorization import factorize_rows

        columns = self.read_table(source, name).get_columns()
        codes, first_rows = factorize_rows(columns, name)
        parts = [column.get_labels(first_rows) for column in columns]
        return codes, tuple(parts[0] if len(parts) == 1 else zip(*parts, strict=True))

    def read_codes(self, source: Any, name: str) -> Array | None:
        """Returns the codes of an optional argument with one label for each row."""
        if source is None:
            return None
        if plain := read_plain_labels(source, name):
            self._check_shape(name, len(plain[0]), 1)
            return plain[0]
        from .factorization import factorize_rows

        return factorize_rows(self.read_table(source, name).get_columns(), name)[0]

    def read_table(self, source: Any, name: str) -> Table:
        """Reads an argument that describes the rows of the data."""
        from .containers import read_annotations
        from .row_ids import check_concatenated_ids

        table = read_annotations(source, name, self._get_row_count())
        self._check_shape(name, table.row_count, table.column_count)
        self._check_pairing(table)
        if self._samples and table.row_count == self._get_row_count():
            check_concatenated_ids(self._samples, table.ids)
        return table

    def _get_row_count(self) -> int | None:
        return self._shape[1] if self._shape else sum(size for size, _ in self._samples) or None

    def _check_pairing(self, table: Table) -> None:
        if table.ids or table.dimensions:
            from .row_ids import check_orientation, merge_ids

            self._dimensions += table.dimensions
            check_orientation(self._dimensions)
            self._ids = merge_ids(self._ids, table.ids)

    def _check_shape(self, name: str, row_count: int, column_count: int) -> tuple[str, int, int]:
        """Raises for the row count mismatches that have a hint. The extension reports the rest."""
        if self._shape and row_count != self._shape[1]:
            other, expected, other_column_count = self._shape
            if row_count == other_column_count > 1 or column_count == expected > 1:
                suspect = other if row_count == other_column_count else name
                raise ValueError(
                    f"{name} has {row_count} rows but {other} has {expected}. If the observations "
                    f"of {suspect} are its columns, pass its transpose: `{suspect} = {suspect}.T`"
                )
        sizes = [size for size, _ in self._samples] if self._samples else ()
        if row_count in sizes and row_count != sum(sizes):
            raise ValueError(
                f"{name} has {row_count} rows but samples has {sum(sizes)}: it needs a label for "
                "every row of each sample in turn. If the rows of the samples are pairs, in "
                f"order, use `{name} = list(range({row_count})) * {len(sizes)}`"
            )
        return name, row_count, column_count
