"""Ctrl-C, threads, forks, progress and memory. The timeouts only detect hangs."""

import multiprocessing
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from distkern import screen

from .support.assertions import assert_same_result
from .support.catalog import CORE_TESTS, core_tests

TIMEOUT_SECONDS = 30
requires_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and fork")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import signal, threading
import numpy as np
from distkern import screen
from distkern.equality import *
from distkern.independence import *

# A process started in the background inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
big = np.random.default_rng(0).standard_normal((2, 1_000_000, 3))
x, y = big[:, :300]
"""

INTERRUPT_SCRIPT = """
try:
    print("ready", flush=True)
    {call}
except KeyboardInterrupt:
    print(distance_covariance(x, x, n_resamples=999, workers=2).pvalue)
"""

# Each call would run for minutes unless interrupted.
LONG_RUNNING_CALLS = {
    "product-resamples": "hsic(x, y, n_resamples=10**9)",
    "one-worker": "distance_covariance(x[:, 0], y[:, 0], n_resamples=10**9, workers=1)",
    "many-block-resamples": "distance_multivariance(x, y, x * y, n_resamples=10**9)",
    "group-resamples": "energy_distance(x, y, n_resamples=10**9)",
    "ball-resamples": "ball_divergence(x, y, n_resamples=10**9)",
    "enumeration": "ball_divergence(x[:4], y, n_resamples=10**9, calibration='exact')",
    "cycles": "distance_covariance(*big[:, :9000], n_resamples=10**9)",
    "distances": "distance_correlation(*big)",
    "median": "mmd(*big, calibration=None)",
    "screen": "screen.pairs(np.hstack([x, y]), n_resamples=10**9, stop_after=10**9)",
}


def run_script(script, interrupt=False):
    command = [sys.executable, "-c", PRELUDE + script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        watchdog = threading.Timer(TIMEOUT_SECONDS, child.kill)
        watchdog.start()
        try:
            if interrupt:
                assert child.stdout.readline() == "ready\n"
                time.sleep(0.3)
                child.send_signal(signal.SIGINT)
            output = child.stdout.read()
            assert child.wait() == 0
        finally:
            watchdog.cancel()
            child.kill()
    return output.split()


@requires_posix
@pytest.mark.parametrize("phase", LONG_RUNNING_CALLS)
def test_sigint_interrupts_call_and_next_call_succeeds(phase):
    assert run_script(INTERRUPT_SCRIPT.format(call=LONG_RUNNING_CALLS[phase]), interrupt=True) == [
        "0.001"
    ]


@requires_posix
def test_call_releases_gil():
    # The timer can only fire if the call has released the GIL.
    timer = "threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()"
    script = timer + INTERRUPT_SCRIPT.format(call=LONG_RUNNING_CALLS["product-resamples"])
    assert run_script(script) == ["ready", "0.001"]


def run_parallel_test(name, seed=0):
    """A call that is large enough to use the thread pool."""
    test = CORE_TESTS[name]
    return test(*test.create_data(300), n_resamples=499, rng=seed, workers=2)


def test_concurrent_calls_match_sequential_calls():
    jobs = [(name, seed) for seed in range(3) for name in CORE_TESTS]
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(run_parallel_test, *job) for job in jobs]
        for job, future in zip(jobs, futures, strict=True):
            assert_same_result(future.result(TIMEOUT_SECONDS), run_parallel_test(*job))


@requires_posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_child_matches_parent_results():
    expected = [run_parallel_test(name) for name in CORE_TESTS]
    with multiprocessing.get_context("fork").Pool(1) as pool:
        results = pool.map_async(run_parallel_test, CORE_TESTS).get(TIMEOUT_SECONDS)
    for pair in zip(results, expected, strict=True):
        assert_same_result(*pair)


@core_tests
@pytest.mark.parametrize("progress", [True, False, None])
def test_progress_bar_is_opt_in_outside_terminal(test, progress, capfd):
    test(*test.create_data(100), n_resamples=999, progress=progress)
    out, err = capfd.readouterr()
    assert (bool(out), bool(err)) == (False, bool(progress))


@pytest.mark.parametrize(("quiet_seconds", "is_shown"), [(0, True), (1000, False)])
def test_progress_bar_appears_after_delay_in_terminal(quiet_seconds, is_shown, capsys):
    test = CORE_TESTS["hsic"]
    with (
        mock.patch("distkern._progress.DISPLAY_DELAY_SECONDS", quiet_seconds),
        mock.patch.object(sys.stderr, "isatty", return_value=True),
    ):
        test(*test.create_data(), n_resamples=9)
    assert bool(capsys.readouterr().err) == is_shown


@pytest.mark.parametrize("progress", [True, False])
def test_screens_show_progress(progress, capfd):
    screen.pairs(CORE_TESTS["hsic"].create_data(40, width=6)[0], progress=progress)
    assert bool(capfd.readouterr().err) == progress


@core_tests
def test_insufficient_memory_raises_before_resampling(test):
    with pytest.raises(MemoryError, match="max_memory"):
        test(*test.create_data(2000), n_resamples=10**9, max_memory=1000)


PEAK_MEMORY_SCRIPT = """
def read_memory_status(name="VmHWM"):
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(name))
"""

MEMORY_INCREASE_SCRIPT = """
{setup}
before = read_memory_status()
{call}
print(read_memory_status() - before)
"""


def measure_peak_memory_increase(setup, call):
    """Returns the increase in a new process's peak memory during `call`, in bytes."""
    return int(
        *run_script(PEAK_MEMORY_SCRIPT + MEMORY_INCREASE_SCRIPT.format(setup=setup, call=call))
    )


