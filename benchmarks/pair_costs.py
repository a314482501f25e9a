"""The time per pair and resample on worst-case inputs, relative to each test's baseline."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from math import comb
from typing import NamedTuple

from benchmarks.catalog import EQUALITY, MUTUAL, TESTS
from benchmarks.distributions import Array
from benchmarks.filters import matches_filters
from benchmarks.markdown import Table, format_duration, format_ratio, format_status
from benchmarks.timing import measure_min_time
from benchmarks.workloads import (
    COLUMNS,
    RESAMPLE_COUNT,
    create_call,
    generate_arrays,
    generate_inputs,
)

SIZES = (500, 512, 1_023, 1_024, 2_048, 3_001, 4_096, 8_192, 10_000)
# One test for each backend. The other tests differ only in their preparation.
BACKEND_TESTS = (
    "distance_covariance",
    "distance_multivariance",
    "energy_distance",
    "ball_divergence",
)
MAX_RATIO = 2
# Rough costs of the fallbacks for many groups, relative to one pair in the two-group backend.
GATHERED_PAIR_COST = 64
SCALAR_SCAN_COST = 16


class Case(NamedTuple):
    name: str
    data: Callable[[], list[Array]]
    resample_count: int = RESAMPLE_COUNT
    expected_ratio: float = 1


def get_baseline_size(test: str) -> int:
    return 2_000 if test in EQUALITY else 1_000


def generate_with_outlier(test: str, n: int) -> list[Array]:
    data = generate_inputs(test, n)
    for part in data[:1] if test in EQUALITY else data:
        part[0, 0] = 1e11
    return data


def generate_strong_effect(test: str, n: int) -> list[Array]:
    first, *others = generate_inputs(test, n)
    if test in EQUALITY:
        return [first, *(sample + 3 for sample in others)]
    return [first, *(first[:, : block.shape[1]] + 0.1 * block for block in others)]


def estimate_min_cost_ratio(test: str, groups: int) -> float:
    """The cheapest method's cost: a two-group pass for all groups but one, or a fallback.

    Energy can gather just the pairs inside groups; ball divergence can scan one resample at a time.
    """
    fallback = GATHERED_PAIR_COST / groups if test == "energy_distance" else SCALAR_SCAN_COST
    return max(1, min(groups - 1, fallback))


def iter_cases(test: str) -> Iterator[Case]:
    n = get_baseline_size(test)
    if test in BACKEND_TESTS:
        for size in SIZES:
            resample_count = (
                RESAMPLE_COUNT // 2 if test in MUTUAL and size > 5_000 else RESAMPLE_COUNT
            )
            yield Case(f"{size:,} rows", partial(generate_inputs, test, size), resample_count)
    for distribution in ("Cauchy", "binary"):
        yield Case(distribution, partial(generate_inputs, test, n, distribution=distribution))
    yield Case("one huge outlier", partial(generate_with_outlier, test, n))
    yield Case("strong effect", partial(generate_strong_effect, test, n))
    if test in EQUALITY:
        yield Case(
            "20 rows against 5,000", partial(generate_arrays, (20, COLUMNS), (5_000, COLUMNS))
        )
    if test in EQUALITY and test != "mmd":
        for groups in (3, 10, 100):
            data = partial(generate_inputs, test, n, part_count=groups)
            yield Case(
                f"{groups} groups", data, expected_ratio=estimate_min_cost_ratio(test, groups)
            )


def measure_pair_cost(test: str, data: list[Array], resample_count: int) -> float:
    n = sum(map(len, data)) if test in EQUALITY else len(data[0])
    return measure_min_time(create_call(test, data, n_resamples=resample_count)) / (
        comb(n, 2) * resample_count
    )


@cache
def measure_baseline_cost(test: str) -> float:
    return measure_pair_cost(test, generate_inputs(test, get_baseline_size(test)), RESAMPLE_COUNT)


def report_pair_costs(filters: Sequence[str]) -> None:
    caption = (
        "Time per pair and resample against the baseline: normal data, n = 1,000 or two groups of "
        "1,000. The limit for more groups is twice the estimated cost of the best method there."
    )
    table = Table(
        caption, "Call", "Case", "Resamples", "Per pair and resample", "Ratio", "Limit", "Met"
    )
    for test in TESTS:
        for case in iter_cases(test):
            if matches_filters(f"pair costs {test} {case.name}", filters):
                cost = measure_pair_cost(test, case.data(), case.resample_count)
                ratio = cost / measure_baseline_cost(test)
                limit = MAX_RATIO * case.expected_ratio
                cells = (format_ratio(ratio), format_ratio(limit), format_status(ratio <= limit))
                table.add_row(
                    f"`{test}`", case.name, str(case.resample_count), format_duration(cost), *cells
                )
