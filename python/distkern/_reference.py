"""A fixed sample against which batches are tested."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, NoReturn, TypedDict, TypeVar, overload

from . import _core
from ._call import run_test
from ._docstrings import fill_docstring
from ._keywords import Keywords, check_keywords
from ._progress import Progress
from ._types import Array, Bandwidth, Data, Kernel, Measure, Metric, NanPolicy
from ._validation import ArgumentReader
from .results import EnergyDistanceResult, MmdResult

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._validation.reference_schema import ReferenceSchema

_Result = TypeVar("_Result", EnergyDistanceResult, MmdResult)

# For each test, the keywords that only the other test accepts.
_UNSUPPORTED_KEYWORDS = {"energy_distance": ("kernel", "bandwidth"), "mmd": ("exponent",)}


class _PreparationOptions(TypedDict, total=False):
    metric: Metric
    nan_policy: NanPolicy
    workers: int | None
    max_memory: int | None
    progress: bool | None


class Reference(Generic[_Result]):
    """A sample that is prepared once, and against which any number of batches are tested.

    Sums over pairs of reference rows are computed here, so `test` computes only the distances from
    the batch, and the permutations. It is immutable, stores a copy of the rows, is thread-safe, and
    pickles for other processes with the same version of distkern.

    Parameters
    ----------
    rows : array_like
        The reference sample. Rows are observations.
    test : {"energy_distance", "mmd"}
    metric : {"euclidean", "cosine", "discrete"}
    exponent : float
        As in `energy_distance`.
    kernel, bandwidth
        As in `mmd`, but a "median" or "adaptive" bandwidth comes from these rows alone.
    nan_policy, workers, max_memory, progress
        As in the single tests, for this preparation. Each `test` call takes them separately.

    Notes
    -----
    Under the null, the reference's rows and the batch's are exchangeable, which consecutive rows
    of a series are not. Nor are they after any scaling or projection that was fitted on the
    reference alone. Each batch is a test, and sharing a reference makes their p-values dependent:
    divide alpha by the number of batches (Bonferroni), and raise `n_resamples` to ten times the
    reciprocal of that threshold, which no p-value could otherwise reach.

    References
    ----------
    Szekely and Rizzo (2013). Energy statistics: a class of statistics based on distances. Journal
    of Statistical Planning and Inference 143(8), 1249-1272.

    Gretton, Borgwardt, Rasch, Schoelkopf and Smola (2012). A kernel two-sample test. Journal of
    Machine Learning Research 13, 723-773.

    Examples
    --------
    >>> reference = Reference([0, 1, 2, 3])
    >>> reference.test([10, 11, 12, 13]).pvalue == 1 / 35
    True
    >>> Reference([0, 1, 3], test="mmd").bandwidth
    2.0
    """

    __slots__ = ("_measure", "_prepared", "_rounded", "_row_count", "_schema", "_test")
    _schema: ReferenceSchema
    _measure: Measure
    _prepared: _core.Reference
    # A cache of one entry: the rows prepared at the lower precision of a batch, by float sizes.
    _rounded: dict[tuple[int, ...], _core.Reference]
    _row_count: int
    _test: str

    @overload
    def __init__(
        self: Reference[EnergyDistanceResult],
        rows: Data,
        test: Literal["energy_distance"] = ...,
        *,
        exponent: float = ...,
        **options: Unpack[_PreparationOptions],
    ) -> None: ...

    @overload
    def __init__(
        self: Reference[MmdResult],
        rows: Data,
        test: Literal["mmd"],
        *,
        kernel: Kernel = ...,
        bandwidth: Bandwidth = ...,
        **options: Unpack[_PreparationOptions],
    ) -> None: ...

    def __init__(
        self,
        rows: Data,
        test: str = "energy_distance",
        *,
        metric: Metric = "euclidean",
        exponent: float = 1.0,
        kernel: Kernel = "rbf",
        bandwidth: Bandwidth = "median",
        nan_policy: NanPolicy = "raise",
        workers: int | None = None,
        max_memory: int | None = None,
        progress: bool | None = None,
    ) -> None:
        from ._validation.reference_schema import ReferenceSchema

        measure = Measure(metric, exponent, kernel, bandwidth)
        _check_measure(test, measure)
        schema, array = ReferenceSchema.from_rows(rows, measure)
        options = {"nan_policy": nan_policy, "workers": workers, "max_memory": max_memory}
        self._prepare_rows((test, measure, schema, array, None), options, progress)

    def _prepare_rows(
        self,
        state: tuple[str, Measure, ReferenceSchema, Array, Array | None],
        options: dict[str, Any],
        progress: bool | None,
    ) -> None:
        test, measure, schema, array, sums = state
        with Progress(progress) as report:
            prepared = _core.Reference(test == "mmd", (array, measure), sums, (options, report))
        measure = measure._replace(bandwidth=prepared.get_bandwidth() or "median")
        values: tuple[Any, ...] = measure, prepared, {}, len(array), schema, test
        for name, value in zip(Reference.__slots__, values, strict=True):
            object.__setattr__(self, name, value)

    def _prepare_rounded(self, float_sizes: list[int], options: Keywords) -> _core.Reference:
        from ._validation.reference_schema import round_rows

        if (prepared := self._rounded.get(tuple(float_sizes))) is None:
            rows = round_rows(self._prepared.copy_rows_and_sums()[0], float_sizes)
            limits = {name: options.get(name) for name in ("workers", "max_memory")}
            with Progress(options.get("progress")) as report:
                call = {"nan_policy": "omit", **limits}, report
                prepared = _core.Reference(self._test == "mmd", (rows, self._measure), None, call)
            self._rounded.clear()
            self._rounded[tuple(float_sizes)] = prepared
        return prepared

    @property
    def bandwidth(self) -> float | frozenset[float] | None:
        """The bandwidth of every MMD test, or their grid. None for the energy test."""
        return self._prepared.get_bandwidth()

    @fill_docstring
    def test(self, batch: Data, **options: Unpack[Keywords]) -> _Result:
        """Test whether a batch shares the reference's distribution.

        The result is that of the single call on the reference's rows and then the batch, with the
        reference's `bandwidth`, except that "auto" never selects cycles. "cycles", "approximate"
        and `clusters` raise errors. Any `strata` cover the reference's rows, then the batch's.

        Parameters
        ----------
        batch : array_like
            Rows with the reference's columns, which are matched by name if both have names.
        {options}
        """
        check_keywords("test", options)
        array, ids, float_sizes = self._schema.read_batch(batch, self._measure)
        prepared = self._prepare_rounded(float_sizes, options) if float_sizes else self._prepared
        reader = ArgumentReader([(self._row_count, ()), (len(array), ids)])
        fields = run_test(partial(prepared.test_batch, array), options, reader)
        fields["labels"] = 0, 1
        result: Any
        if self._test == "mmd":
            result = MmdResult(**fields, kernels=(self._measure.kernel,))
        else:
            result = EnergyDistanceResult(**fields)
        return result  # type: ignore[no-any-return]

    def __repr__(self) -> str:
        shape = f"{self._row_count:,} rows of {self._schema.header.column_count:,} columns"
        return f"<Reference for {self._test}: {shape}, {self._measure.metric}>"

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Reference is immutable; prepare a new one")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Reference is immutable; prepare a new one")

    def __getstate__(self) -> tuple[Any, ...]:
        return (
            _core.VERSION,
            self._test,
            self._measure,
            self._schema,
            *self._prepared.copy_rows_and_sums(),
        )

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] != _core.VERSION:
            raise ValueError(
                f"this Reference was pickled by distkern {state[0]}, not {_core.VERSION}; "
                "prepare it again from its rows"
            )
        # Any incomplete rows were accepted when it was first prepared.
        self._prepare_rows(state[1:], {"nan_policy": "omit"}, False)


def _check_measure(test: object, measure: Measure) -> None:
    if not isinstance(test, str) or test not in _UNSUPPORTED_KEYWORDS:
        raise ValueError(f"test must be 'energy_distance' or 'mmd' for a reference, not {test!r}")
    for name in _UNSUPPORTED_KEYWORDS[test]:
        value = getattr(measure, name)
        if not isinstance(value, str | int | float) or value != Measure._field_defaults[name]:
            raise TypeError(f"a reference for {test} takes no keyword {name!r}")
    if isinstance(measure.metric, str) and measure.metric == "standardized":
        raise ValueError(
            "metric cannot be 'standardized' for a reference: scales taken from the reference "
            "alone reject far too many batches that have not drifted. Use the single call, or "
            "scales from other data"
        )
    if measure.is_precomputed:
        raise ValueError(
            "a reference cannot be 'precomputed': it computes the distances to each batch from the "
            "rows. Pass those, or give the pooled matrix to the single call"
        )
