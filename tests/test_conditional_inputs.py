"""`conditional_hsic` on sparse noise, few rows, reordered inputs and little memory."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from audit.conditional_confounders import simulate_dataset, simulate_field
from audit.conditional_designs import simulate_design
from distkern import screen
from distkern.independence import conditional_hsic


def is_significant(x, y, given):
    """An error of the check of fit counts as not significant."""
    try:
        result = conditional_hsic(x, y, given=given)
    except ValueError as error:
        assert "sampled too sparsely" in str(error)
        return False
    assert not any(result.determined)
    return result.pvalue <= 0.05


def compute_rejection_rate(datasets):
    return np.mean([is_significant(*blocks) for blocks in datasets])


@pytest.mark.parametrize(("fraction", "width"), [(0.1, 1), (0.02, 1), (0.1, 3)])
def test_sparse_noise_is_not_determined(fraction, width):
    def simulate(rng):
        given = rng.normal(size=(2000, width))
        y = rng.normal(size=2000) * (rng.random(2000) < fraction)
        return np.sin(2 * given[:, 0]) + y / 5, y, given

    assert compute_rejection_rate(map(simulate, map(np.random.default_rng, range(4)))) == 1


@pytest.mark.parametrize(("row_count", "width"), [(25, 3), (30, 8), (30, 40)])
def test_few_rows_have_power(row_count, width):
    def simulate(rng):
        x = rng.normal(size=row_count)
        return x, x + 0.3 * rng.normal(size=row_count), rng.normal(size=(row_count, width))

    assert compute_rejection_rate(map(simulate, map(np.random.default_rng, range(100)))) >= 0.9


@pytest.mark.parametrize("event_count", [4, 6, 10])
def test_identical_rare_events_are_significant(event_count):
    x = np.arange(200) < event_count
    givens = np.random.default_rng(0).normal(size=(40, 200, 3))
    assert compute_rejection_rate((x, x, given) for given in givens) >= 0.9


def test_independent_rare_events_keep_the_error_rate():
    def simulate(rng):
        x, y = rng.permuted(np.tile(np.arange(200) < 12, (2, 1)), axis=1)
        return x, y, rng.normal(size=(200, 2))

    assert compute_rejection_rate(map(simulate, map(np.random.default_rng, range(300)))) <= 0.05


def simulate_frame(design, rng):
    match design:
        case "square grid":
            given = np.indices((20, 20)).reshape(2, -1).T
            mean = simulate_field(given, 3, rng)
        case "balanced panel":
            site, time = np.indices((6, 60)).reshape(2, -1)
            given = {"site": site.astype(str), "time": time, "arm": site % 2 == time % 2}
            mean = rng.normal(size=6)[site] + np.sin(time / 3)
        case "daily cycle" | "interactions" | "tree":
            x, y, given = simulate_dataset(design, 400, rng, 0.1)
            return x, y, pd.DataFrame(given)
        case _:
            x, y, given = simulate_design(design, 300, rng)
            return x, y, pd.DataFrame(given)
    x, y = mean + rng.normal(size=(2, len(mean))) / 2
    return x, y, pd.DataFrame(given)


@pytest.mark.parametrize(
    "design",
    [
        *("bent", "binary", "levels", "counts", "bits", "codes", "largest", "two of fifteen"),
        *("daily cycle", "interactions", "tree", "square grid", "balanced panel"),
    ],
)
def test_order_of_rows_and_columns_changes_only_rounding(design):
    rng = np.random.default_rng(0)
    x, y, given = simulate_frame(design, rng)
    expected = conditional_hsic(x, y, given=given).pvalue
    for rows in (np.arange(len(x))[::-1], rng.permutation(len(x))):
        reordered = given.iloc[rows, ::-1].reset_index(drop=True)
        pvalue = conditional_hsic(x[rows], y[rows], given=reordered).pvalue
        assert pvalue == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("design", ["bent", "largest", "several"])
@pytest.mark.parametrize("is_screen", [False, True])
def test_memory_error_names_a_sufficient_limit(design, is_screen):
    x, y, given = simulate_design(design, 1500, np.random.default_rng(0))

    def run(max_memory):
        if is_screen:
            table = np.column_stack([x, y])
            return screen.pairs(table, given=given, test="conditional_hsic", max_memory=max_memory)
        return conditional_hsic(x, y, given=given, max_memory=max_memory)

    with pytest.raises(MemoryError, match="max_memory") as error:
        run(1 << 20)
    assert np.all(run(int(re.search(r"needs (\d+) bytes", str(error.value))[1])).pvalue > 0)


ADDRESS_SPACE_SCRIPT = """
import resource, numpy as np
from distkern.independence import conditional_hsic

rng = np.random.default_rng(0)
given = rng.normal(size=(20000, 4))
x, y = given.max(1) + 0.3 * rng.normal(size=(2, 20000))
for mebibytes in (8, 32, 64, 128, 192, 256):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (mebibytes << 20), resource.RLIM_INFINITY))
    try:
        conditional_hsic(x, y, given=given, workers=1, max_memory=1 << 40)
    except MemoryError:
        print("MemoryError")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
def test_address_space_limit_raises_memory_error():
    command = [sys.executable, "-c", ADDRESS_SPACE_SCRIPT]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert process.returncode == 0, process.stderr
    assert "MemoryError" in process.stdout
