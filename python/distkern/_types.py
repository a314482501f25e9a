"""The types in signatures, and `Measure`, which holds the metric and kernel keywords."""

from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar, Union

import numpy as np


class SupportsArray(Protocol):
    def __array__(self) -> Any: ...


class Sparse(Protocol):
    def tocsc(self) -> Any: ...


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...


class MatrixWithIds(Protocol):
    @property
    def ids(self) -> Any: ...
    @property
    def data(self) -> Any: ...


_T = TypeVar("_T")

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
Fields: TypeAlias = dict[str, Any]
# The keywords that were given, as the extension reads them.
Options: TypeAlias = dict[str, Any]

Data: TypeAlias = (
    SupportsArray | SupportsDLPack | Sparse | MatrixWithIds | Sequence[Any] | Mapping[Any, Any]
)
Labels: TypeAlias = Data | Iterable[Hashable]
PerBlock: TypeAlias = _T | tuple[_T, ...]

Metric: TypeAlias = Literal["euclidean", "cosine", "discrete", "standardized", "precomputed"]
Kernel: TypeAlias = Literal["rbf", "laplacian", "precomputed"]
Bandwidth: TypeAlias = Literal["median", "adaptive"] | float | Set[float]
Method: TypeAlias = Literal["exact", "monte-carlo", "cycles", "approximate", "shifts"]
Calibration: TypeAlias = Literal["auto"] | Method | None
NanPolicy: TypeAlias = Literal["raise", "omit"]
Adjust: TypeAlias = Literal["bh", "holm"] | None
# In quotes, so that `numpy.random` is not imported until a generator is passed.
Rng: TypeAlias = Union[
    int,
    np.integer[Any],
    Sequence[int],
    "np.random.SeedSequence",
    "np.random.BitGenerator",
    "np.random.Generator",
    None,
]


class Measure(NamedTuple):
    """How rows are compared. For several blocks, a field may be a tuple with one value each."""

    metric: Any = "euclidean"
    exponent: Any = 1.0
    kernel: Any = "rbf"
    bandwidth: Any = "median"
    # For PERMANOVA, whose model takes it with the exponent.
    equal_var: Any = False
    # With metric="standardized": the indices of the label columns, set when the block is read.
    label_columns: Any = None

    @property
    def is_precomputed(self) -> bool:
        # Inlined, since every argument of every call evaluates it.
        return (isinstance(self.metric, str) and self.metric == "precomputed") or (
            isinstance(self.kernel, str) and self.kernel == "precomputed"
        )

    @property
    def is_discrete(self) -> bool:
        return _equals_text(self.metric, "discrete") and not self.is_precomputed

    @property
    def is_standardized(self) -> bool:
        return _equals_text(self.metric, "standardized") and not self.is_precomputed

    def split_by_block(self, block_count: int) -> list["Measure"]:
        fields = []
        for name, value in zip(self._fields, self, strict=True):
            values = value if isinstance(value, tuple | list) else (value,) * block_count
            if len(values) != block_count:
                raise ValueError(f"{name} has {len(values)} entries for {block_count} blocks")
            fields.append(values)
        return list(map(Measure, *fields))


# The measure for reading blocks that mix numbers and labels.
MIXED_MEASURE = Measure("standardized")


def _equals_text(value: object, text: str) -> bool:
    return isinstance(value, str) and value == text
