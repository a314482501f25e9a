"""What a p-value, a further block or an option costs, as a multiple of the call without it."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import machine, workloads
from benchmarks.filters import create_filter_parser, matches_filters
from benchmarks.markdown import Table, format_duration, format_ratio, format_status
from benchmarks.timing import measure_min_time
from benchmarks.workloads import DEFAULTS

STATISTIC_ONLY: dict[str, object] = {"calibration": None}


class OverheadBenchmark(NamedTuple):
    description: str
    test: str
    n: int
    options: dict[str, object]
    baseline_options: dict[str, object]
    max_ratio: float
    # The number of groups or blocks, in the measured call and in the baseline.
    part_count: tuple[int, int] = (2, 2)


def iter_benchmarks() -> Iterator[OverheadBenchmark]:
    for n in (20_000, 20_011):
        for test in ("distance_covariance", "hsic"):
            yield OverheadBenchmark("The default p-value", test, n, DEFAULTS, STATISTIC_ONLY, 6)
        for test in ("energy_distance", "mmd"):
            yield OverheadBenchmark("The default p-value", test, n, DEFAULTS, STATISTIC_ONLY, 8)
    yield OverheadBenchmark(
        "The same, ten groups", "energy_distance", 20_000, DEFAULTS, STATISTIC_ONLY, 8, (10, 10)
    )
    for n in (1_000, 6_000):
        for test in ("dhsic", "distance_multivariance"):
            yield OverheadBenchmark("A third block, 999 draws", test, n, {}, {}, 2, (3, 2))
    for n in (200, 4_000):
        for test in ("hsic", "mmd"):
            adaptive = DEFAULTS | {"bandwidth": "adaptive"}
            yield OverheadBenchmark("An adaptive bandwidth", test, n, adaptive, DEFAULTS, 6)
    for test in ("distance_covariance", "hsic", "energy_distance", "mmd"):
        interval = STATISTIC_ONLY | {"confidence_level": 0.95}
        yield OverheadBenchmark(
            "An interval, without draws", test, 4_000, interval, STATISTIC_ONLY, 2
        )


def main() -> None:
    filters = create_filter_parser(__doc__).parse_args().filters
    caption = f"{machine.describe_hardware()}; whole calls, warm, best of several."
    table = Table(caption, "Cost of", "Call", "Rows", "Without", "With", "Ratio", "Target", "Met")
    for row in iter_benchmarks():
        if matches_filters(f"{row.description} {row.test} {row.n}", filters):
            seconds, baseline_seconds = (
                measure_min_time(
                    workloads.create_call(
                        row.test,
                        workloads.generate_inputs(row.test, row.n, part_count=part_count),
                        **options,
                    )
                )
                for part_count, options in zip(
                    row.part_count, (row.options, row.baseline_options), strict=True
                )
            )
            cells = (
                format_duration(baseline_seconds),
                format_duration(seconds),
                format_ratio(seconds / baseline_seconds),
                format_ratio(row.max_ratio),
            )
            table.add_row(
                row.description,
                f"`{row.test}`",
                f"{row.n:,}",
                *cells,
                format_status(seconds <= row.max_ratio * baseline_seconds),
            )


if __name__ == "__main__":
    main()
