"""Time worst-case inputs and settings, and compare each with its target."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import distkern
from benchmarks import machine, pair_costs
from benchmarks.catalog import MUTUAL
from benchmarks.filters import create_filter_parser, matches_filters
from benchmarks.markdown import Table, format_duration, format_ratio, format_status
from benchmarks.timing import measure_min_time, repeat_timer
from benchmarks.workloads import create_call, generate_inputs, generate_table_and_target

Timer = Callable[[], float]


class Comparison(NamedTuple):
    """Two timings whose ratio has a lower or an upper bound."""

    name: str
    first: Timer
    second: Timer
    min_ratio: float = 0
    max_ratio: float = float("inf")


def time_test(test: str, n: int, part_count: int = 0, **options: object) -> float:
    return measure_min_time(
        create_call(test, generate_inputs(test, n, part_count=part_count), **options)
    )


def time_with_instruction_set(name: str, timer: Timer) -> float:
    with mock.patch.dict(os.environ, DISTKERN_SIMD=name):
        return timer()


def report_blocks(filters: Sequence[str]) -> None:
    caption = "2 to 6 blocks, n = 1,000. No block should add over twice what the median one adds."
    table = Table(caption, "Call", "Blocks", "Time", "Added", "Met")
    for test in MUTUAL:
        if not matches_filters(f"blocks {test}", filters):
            continue
        totals = [time_test(test, 1_000, blocks) for blocks in range(2, 7)]
        increments = [after - before for before, after in pairwise(totals)]
        table.add_row(f"`{test}`", "2", format_duration(totals[0]), "", "")
        for blocks, (total, increment) in enumerate(
            zip(totals[1:], increments, strict=True), start=3
        ):
            is_met = increment <= 2 * statistics.median(increments)
            table.add_row(
                f"`{test}`",
                str(blocks),
                format_duration(total),
                format_duration(increment),
                format_status(is_met),
            )


def iter_comparisons() -> Iterator[Comparison]:
    for test in pair_costs.BACKEND_TESTS:
        one_worker, two_workers = (
            partial(time_test, test, 1_000, workers=workers) for workers in (1, 2)
        )
        yield Comparison(
            f"`{test}`, 1,000 rows: one worker, two workers", one_worker, two_workers, min_ratio=1.7
        )
    if {"avx2", "avx512"} <= set(distkern.instruction_sets()):
        for test in pair_costs.BACKEND_TESTS:
            n = pair_costs.get_baseline_size(test)
            timer = partial(time_test, test, n)
            avx512, avx2 = (
                partial(time_with_instruction_set, name, timer) for name in ("avx512", "avx2")
            )
            yield Comparison(f"`{test}`, {n:,} rows: AVX-512, AVX2", avx512, avx2, min_ratio=0.4)
    for n in (400, 2_000, 5_000):
        mmd, energy = (partial(time_test, test, n) for test in ("mmd", "energy_distance"))
        yield Comparison(f"N = {n:,}: `mmd`, `energy_distance`", mmd, energy, max_ratio=1.5)
    approximate, statistic_only = (
        partial(time_test, "hsic", 15_000, calibration=c) for c in ("approximate", None)
    )
    yield Comparison(
        "`hsic`, n = 15,000: approximate, statistic alone", approximate, statistic_only, max_ratio=5
    )


def report_comparisons(filters: Sequence[str]) -> None:
    caption = "Calls side by side. The ratio is the first time over the second."
    table = Table(caption, "Comparison", "First", "Second", "Ratio", "Target", "Met")
    for name, first, second, min_ratio, max_ratio in iter_comparisons():
        if matches_filters(f"comparisons {name}", filters):
            first_seconds = first()
            second_seconds = second()
            target = (
                f"at least {format_ratio(min_ratio)}"
                if min_ratio
                else f"at most {format_ratio(max_ratio)}"
            )
            is_met = min_ratio <= first_seconds / second_seconds <= max_ratio
            table.add_row(
                name,
                format_duration(first_seconds),
                format_duration(second_seconds),
                format_ratio(first_seconds / second_seconds),
                target,
                format_status(is_met),
            )


def time_import() -> float:
    script = (
        "import numpy, time; start = time.perf_counter(); "
        "import distkern; print(time.perf_counter() - start)"
    )
    # The time budget is small because it excludes the interpreter's startup.
    return repeat_timer(lambda: float(subprocess.check_output([sys.executable, "-c", script])), 0.2)


def time_all_pairs() -> float:
    table, _ = generate_table_and_target(1_000, 1_000)
    return measure_min_time(partial(distkern.screen.pairs, table, calibration=None, progress=False))


def time_default_screen() -> float:
    table, target = generate_table_and_target(500, 2_000)
    table[:, ::4] += target[:, None]
    return measure_min_time(partial(distkern.screen.columns, table, target, rng=0, progress=False))


BUDGETS = (
    ("`import distkern`, after NumPy", time_import, 0.03),
    ("`screen.pairs`: dCor of 1,000 columns of 1,000 rows, no draws", time_all_pairs, 10),
    (
        "`screen.columns`: 2,000 columns of 500 rows, a quarter dependent, default p-values",
        time_default_screen,
        30,
    ),
)


def report_budgets(filters: Sequence[str]) -> None:
    table = Table("Work with a fixed time budget.", "Work", "Time", "Target", "Met")
    for name, timer, budget in BUDGETS:
        if matches_filters(f"budgets {name}", filters):
            seconds = timer()
            table.add_row(
                name,
                format_duration(seconds),
                f"under {format_duration(budget)}",
                format_status(seconds < budget),
            )


def main() -> None:
    parser = create_filter_parser(__doc__)
    parser.epilog = "A filter may also name a table: costs, blocks, comparisons or budgets."
    filters = parser.parse_args().filters
    print(
        f"{machine.describe_hardware()}; instruction sets: "
        f"{', '.join(distkern.instruction_sets())}."
    )
    for report in (pair_costs.report_pair_costs, report_blocks, report_comparisons, report_budgets):
        report(filters)


if __name__ == "__main__":
    main()
