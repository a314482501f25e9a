"""Time every function with every option, at sizes that nothing was tuned for."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from math import comb, factorial, log10

from benchmarks import machine, workloads
from benchmarks.catalog import EQUALITY, MUTUAL, TESTS
from benchmarks.filters import create_filter_parser, matches_filters
from benchmarks.markdown import Table, format_duration, format_ratio
from benchmarks.memory import format_mebibytes, measure_peak_and_time, run_in_new_process
from benchmarks.timing import Call, measure_time, repeat_timer
from benchmarks.variants import (
    APPROXIMATE,
    CONDITIONAL,
    DEFAULTS,
    MONTE_CARLO,
    RESAMPLE_COUNT,
    SCREENS,
    SERIAL,
    SINGLE_TESTS,
    STATISTIC_ONLY,
    BenchmarkTarget,
    Variant,
    with_clusters,
    with_one_column,
)

# 761 is a prime, whose transforms are padded, and 2,310 has every small factor.
SIZES = (67, 761, 2_310)
# A screen runs three tests, so its large size has a third of the pairs.
SCREEN_SIZES = (67, 761, 1_320)
# The smaller n of the growth table, for quadratic and for nearly linear algorithms.
GROWTH_START_SIZES = (660, 26_400)
# Hundreds of cells, and only gaps of 2x or more matter.
TIME_BUDGET_SECONDS = 0.06


@dataclass(frozen=True)
class Sweep:
    filters: tuple[str, ...]
    one_thread: bool

    @property
    def workers(self) -> int | None:
        return 1 if self.one_thread else None

    @property
    def clock(self) -> Callable[[], float]:
        return time.process_time if self.one_thread else time.perf_counter

    def time_call(self, call: Call) -> float:
        # Even a slow call is timed twice, because the first run includes page faults.
        timer = partial(measure_time, call, self.clock)
        return min(timer(), repeat_timer(timer, TIME_BUDGET_SECONDS))

    def report_variants(self, targets: Sequence[BenchmarkTarget], sizes: Sequence[int]) -> None:
        @cache
        def time_variant(target: BenchmarkTarget, variant: Variant) -> list[float]:
            return [self.time_call(target.create_call(variant, n, self.workers)) for n in sizes]

        rows = []
        for target in targets:
            for variant in target.iter_variants():
                if matches_filters(f"variants {target.name} {variant.name}", self.filters):
                    base = variant.baseline or variant
                    pairs = zip(
                        time_variant(target, variant), time_variant(target, base), strict=True
                    )
                    ratios = [(timing, timing / baseline) for timing, baseline in pairs]
                    cells = [
                        f"{format_duration(timing)} ({format_ratio(ratio)})"
                        for timing, ratio in ratios
                    ]
                    worst = max(ratio for _, ratio in ratios)
                    rows.append((worst, [target.name, variant.name, base.name, *cells]))
        caption = (
            "Each variant's time, and its ratio to its baseline; worst first. "
            f"A plain call has five columns, and {RESAMPLE_COUNT} Monte Carlo resamples if it uses "
            "any."
        )
        table = Table(caption, "Call", "Variant", "Against", *(f"n = {n:,}" for n in sizes))
        for _, cells in sorted(rows, reverse=True):
            table.add_row(*cells)

    def report_exact(self) -> None:
        caption = "Exact calibration against as many Monte Carlo resamples."
        table = Table(caption, "Call", "n", "Permutations", "Exact", "Monte Carlo", "Ratio")
        for test in TESTS:
            if matches_filters(f"exact {test}", self.filters):
                n, permutation_count = get_enumerable_size(test)
                call = partial(
                    workloads.create_call,
                    test,
                    workloads.generate_inputs(test, n),
                    n_resamples=permutation_count,
                )
                exact, monte_carlo = (
                    self.time_call(call(calibration=calibration, workers=self.workers))
                    for calibration in ("exact", "monte-carlo")
                )
                timings = (
                    format_duration(exact),
                    format_duration(monte_carlo),
                    format_ratio(exact / monte_carlo),
                )
                table.add_row(f"`{test}`", str(n), f"{permutation_count:,}", *timings)

    def report_growth(self) -> None:
        caption = "Time and peak memory at n and 10 n. Quadratic growth has the exponent 2."
        table = Table(caption, "Call", "Variant", "n", "Time", "Exponent", "Memory")
        for target in SINGLE_TESTS:
            for index, (variant, n) in enumerate(iter_growth_variants(target)):
                if matches_filters(f"growth {target.name} {variant.name}", self.filters):
                    (small_peak, small_seconds), (large_peak, large_seconds) = (
                        run_in_new_process(self.measure_variant, target, index, size)
                        for size in (n, 10 * n)
                    )
                    timing = (
                        f"{format_duration(small_seconds)} to {format_duration(large_seconds)}",
                        f"{log10(large_seconds / small_seconds):.2f}",
                    )
                    memory = f"{format_mebibytes(small_peak)} to {format_mebibytes(large_peak)}"
                    table.add_row(target.name, variant.name, f"{n:,}", *timing, memory)

    def measure_variant(self, target: BenchmarkTarget, index: int, n: int) -> tuple[int, float]:
        """The peak memory and the time of the variant at `index` in `iter_growth_variants`."""
        variant, _ = list(iter_growth_variants(target))[index]
        # A small call loads the code pages, which would otherwise count toward the peak.
        target.create_call(variant, SIZES[0], self.workers)()
        call = target.create_call(variant, n, self.workers)
        peak, seconds = measure_peak_and_time(lambda: call)
        return peak, self.time_call(call) if seconds < TIME_BUDGET_SECONDS else min(
            seconds, measure_time(call, self.clock)
        )


def get_enumerable_size(test: str) -> tuple[int, int]:
    """A row count whose permutations can be enumerated, and the number of permutations."""
    if test in EQUALITY:
        return 19, comb(19, 9)
    return (6, factorial(6) ** 2) if test in MUTUAL else (8, factorial(8))


def iter_growth_variants(target: BenchmarkTarget) -> Iterator[tuple[Variant, int]]:
    """The variants whose complexity may differ, each with the size from which it grows."""
    quadratic, linear = GROWTH_START_SIZES
    if target.test == CONDITIONAL:
        yield from ((with_one_column(MONTE_CARLO), linear), (DEFAULTS, linear // 4))
        return
    variants = (
        MONTE_CARLO,
        STATISTIC_ONLY,
        APPROXIMATE,
        DEFAULTS,
        SERIAL,
        with_one_column(SERIAL),
        with_clusters(STATISTIC_ONLY, 3),
    )
    names = {variant.name for variant in variants}
    yield from ((variant, quadratic) for variant in target.iter_variants() if variant.name in names)
    if target.test in ("distance_covariance", "energy_distance"):
        yield from ((with_one_column(variant), linear) for variant in (MONTE_CARLO, APPROXIMATE))


def main() -> None:
    parser = create_filter_parser(__doc__)
    parser.epilog = "A filter may also name a table: variants, exact or growth."
    parser.add_argument(
        "--one-thread",
        action="store_true",
        help="give the processor time of one worker, which other load hardly changes",
    )
    args = parser.parse_args()
    sweep = Sweep(tuple(args.filters), args.one_thread)
    print(f"{machine.describe_hardware()}.", flush=True)
    sweep.report_variants(SINGLE_TESTS, SIZES)
    sweep.report_variants(SCREENS, SCREEN_SIZES)
    sweep.report_exact()
    sweep.report_growth()


if __name__ == "__main__":
    main()