@requires_linux
def test_memory_is_independent_of_n_resamples():
    call = "energy_distance(x[:8], y[:8], calibration='monte-carlo', n_resamples={})"
    assert measure_peak_memory_increase(call.format(300_000), call.format(5_000_000)) < 10 * 2**20


@requires_linux
def test_statistic_only_call_allocates_no_matrix():
    setup = "hsic(x, y, calibration=None)"
    call = "hsic(*big[:, :8000], calibration=None); mmd(*big[:, :4000], calibration=None)"
    assert measure_peak_memory_increase(setup, call) < 8000**2 * 2


@requires_linux
def test_float32_distances_are_not_copied_to_float64():
    setup = "v = big[0, :4000, 0].astype('f4'); d = np.subtract.outer(v, v); np.abs(d, out=d)"
    call = "energy_distance(d, groups=np.arange(4000) % 2, metric='precomputed', n_resamples=9)"
    assert measure_peak_memory_increase(setup, call) < 4000**2 * 6


ADDRESS_LIMIT_SCRIPT = """
import resource
column = np.random.default_rng(0).standard_normal(12_000_000)
limit = read_memory_status("VmSize") + 2**29
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
for call in (
    lambda: energy_distance(column[::2], column[1::2], n_resamples=9),
    lambda: energy_distance(column[:12_000], groups=np.arange(12_000) // 2, n_resamples=9),
    lambda: screen.pairs(column[:50_000].reshape(10, 5000)),
    lambda: hsic(*big[:, :12_000], n_resamples=3, calibration="monte-carlo"),
):
    try:
        print(call().n)
    except MemoryError:
        print("rejected")
"""


@requires_linux
def test_address_space_limit_reduces_max_memory():
    assert run_script(PEAK_MEMORY_SCRIPT + ADDRESS_LIMIT_SCRIPT) == ["rejected"] * 3 + ["12000"]


WITHOUT_FILE_DESCRIPTORS = """
import resource
column = np.random.default_rng(0).standard_normal(3_000_000)

def run_test():
    return energy_distance(column[::2], column[1::2], calibration=None, rng=0, progress=False)

energy_distance(x, y, calibration=None, workers=1)
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
result = run_test()
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
print(result.statistic == run_test().statistic)
"""


@requires_linux
def test_default_memory_limit_needs_no_file_descriptor():
    assert run_script(WITHOUT_FILE_DESCRIPTORS) == ["True"]


FORKED_AFFINITY = """
import os, warnings
warnings.simplefilter("ignore")
hsic(x, y)
if os.fork() == 0:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    hsic(x, y)
    print(len(os.listdir("/proc/self/task")), flush=True)
    os._exit(0)
os.wait()
"""


@requires_linux
def test_forked_child_uses_its_cpu_affinity():
    assert run_script(FORKED_AFFINITY) == ["1"]


@pytest.mark.parametrize("seconds", [0.002, 0.015])
def test_exit_during_daemon_thread_call_is_silent(seconds):
    script = f"""
import time

class SlowFinalizer:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

threading.Thread(target=hsic, args=(x, y), kwargs={{"n_resamples": 10**9}}, daemon=True).start()
np.shutdown_delay = SlowFinalizer()
time.sleep({seconds})
"""
    assert run_script(script) == []


def test_notebook_without_widgets_shows_progress_without_warning():
    script = """
import contextlib, io, sys, types
shell = types.SimpleNamespace(config={"IPKernelApp": {}})
sys.modules["IPython"] = types.SimpleNamespace(get_ipython=lambda: shell)
sys.modules["ipykernel.zmqshell"] = types.SimpleNamespace()
sys.modules["ipywidgets"] = None
with contextlib.redirect_stderr(io.StringIO()) as shown:
    hsic(x, y, progress=True)
print("preparing" in shown.getvalue(), "Warning" in shown.getvalue())
"""
    assert run_script(script) == ["True", "False"]
