"""Time distkern beside the fastest peer of each call."""

import os

# These pin OpenBLAS to kernels that may be slower than the processor's own, which would slow
# the peers. It reads them as NumPy loads.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import chart, machine, peer_times, workloads
from benchmarks.catalog import EQUALITY
from benchmarks.filters import create_filter_parser, matches_filters
from benchmarks.markdown import Table, format_duration, format_ratio, format_status
from benchmarks.timing import Call, measure_min_time
from benchmarks.workloads import COLUMNS, DEFAULTS, RESAMPLE_COUNT
from distkern import screen
from distkern.equality import permanova
from distkern.independence import conditional_hsic, partial_distance_covariance

# BLAS and OpenMP threads spin for a while after their last job, which would slow the next timing.
PAUSE_SECONDS = 0.5


class Peer(NamedTuple):
    name: str
    measure_seconds: Callable[[], float]


class PeerBenchmark(NamedTuple):
    function_name: str
    size: str
    prepare: Callable[[], Call]
    peer: Peer
    target: float


def create_row(
    test: str, n: int, peer: Peer, target: float, columns: int = COLUMNS, **options: object
) -> PeerBenchmark:
    size = f"{'N' if test in EQUALITY else 'n'} = {n:,}"
    if columns != COLUMNS:
        size += ", one column" if columns == 1 else f", {columns:,} columns"
    if test != "distance_correlation":
        size += f", {options.get('calibration', f'{RESAMPLE_COUNT} draws')}".replace(
            "auto", "defaults"
        )
    return PeerBenchmark(
        test,
        size,
        lambda: workloads.create_call(test, workloads.generate_inputs(test, n, columns), **options),
        peer,
        target,
    )


def prepare_column_screen(row_count: int, columns: int) -> Call:
    table, target = workloads.generate_table_and_target(row_count, columns)
    return partial(screen.columns, table, target, calibration=None, progress=False)


def prepare_group_screen() -> Call:
    data, groups = workloads.pool_samples(workloads.generate_control_and_groups())
    # Only the last resample can reach `stop_after` exceedances, so no test stops early.
    return partial(
        screen.groups, data, groups, control=0, **workloads.build_options(stop_after=RESAMPLE_COUNT)
    )


def create_r_energy_peer(n: int) -> Peer:
    return Peer("R `dcov.test`", partial(peer_times.time_r_test, "dcov.test", n))


def create_conditional_row(method: str, n: int, given: int, target: float) -> PeerBenchmark:
    def prepare() -> Call:
        table = workloads.generate_conditional_table(n, given)
        return partial(conditional_hsic, table[:, 0], table[:, 1], given=table[:, 2:])

    seconds = partial(peer_times.time_causal_learn, method.lower(), n, given)
    size = f"n = {n:,}, {given} given, against {method}"
    return PeerBenchmark(
        "conditional_hsic", size, prepare, Peer(f"causal-learn {method}", seconds), target
    )


def prepare_partial_covariance(n: int) -> Call:
    x, y, z = workloads.generate_arrays(*[(n, COLUMNS)] * 3)
    options = workloads.build_options(calibration="auto")
    return partial(partial_distance_covariance, x, y, given=z, **options)


def prepare_permanova(n: int, covariates: int) -> Call:
    distances, groups = workloads.generate_distances_and_groups(n)
    given = np.random.default_rng(1).standard_normal((n, covariates))
    options = workloads.build_options(calibration="auto", metric="precomputed")
    return partial(permanova, distances, groups=groups, given=given, **options)


