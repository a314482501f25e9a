"""Submits a screen's tasks to an executor, with bounds on the pending tasks and their bytes."""

import os
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

_Data = TypeVar("_Data")
_Result = TypeVar("_Result")


def resolve_executor(executor: Any) -> "Executor":
    """Returns the `concurrent.futures` interface of an executor or a Dask client."""
    from concurrent import futures

    if isinstance(executor, getattr(futures, "InterpreterPoolExecutor", ())):
        raise TypeError(
            "executor cannot be an InterpreterPoolExecutor: NumPy and distkern do not load in "
            "sub-interpreters. Use a ThreadPoolExecutor or a ProcessPoolExecutor"
        )
    resolved: Executor = (
        executor.get_executor() if _is_dask_instance(executor, "Client") else executor
    )
    return resolved


@contextmanager
def share_data(executor: Any, data: object) -> Iterator[Any]:
    """Yields the task argument for `data`: a reference under Dask, and otherwise `data` itself.

    Dask sends a task's result to each worker once. Unlike scattered data, it waits for workers that
    have yet to start, and is computed again if its worker is lost.
    """
    if not (_is_dask_instance(executor, "Client") or _is_dask_instance(executor, "ClientExecutor")):
        yield data
        return
    key = f"distkern-shared-{os.urandom(16).hex()}"
    # An executor applies its own options, such as `workers`, to this task too.
    future = executor.submit(_return_data, data, key=key)
    try:
        yield import_module("dask.task_spec").TaskRef(key)
    finally:
        future.cancel()


def _is_dask_instance(executor: object, class_name: str) -> bool:
    module = "distributed" if class_name == "Client" else "distributed.cfexecutor"
    return isinstance(executor, getattr(sys.modules.get(module), class_name, ()))


def run_tasks(
    executor: "Executor",
    run: Callable[..., _Result],
    tasks: Iterable[tuple[tuple[Any, ...], int]],
    max_bytes: float,
    max_tasks: int,
) -> Generator[tuple[int, _Result], None, None]:
    """Yields each task's index and result on completion. A task is its arguments and their bytes.

    At most `max_tasks` are pending, with at most `max_bytes` in total unless one task is larger.
    """
    from concurrent.futures import FIRST_COMPLETED, wait

    pending: dict[Future[_Result], tuple[int, int]] = {}

    def wait_for_capacity(available_bytes: float) -> Iterator[tuple[int, _Result]]:
        while pending and (
            len(pending) >= max_tasks or sum(size for _, size in pending.values()) > available_bytes
        ):
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                yield pending.pop(future)[0], future.result()

    try:
        for index, (arguments, size) in enumerate(tasks):
            yield from wait_for_capacity(max_bytes - size)
            pending[executor.submit(_run_with_nonce, run, os.urandom(16), *arguments)] = index, size
        yield from wait_for_capacity(-1)
    finally:
        # After an exception or KeyboardInterrupt, the pending tasks must not run.
        for future in pending:
            future.cancel()


def _return_data(data: _Data) -> _Data:
    return data


def _run_with_nonce(run: Callable[..., _Result], nonce: bytes, *arguments: Any) -> _Result:
    """Dask derives task keys from arguments. `nonce` avoids the key of a cancelled task."""
    return run(*arguments)
