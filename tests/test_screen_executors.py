"""An executor preserves results, and its pending tasks have bounded data and memory."""

import concurrent.futures
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import pandas as pd
import pytest

from distkern import screen

from .support.assertions import assert_same_screen
from .support.screens import NAMES, SCREENS, TABLE

FIXED_RESAMPLING = {"n_resamples": 299, "stop_after": 20, "rng": 7}
FRAME = pd.DataFrame(TABLE, columns=NAMES)
every_screen = pytest.mark.parametrize("run", SCREENS.values(), ids=SCREENS)


@pytest.fixture(scope="module")
def process_pool():
    with ProcessPoolExecutor(2, mp_context=multiprocessing.get_context("spawn")) as pool:
        yield pool


@every_screen
@pytest.mark.parametrize(
    "options", [FIXED_RESAMPLING, {"rng": 7, "alpha": 1e-3}], ids=["fixed", "rounds"]
)
def test_workers_and_executors_preserve_result(run, options, process_pool):
    expected = run(FRAME, workers=1, **options)
    with ThreadPoolExecutor(3) as threads:
        for execution in ({"workers": 2}, {"executor": threads}, {"executor": process_pool}):
            assert_same_screen(run(FRAME, **options, **execution), expected)


def test_sub_interpreters_are_rejected(monkeypatch):
    pool_type = getattr(concurrent.futures, "InterpreterPoolExecutor", None)
    if pool_type is None:
        # Python has this subclass from 3.14.
        pool_type = type("InterpreterPoolExecutor", (ThreadPoolExecutor,), {})
        monkeypatch.setattr(concurrent.futures, pool_type.__name__, pool_type, raising=False)
    with pool_type(1) as executor, pytest.raises(TypeError, match="sub-interpreters"):
        screen.pairs(TABLE, executor=executor)


def test_task_receives_only_its_data():
    table, sizes = np.random.default_rng(0).standard_normal((200, 2001)), []

    class RecordingExecutor(ThreadPoolExecutor):
        def submit(self, function, /, *args, **kwargs):
            sizes.append(len(pickle.dumps((function, args, kwargs))))
            return super().submit(function, *args, **kwargs)

    with RecordingExecutor(2) as executor:
        screen.columns(table[:, 1:], table[:, 0], n_resamples=9, rng=0, executor=executor)
    assert len(sizes) > 1
    assert sum(sizes) < 1.2 * table.nbytes + 5000 * len(sizes)


def test_pending_task_bytes_are_bounded():
    data, task_sizes, pending_bytes = np.random.default_rng(0).standard_normal((1200, 40)), {}, []
    groups = np.maximum(np.arange(1200) // 10 - 79, 0)

    class RecordingExecutor(ThreadPoolExecutor):
        def submit(self, function, /, *args):
            future = super().submit(function, *args)
            task_sizes[future] = len(pickle.dumps(args))
            pending_bytes.append(
                sum(size for other, size in task_sizes.items() if not other.done())
            )
            return future

    options = {"control": 0, "max_memory": 4 << 20, "n_resamples": 9, "rng": 0}
    with RecordingExecutor(1) as executor:
        result = screen.groups(data, groups, executor=executor, **options)
    assert max(pending_bytes) < 2 << 20 < sum(task_sizes.values()) / 4
    assert_same_screen(result, screen.groups(data, groups, **options))


class MemoryRecordingExecutor(ThreadPoolExecutor):
    """Records the total memory limit of the pending tasks at each submission."""

    def __init__(self, limit):
        super().__init__(4)
        self.limit, self.task_limits, self.totals = limit, {}, []

    def submit(self, function, /, *args):
        running = [size for future, size in self.task_limits.items() if not future.done()]
        task_limit = args[-1] if isinstance(args[-1], int) else self.limit
        self.totals.append(sum(running) + task_limit)
        future = super().submit(function, *args)
        self.task_limits[future] = task_limit
        return future


def test_pending_tasks_divide_max_memory():
    table, options = np.tile(TABLE, 5), {"max_memory": 300 << 20, "n_resamples": 999, "rng": 0}
    with MemoryRecordingExecutor(options["max_memory"]) as executor:
        result = screen.pairs(table, executor=executor, **options)
    assert set(executor.task_limits.values()) == {75 << 20}
    assert max(executor.totals) <= 225 << 20 < sum(executor.task_limits.values())
    assert_same_screen(result, screen.pairs(table, **options))


def test_task_over_its_memory_limit_runs_alone():
    data, groups = np.random.default_rng(0).standard_normal((60, 900)), np.arange(60) % 3
    run = partial(screen.groups, data, groups, control=screen.REST, n_resamples=9, rng=0, workers=1)
    limit = 100_000
    with pytest.raises(MemoryError, match="max_memory"), ThreadPoolExecutor(1) as executor:
        run(max_memory=limit, executor=executor)
    for _ in range(100):
        with suppress(MemoryError):
            expected = run(max_memory=(limit := limit * 9 // 8))
            break
    with MemoryRecordingExecutor(limit) as executor:
        assert_same_screen(run(max_memory=limit, executor=executor), expected)
    assert list(executor.task_limits.values()) == [limit - limit // 4] * 3 + [limit] * 3
    assert max(executor.totals) == limit
