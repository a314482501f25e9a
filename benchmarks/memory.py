"""Measure the peak memory of large calls, each in a fresh process (Linux only)."""

import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import machine, workloads
from benchmarks.catalog import EQUALITY, PAIRWISE, TESTS
from benchmarks.filters import create_filter_parser, matches_filters
from benchmarks.markdown import Table, format_duration, format_ratio, format_status
from benchmarks.timing import Call, measure_time

GIB = 2**30
RESAMPLE_COUNT = 199
ROW_COUNT = 20_000
MAX_SLOWDOWN = 2


class MemoryBenchmark(NamedTuple):
    test: str
    case: str
    prepare: Callable[[], Call]
    excluded_bytes: int = 0
    unlimited: Callable[[], Call] | None = None


def prepare_monte_carlo(test: str, n: int, **options: object) -> Call:
    return workloads.create_call(
        test, workloads.generate_inputs(test, n), n_resamples=RESAMPLE_COUNT, **options
    )


def prepare_default(test: str, n: int) -> Call:
    return workloads.create_call(test, workloads.generate_inputs(test, n), **workloads.DEFAULTS)


def prepare_wide_mmd() -> Call:
    return workloads.create_call(
        "mmd", workloads.generate_arrays((7_000, 79), (93_000, 79)), calibration=None
    )


def prepare_precomputed() -> Call:
    points, groups = workloads.pool_samples(workloads.generate_inputs("energy_distance", ROW_COUNT))
    columns = np.ascontiguousarray(points.T)
    distances = np.empty((ROW_COUNT, ROW_COUNT), dtype=np.float32)
    # Row by row, so that no temporary array determines the peak memory.
    for row, point in zip(distances, points, strict=True):
        row[:] = np.linalg.norm(columns - point[:, None], axis=0)
    return workloads.create_call(
        "energy_distance",
        [distances],
        groups=groups,
        metric="precomputed",
        n_resamples=RESAMPLE_COUNT,
    )


def iter_benchmarks() -> Iterator[MemoryBenchmark]:
    yield MemoryBenchmark(
        "mmd", "7,000 against 93,000 rows of 79 columns, no draws", prepare_wide_mmd
    )
    # At this size even one float32 matrix is over the limit.
    for test in TESTS:
        yield MemoryBenchmark(
            test,
            f"{ROW_COUNT:,} rows, no draws",
            partial(prepare_monte_carlo, test, ROW_COUNT, calibration=None),
        )
    for test in PAIRWISE:
        yield MemoryBenchmark(
            test, "n = 100,000, defaults", partial(prepare_default, test, 100_000)
        )
    for test in EQUALITY:
        yield MemoryBenchmark(
            test, f"N = 50,000, {RESAMPLE_COUNT} draws", partial(prepare_monte_carlo, test, 50_000)
        )
    for test in PAIRWISE:
        unlimited = partial(prepare_monte_carlo, test, ROW_COUNT)
        case = f"n = {ROW_COUNT:,}, {RESAMPLE_COUNT} draws, `max_memory=2**30`"
        yield MemoryBenchmark(test, case, partial(unlimited, max_memory=GIB), unlimited=unlimited)
    case = f"N = {ROW_COUNT:,}, {RESAMPLE_COUNT} draws, precomputed float32 (peak above the matrix)"
    yield MemoryBenchmark(
        "energy_distance", case, prepare_precomputed, excluded_bytes=4 * ROW_COUNT * ROW_COUNT
    )


def read_status_bytes(field: str) -> int:
    # Not getrusage: its peak starts from the parent's.
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def measure_peak_and_time(prepare: Callable[[], Call]) -> tuple[int, float]:
    # Resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    baseline_bytes = read_status_bytes("VmRSS")
    seconds = measure_time(prepare())
    return read_status_bytes("VmHWM") - baseline_bytes, seconds


def run_in_new_process(
    measure: Callable[..., tuple[int, float]], *args: object
) -> tuple[int, float]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.variants"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(measure, *args).result()


def format_mebibytes(size: int) -> str:
    return f"{size / 2**20:,.{int(size < 10 * 2**20)}f} MiB"


def main() -> None:
    filters = create_filter_parser(__doc__).parse_args().filters
    caption = (
        f"{machine.describe_hardware()}; peak resident memory above the interpreter's, input "
        "included."
    )
    table = Table(caption, "Call", "Case", "Peak", "Time", "Target", "Met")
    for row in iter_benchmarks():
        if not matches_filters(f"{row.test} {row.case}", filters):
            continue
        peak, seconds = run_in_new_process(measure_peak_and_time, row.prepare)
        peak -= row.excluded_bytes
        time = format_duration(seconds)
        target = "under 1 GiB"
        is_met = peak < GIB
        if row.unlimited:
            unlimited_peak, unlimited_seconds = run_in_new_process(
                measure_peak_and_time, row.unlimited
            )
            slowdown = seconds / unlimited_seconds
            time += f", {format_ratio(slowdown)} the unlimited call"
            time += f" ({format_mebibytes(unlimited_peak)})"
            target += f", at most {format_ratio(MAX_SLOWDOWN)}"
            is_met &= slowdown <= MAX_SLOWDOWN
        table.add_row(
            f"`{row.test}`", row.case, format_mebibytes(peak), time, target, format_status(is_met)
        )


if __name__ == "__main__":
    main()
