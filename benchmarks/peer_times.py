"""The seconds that each peer takes, through its public API.

Peers are imported on use, so that a run needs only those of its rows.
"""

import subprocess
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks.distributions import Array
from benchmarks.machine import count_cores
from benchmarks.timing import measure_min_time, repeat_timer
from benchmarks.workloads import (
    COLUMNS,
    RESAMPLE_COUNT,
    generate_conditional_table,
    generate_control_and_groups,
    generate_distances_and_groups,
    generate_inputs,
    generate_table_and_target,
)

TIME_BUDGET_SECONDS = 4.0


@cache
def time_r_test(name: str, n: int, resample_count: int = RESAMPLE_COUNT) -> float:
    command = ["Rscript", str(Path(__file__).with_name("r_peers.R"))]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:

        def time_one_call() -> float:
            assert process.stdin and process.stdout
            print(name, n, COLUMNS, resample_count, file=process.stdin, flush=True)
            line = process.stdout.readline()
            if not line:
                raise RuntimeError("R stopped; are its packages energy and vegan installed?")
            return float(line)

        return repeat_timer(time_one_call, TIME_BUDGET_SECONDS)


def time_r_dcov_default(n: int) -> float:
    """Extrapolates linearly from 999 to 9,999 resamples, which dominate the time."""
    return 10 * time_r_test("dcov.test", n)


def time_r_adonis2(n: int) -> float:
    """Extrapolates linearly from two short runs, because a full run takes minutes."""
    short_seconds, long_seconds = (
        time_r_test("adonis2", n, resample_count) for resample_count in (9, 109)
    )
    return short_seconds + (long_seconds - short_seconds) * (RESAMPLE_COUNT - 9) / 100


def time_skbio_permanova(n: int) -> float:
    from skbio.stats.distance import DistanceMatrix, permanova

    distances, groups = generate_distances_and_groups(n)
    matrix = DistanceMatrix(distances)
    return measure_min_time(
        lambda: permanova(matrix, groups, permutations=RESAMPLE_COUNT, engine="numba"),
        TIME_BUDGET_SECONDS,
    )


def _run_pted(x: Array, y: Array, resample_count: int = RESAMPLE_COUNT) -> object:
    import pted

    return pted.pted(x, y, permutations=resample_count, two_tailed=False, rng=0)


def time_pted(n: int, columns: int, resample_count: int = RESAMPLE_COUNT) -> float:
    x, y = generate_inputs("energy_distance", n, columns)
    return measure_min_time(lambda: _run_pted(x, y, resample_count), TIME_BUDGET_SECONDS)


def time_pted_loop() -> float:
    control, *groups = generate_control_and_groups()
    return measure_min_time(
        lambda: [_run_pted(group, control) for group in groups], 2 * TIME_BUDGET_SECONDS
    )


def time_ball(n: int) -> float:
    import Ball

    x, y = generate_inputs("ball_divergence", n)
    return measure_min_time(
        lambda: Ball.bd_test(x, y, num_permutations=RESAMPLE_COUNT, num_thread=count_cores()),
        TIME_BUDGET_SECONDS,
    )


def time_dcor(n: int, columns: int) -> float:
    import dcor

    x, y = generate_inputs("distance_correlation", n, columns)
    method = dcor.DistanceCovarianceMethod["MERGESORT" if columns == 1 else "NAIVE"]
    # A first call may compile for longer than the time budget.
    dcor.distance_correlation(x[:50], y[:50], method=method)
    return measure_min_time(
        lambda: dcor.distance_correlation(x, y, method=method), TIME_BUDGET_SECONDS
    )


def time_dcor_rowwise(rows: int, columns: int) -> float:
    import dcor

    table, target = generate_table_and_target(rows, columns)
    # dcor expects one variable per row. The transposition is not timed.
    x = np.ascontiguousarray(table.T)
    y = np.tile(target, (columns, 1))
    dcor.rowwise(dcor.distance_correlation, x[:2], y[:2])
    return measure_min_time(
        lambda: dcor.rowwise(dcor.distance_correlation, x, y), TIME_BUDGET_SECONDS
    )


def time_lingam_gamma(n: int) -> float:
    from lingam.hsic import hsic_test_gamma

    x, y = generate_inputs("hsic", n, 1)
    return measure_min_time(lambda: hsic_test_gamma(x, y), TIME_BUDGET_SECONDS / 4)


def time_causal_learn(method: str, n: int, given: int) -> float:
    from causallearn.utils.cit import CIT

    table = generate_conditional_table(n, given)
    # A new object each time, because it caches p-values.
    return measure_min_time(
        lambda: CIT(table, method)(0, 1, range(2, 2 + given)), TIME_BUDGET_SECONDS / 4
    )
