"""Screens on real Dask workers, which these tests start on the loopback interface."""

import os
import pickle
import time
from concurrent.futures import Executor
from unittest import mock

import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream
from scipy import sparse

from distkern import screen

from .support.assertions import assert_same_screen
from .support.screens import SCREENS, TABLE


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with (
        # By default, the cluster closes a worker that takes over 15 s to restart.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "120s"}),
        LocalCluster(
            host="127.0.0.1",
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            dashboard_address=None,
            local_directory=tmp_path_factory.mktemp("dask"),
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize("run", SCREENS.values(), ids=SCREENS)
def test_dask_result_is_bitwise_equal_to_local(client, run):
    # This alpha needs more than one round.
    options = {"rng": 7, "alpha": 1e-3}
    expected = run(TABLE, **options)
    for executor in client, client.get_executor():
        assert_same_screen(run(TABLE, executor=executor, **options), expected)


def test_shared_data_stays_on_the_selected_workers(client):
    for address in client.nthreads():
        with get_task_stream(client) as stream:
            SCREENS["target"](TABLE, rng=7, executor=client.get_executor(workers=[address]))
        assert any(task["key"].startswith("distkern-shared") for task in stream.data)
        assert {task["worker"] for task in stream.data} == {address}


@pytest.mark.parametrize("is_client", [True, False])
def test_shared_data_is_released(client, is_client):
    SCREENS["target"](TABLE, rng=7, executor=client if is_client else client.get_executor())
    # The client releases futures on its event loop.
    deadline = time.monotonic() + 10
    while any(key.startswith("distkern-shared") for key in list(client.futures)):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("control", [0, screen.REST], ids=str)
@pytest.mark.parametrize("run", [screen.columns, screen.groups], ids=["columns", "groups"])
def test_shared_data_is_sent_once(client, run, control):
    table = sparse.csr_array(np.random.default_rng(0).poisson(0.2, (2000, 8)))
    groups, sizes, submit = np.maximum(np.arange(2000) // 20 - 93, 0), [], client.submit

    def record_submit(function, *args, **kwargs):
        sizes.append(len(pickle.dumps(args)))
        return submit(function, *args, **kwargs)

    options = {"groups": groups, "control": control, "n_resamples": 99, "rng": 7}
    with mock.patch.object(client, "submit", record_submit):
        result = run(table, executor=client.get_executor(), **options)
    assert_same_screen(result, run(table, **options))
    assert len(sizes) > 4
    assert sizes[0] > groups.nbytes > max(sizes[1:])


def test_repeated_screen_uses_new_task_keys(client):
    keys, submit = [], client.submit

    def record_submit(*args, **kwargs):
        future = submit(*args, **kwargs)
        keys.append(future.key)
        return future

    with mock.patch.object(client, "submit", record_submit):
        for _ in range(2):
            SCREENS["target"](TABLE, rng=7, executor=client.get_executor())
    assert len(set(keys)) == len(keys) >= 12


class WorkerLossExecutor(Executor):
    """The first worker to finish a task exits before it can return the result."""

    def __init__(self, executor, marker):
        self.executor, self.marker = executor, str(marker)

    def submit(self, function, /, *args, **kwargs):
        marker = self.marker

        def run_task():
            result = function(*args, **kwargs)
            try:
                os.mkdir(marker)
            except FileExistsError:
                return result
            os._exit(1)

        return self.executor.submit(run_task)


def test_worker_loss_preserves_result(client, tmp_path):
    table = np.hstack([TABLE, np.random.default_rng(0).standard_normal((len(TABLE), 200))])
    before = set(client.run(os.getpid).values())
    executor = WorkerLossExecutor(client.get_executor(pure=False), tmp_path / "ended")
    run = SCREENS["target"]
    assert_same_screen(run(table, rng=7, executor=executor), run(table, rng=7))
    client.wait_for_workers(2, timeout=60)
    assert len(before & set(client.run(os.getpid).values())) == 1