def iter_benchmarks() -> Iterator[PeerBenchmark]:
    for test, n, target in (
        ("distance_covariance", 1_000, 400),
        ("distance_covariance", 1_009, 400),
        ("distance_covariance", 4_000, 3_000),
        # The peers that offer HSIC take over ten times as long as dcov.test, a stricter baseline.
        ("hsic", 1_000, 300),
    ):
        peer = Peer("R `dcov.test`", partial(peer_times.time_r_dcov_default, n))
        yield create_row(test, n, peer, target, **DEFAULTS)
    peer = Peer("pted", partial(peer_times.time_pted, 8_000, COLUMNS, 9_999))
    yield create_row("energy_distance", 8_000, peer, 150, **DEFAULTS)
    for n, target in ((100, 2), (300, 4), (1_000, 10)):
        peer = Peer("lingam", partial(peer_times.time_lingam_gamma, n))
        yield create_row("hsic", n, peer, target, 1, calibration="approximate")
    for n, target in ((25, 3), (200, 12), (4_000, 25)):
        yield create_row("distance_covariance", n, create_r_energy_peer(n), target)
    for n, columns, target in (
        (50, COLUMNS, 3),
        (400, COLUMNS, 6),
        (2_000, COLUMNS, 7),
        (5_000, COLUMNS, 12),
        (2_000, 1_000, 15),
    ):
        peer = Peer("pted", partial(peer_times.time_pted, n, columns))
        yield create_row("energy_distance", n, peer, target, columns)
    for n, target in ((400, 250), (2_000, 350)):
        yield create_row(
            "ball_divergence", n, Peer("Ball", partial(peer_times.time_ball, n)), target
        )
    for n, columns, target in ((1_000_000, 1, 12), (5_000, COLUMNS, 50)):
        peer = Peer("dcor", partial(peer_times.time_dcor, n, columns))
        yield create_row("distance_correlation", n, peer, target, columns)
    for given, target in ((1, 2), (4, 1)):
        yield create_conditional_row("KCI", 2_000, given, 300)
        yield from (create_conditional_row("RCIT", n, given, target) for n in (500, 2_000, 20_000))
    peer = Peer("R `pdcov.test`", partial(peer_times.time_r_test, "pdcov.test", 1_000))
    size = f"n = 1,000, {RESAMPLE_COUNT} draws"
    yield PeerBenchmark(
        "partial_distance_covariance", size, partial(prepare_partial_covariance, 1_000), peer, 1_000
    )
    size = f"N = 2,000, precomputed, {RESAMPLE_COUNT} draws"
    peer = Peer("scikit-bio", partial(peer_times.time_skbio_permanova, 2_000))
    yield PeerBenchmark("permanova", size, partial(prepare_permanova, 2_000, 0), peer, 5)
    peer = Peer("vegan `adonis2`", partial(peer_times.time_r_adonis2, 2_000))
    size += ", two covariates"
    yield PeerBenchmark("permanova", size, partial(prepare_permanova, 2_000, 2), peer, 1_000)
    shape = (1_000, 2_000)
    peer = Peer("`dcor.rowwise`", partial(peer_times.time_dcor_rowwise, *shape))
    size = "1,000 rows, 2,000 columns, no draws"
    yield PeerBenchmark("screen.columns", size, partial(prepare_column_screen, *shape), peer, 30)
    peer = Peer("pted in a loop", peer_times.time_pted_loop)
    yield PeerBenchmark(
        "screen.groups", "50 groups of 300 against 2,000", prepare_group_screen, peer, 10
    )


def warm_up_allocator() -> None:
    """Free one large block, as any long-running process has.

    Until then glibc returns medium-sized arrays to the system after each call, and the page faults
    double pted's time on small samples.
    """
    bytearray(30 * 2**20)


def main() -> None:
    parser = create_filter_parser(__doc__)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--ours-only", action="store_true", help="skip the peers")
    mode.add_argument("--chart", type=Path, metavar="PATH", help="write the ratios as a PNG")
    args = parser.parse_args()

    warm_up_allocator()
    caption = f"{machine.describe_hardware()}; whole calls, warm, best of several."
    comparison = () if args.ours_only else ("Peer", "Its time", "Ratio", "Target", "Met")
    table = Table(caption, "Call", "Size", "distkern", *comparison)
    bars = []
    for row in iter_benchmarks():
        name = f"{row.function_name}, {row.size}"
        if not matches_filters(name, args.filters):
            continue
        distkern_seconds = measure_min_time(row.prepare(), time_budget=2)
        cells = [f"`{row.function_name}`", row.size, format_duration(distkern_seconds)]
        if not args.ours_only:
            peer_seconds = row.peer.measure_seconds()
            time.sleep(PAUSE_SECONDS)
            ratio = peer_seconds / distkern_seconds
            cells += [
                row.peer.name,
                format_duration(peer_seconds),
                format_ratio(ratio),
                format_ratio(row.target),
            ]
            cells.append(format_status(ratio >= row.target))
            bars.append(chart.Bar(f"{name} ({row.peer.name.replace('`', '')})", ratio))
        table.add_row(*cells)
    if args.chart and bars:
        chart.save_chart(
            bars, f"Speed-up over the fastest peer: {machine.describe_hardware()}", args.chart
        )


if __name__ == "__main__":
    main()
