"""Measure how many Monte Carlo resamples cost as much as one cycle: the cost model of "auto"."""

from collections.abc import Iterator
from functools import partial

from benchmarks import machine, workloads
from benchmarks.filters import create_filter_parser, matches_filters
from benchmarks.markdown import Table, format_duration, format_number, format_ratio
from benchmarks.timing import measure_min_time

SIZES = (500, 2_000, 2_003, 8_000)


def iter_cases(n: int) -> Iterator[tuple[str, str, list[tuple[int, int]]]]:
    yield "distance_covariance", "two blocks", [(n, 5)] * 2
    yield "distance_covariance", "two columns", [(n, 1)] * 2
    yield "mmd", "two groups", [(n // 2, 5), (n - n // 2, 5)]
    yield "mmd", "one group of 5%", [(n // 20, 5), (n - n // 20, 5)]
    for groups, columns in ((10, 5), (2, 1), (10, 1)):
        shapes = [((n + k) // groups, columns) for k in range(groups)]
        yield "energy_distance", f"{groups} groups, {columns} wide", shapes


def main() -> None:
    args = create_filter_parser(__doc__).parse_args()
    columns = ("Resample", "Cycle", "Resamples per cycle", "Default call", "Over the alternative")
    table = Table(f"{machine.describe_hardware()}.", "Test", "Data", "Rows", *columns)
    for n in SIZES:
        for test, data, shapes in iter_cases(n):
            if not matches_filters(f"{test} {data} {n}", args.filters):
                continue
            call = partial(workloads.create_call, test, workloads.generate_arrays(*shapes))
            resample_count = 9_999 if n == 500 else 399
            statistic_seconds = measure_min_time(call(calibration=None), 0.05)
            resample_seconds = (
                measure_min_time(call(calibration="monte-carlo", n_resamples=resample_count), 0.05)
                - statistic_seconds
            ) / resample_count
            cycle_count = -(-10_000 // n)
            cycle_seconds = (
                measure_min_time(call(calibration="cycles", n_resamples=9_999), 0.05)
                - statistic_seconds
            ) / cycle_count
            calibration = call(calibration="auto", n_resamples=9_999, stop_after=None)().calibration
            totals = [
                statistic_seconds + 9_999 * resample_seconds,
                statistic_seconds + cycle_count * cycle_seconds,
            ][:: -1 if calibration == "cycles" else 1]
            cells = (
                format_duration(resample_seconds),
                format_duration(cycle_seconds),
                format_number(cycle_seconds / resample_seconds),
                calibration,
            )
            table.add_row(f"`{test}`", data, f"{n:,}", *cells, format_ratio(totals[0] / totals[1]))


if __name__ == "__main__":
    main()
