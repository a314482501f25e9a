"""A screen's data and settings, and their partition into picklable tasks."""

from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from .. import _core
from .._progress import ProgressCallback, ignore_progress
from .._types import Adjust, Array, Fields, Measure, Options
from .._validation import ArgumentReader, is_sparse
from .._validation.regressor import FitPredict
from .._validation.sparse import prepare_sparse


class Settings(NamedTuple):
    test: str
    # The measures of a test's first block, its second block and `given`.
    measures: list[Measure]
    options: Options
    increases_resamples: bool
    adjust: Adjust
    alpha: float
    regressor: FitPredict | None = None


class Workload(NamedTuple):
    """A screen's data. Its items are the table's columns or, if `by_rows`, the groups."""

    table: Any
    target: Array | None = None
    groups: Array | None = None
    by_rows: bool = False
    # The code of the group that every test has as its second, or `_core.REST`.
    control: int | None = None
    given: Array | None = None
    # If `table` is a slice: the indices of its rows or columns in the full table.
    origin: Array | None = None


class TaskData(NamedTuple):
    """The arguments of one task, apart from `SharedData`."""

    table: Any
    origin: Array | None
    tests: Array
    # After the first round, each test's counts of resamples and exceedances.
    previous_counts: Array
    # The options that differ in this round.
    option_overrides: Options


SharedData = tuple[Workload, Settings]


def run_task(
    shared: SharedData, task: TaskData, report: ProgressCallback = ignore_progress
) -> Fields:
    (workload, settings) = shared
    (table, origin, tests, previous_counts, option_overrides) = task
    if not workload.by_rows:
        workload = workload._replace(table=table, origin=origin)
    elif origin is not None and workload.groups is not None:
        table = _densify_rows(table, settings)
        if workload.origin is not None:
            # Groups are numbered by first appearance, so the rows must keep their order.
            origin = np.concatenate([origin, workload.origin])
            order = np.argsort(origin)
            table = np.concatenate([table, workload.table])[order]
            origin = origin[order]
        rows = origin.astype(np.intp)
        workload = workload._replace(table=table, groups=workload.groups[rows], origin=origin)
        if workload.given is not None:
            workload = workload._replace(given=workload.given[rows])
        row_arrays = {
            name: value for name, value in settings.options.items() if type(value) is np.ndarray
        }
        option_overrides = option_overrides | {
            name: value[rows] for name, value in row_arrays.items() if value.ndim
        }
    if is_sparse(workload.table):
        workload = workload._replace(table=prepare_sparse(workload.table, settings.measures[0]))
    options = {
        name: _align_array(value) for name, value in (settings.options | option_overrides).items()
    }
    workload = Workload(*map(_align_array, workload))
    settings = settings._replace(options=options)
    return _core.run_screen_tests(
        workload, _align_array(tests), _align_array(previous_counts), settings, report
    )


def _align_array(value: Any) -> Any:
    """Arrays may reach a worker as views at any offset in a message."""
    return np.require(value, requirements="A") if isinstance(value, np.ndarray) else value


def _densify_rows(rows: Any, settings: Settings) -> Any:
    return (
        ArgumentReader().read_block(rows, "data", settings.measures[0]) if is_sparse(rows) else rows
    )


def validate_workload(workload: Workload, settings: Settings) -> None:
    """Runs zero tests on the full workload, to raise errors that no single task can detect."""
    no_tests = np.zeros((0, 2), np.uintp)
    if workload.by_rows and is_sparse(workload.table):
        workload = workload._replace(table=np.zeros((workload.table.shape[0], 1)))
    _core.run_screen_tests(workload, no_tests, no_tests, settings, ignore_progress)


def extract_shared_workload(workload: Workload, settings: Settings) -> Workload:
    """The workload with only those rows of its table that every task needs."""
    if not workload.by_rows or workload.control is None:
        return workload._replace(table=None)
    if workload.control == _core.REST:
        return workload._replace(table=_densify_rows(workload.table, settings))
    if settings.measures[0].is_precomputed:
        return workload._replace(table=None)
    rows = np.flatnonzero(workload.groups == workload.control)
    return workload._replace(
        table=_densify_rows(workload.table[rows], settings), origin=rows.astype(np.uintp)
    )


def slice_workload(
    workload: Workload, shared: SharedData, items: Array, tests: Array
) -> tuple[Any, Array | None, Array]:
    """Returns a task's table, origin and tests. The entries of `tests` index `items`."""
    items = items.astype(np.intp)
    shared_workload, settings = shared
    if not workload.by_rows or workload.groups is None:
        return workload.table[:, items], items.astype(np.uintp), tests
    if workload.control == _core.REST:
        tests = tests.copy()
        tests[:, 0] = items[tests[:, 0].astype(np.intp)]
        return None, None, tests
    if shared_workload.origin is not None:
        items = items[items != workload.control]
    rows = np.flatnonzero(np.isin(workload.groups, items))
    is_precomputed = settings.measures[0].is_precomputed
    table = _extract_submatrix(workload.table, rows) if is_precomputed else workload.table[rows]
    return table, rows.astype(np.uintp), tests


def _extract_submatrix(matrix: Array, rows: Array) -> Array:
    """The principal submatrix of a square or condensed matrix. `rows` must be ascending."""
    if matrix.ndim == 2:
        return np.asarray(matrix[np.ix_(rows, rows)])
    n = isqrt(2 * len(matrix)) + 1
    starts = rows * (2 * n - rows - 3) // 2 - 1
    return matrix.take(np.concatenate([start + rows[k + 1 :] for k, start in enumerate(starts)]))
