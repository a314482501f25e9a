"""Runs a screen's rounds, each in one call or as the tasks that the extension plans."""

import warnings
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _core
from .._call import CallContext, TestOutput, run_test
from .._progress import ProgressCallback
from .._types import Array, Fields, Options
from .._validation import ArgumentReader, is_sparse
from ..results import ScreenResult
from .executor import resolve_executor, run_tasks, share_data
from .workload import (
    Settings,
    SharedData,
    TaskData,
    Workload,
    extract_shared_workload,
    run_task,
    slice_workload,
    validate_workload,
)

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from distributed import Client


@contextmanager
def _open_round_runner(
    workload: Workload,
    tests: Array,
    settings: Settings,
    executor: "Executor | Client | None",
    report: ProgressCallback,
) -> Iterator[Callable[[Array, Array, Options], Fields]]:
    """Yields the callback for `_core.run_screen_rounds`, which returns the fields of a round."""
    if executor is None and not (workload.by_rows and is_sparse(workload.table)):
        yield lambda tests, counts, overrides: _core.run_screen_tests(
            workload, tests, counts, settings._replace(options=settings.options | overrides), report
        )
        return
    is_distributed = executor is not None
    pool = resolve_executor(executor) if is_distributed else None
    validate_workload(workload, settings)
    if workload.by_rows:
        # Raises MemoryError before any sparse rows are converted to dense.
        _core.plan_screen_tasks(workload, tests, settings, is_distributed)
    shared = extract_shared_workload(workload, settings), settings

    def run_round(tests: Array, previous_counts: Array, overrides: Options) -> Fields:
        plan = _core.plan_screen_tasks(workload, tests, settings, is_distributed)
        partitions = plan[0]
        task_count = len(partitions)
        completed: dict[int, Fields] = {}
        completed_count = 0

        def create_task(k: int) -> TaskData:
            test_indices, items, task_tests = partitions[k]
            counts = previous_counts[test_indices] if len(previous_counts) else previous_counts
            return TaskData(*slice_workload(workload, shared, items, task_tests), counts, overrides)

        def report_tests(unit: str, task_progress: int, total: int) -> None:
            report("tests", completed_count + task_progress, len(tests))

        if pool is None:
            results = (
                (k, run_task(shared, create_task(k), report_tests)) for k in range(task_count)
            )
        else:
            size = _count_bytes(*shared[0], *settings.options.values()) if handle is shared else 0
            results = _submit_tasks(pool, handle, size, create_task, task_count, *plan[1:])
        with closing(results):
            for index, rows in results:
                completed[index] = rows
                completed_count += len(partitions[index][0])
                report_tests("tests", 0, 0)
        parts = [completed[k] for k in range(task_count)]
        order = np.argsort(np.concatenate([indices for indices, _, _ in partitions]))
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    with share_data(executor, shared) as handle:
        yield run_round


def _submit_tasks(
    executor: "Executor",
    shared_handle: Any,
    shared_bytes: int,
    create_task: Callable[[int], TaskData],
    task_count: int,
    max_bytes: int,
    task_limits: tuple[int, int] | None,
) -> Generator[tuple[int, Fields], None, None]:
    """Yields each task's index and fields. `shared_handle` adds `shared_bytes` to each task.

    Pending tasks divide `max_memory`. A task that exceeds its limit is deferred, and runs alone.
    """

    def iter_tasks(indices: Iterable[int], *extra: int | None) -> Iterator[tuple[Any, int]]:
        for task in map(create_task, indices):
            yield (shared_handle, task, *extra), shared_bytes + _count_bytes(*task)

    max_tasks, max_memory = task_limits or (task_count, None)
    deferred = []
    tasks = iter_tasks(range(task_count), max_memory)
    with closing(run_tasks(executor, _run_with_limit, tasks, max_bytes, max_tasks)) as results:
        for k, rows in results:
            if rows is None:
                deferred.append(k)
            else:
                yield k, rows
    with closing(run_tasks(executor, run_task, iter_tasks(deferred), max_bytes, 1)) as retries:
        yield from ((deferred[k], rows) for k, rows in retries)


def _run_with_limit(shared: SharedData, task: TaskData, max_memory: int | None) -> Fields | None:
    """Returns None if the task needs more than `max_memory` bytes."""
    if max_memory is None:
        return run_task(shared, task)
    with suppress(MemoryError):
        overrides = task.option_overrides | {"max_memory": max_memory}
        return run_task(shared, task._replace(option_overrides=overrides))
    return None


def _count_bytes(*values: Any) -> int:
    sparse = (array for x in values if is_sparse(x) for array in (x.data, x.indices, x.indptr))
    return sum(array.nbytes for array in (*values, *sparse) if isinstance(array, np.ndarray))


def run_screen(
    workload: Workload,
    tests: Array,
    settings: Settings,
    executor: "Executor | Client | None",
    reader: ArgumentReader,
    names: Sequence[Hashable],
    second_names: Sequence[Hashable] | Mapping[int, Hashable] | None = None,
) -> ScreenResult:
    """Each row of `tests` indexes `names` and `second_names`, which defaults to `names`."""
    options = settings.options
    if executor is not None and not hasattr(executor, "submit"):
        raise TypeError(
            f"executor must be a concurrent.futures.Executor or a Dask Client, not {executor!r:.60}"
        )
    if executor is not None and options.get("workers") is None:
        options = options | {"workers": 1}

    def run_rounds(call: CallContext) -> TestOutput[Fields]:
        options, report = call
        round_settings = settings._replace(options=options)
        with _open_round_runner(workload, tests, round_settings, executor, report) as run_round:
            return _core.run_screen_rounds(tests, round_settings, run_round), 0.0, "jump"

    fields = run_test(run_rounds, options, reader)
    if count := np.count_nonzero(np.isnan(fields["statistic"])):
        cause = "they have too few rows or clusters, or strata allow no permutation"
        if settings.test == "permanova":
            cause += ", or given determines their groups"
        if settings.test == "conditional_hsic":
            cause = "they have too few rows, or given is sampled too sparsely for their regressions"
        if options.get("serial"):
            cause = (
                "their series share a trend or a season, in mean or in variance; test one such "
                "pair alone for the cause and the fix"
            )
        warnings.warn(f"{count} of {len(tests)} tests are NaN: {cause}", stacklevel=3)
    if count := fields["unattainable_count"]:
        warnings.warn(
            f"{count} of {len(tests)} tests have too few possible resamples: even their smallest "
            f"p-value makes alpha = {settings.alpha:g} unattainable after adjustment"
            + (
                ""
                if settings.increases_resamples
                else "; leave out n_resamples, so that it increases"
            ),
            stacklevel=3,
        )
    interval_ends = fields["effect_low"], fields["effect_high"]
    if not options.get("max_lag"):
        fields["lag"] = None
    if settings.test != "conditional_hsic":
        fields["determined"] = None
    return ScreenResult(
        effect_interval=np.column_stack(interval_ends) if options.get("confidence_level") else None,
        first=tuple(map(names.__getitem__, tests[:, 0].tolist())),
        second=tuple(map((second_names or names).__getitem__, tests[:, 1].tolist())),
        names=tuple(names) if second_names is None else None,
        test=settings.test,
        adjust=settings.adjust,
        alpha=float(settings.alpha),
        **{name: fields[name] for name in fields.keys() & ScreenResult.__annotations__},
    )
