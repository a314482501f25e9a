"""What `clusters` and `serial` cost, as multiples of the plain statistic's time."""

from functools import partial

import numpy as np

from benchmarks import workloads
from benchmarks.catalog import EQUALITY, get_test_function
from benchmarks.markdown import Table
from benchmarks.timing import measure_min_time

TIME_BUDGET_SECONDS = 0.3
# Test, rows, columns, and rows per cluster (CLUSTERS) or `max_lag` (SERIES).
CLUSTERS = [
    *((test, 8000, 5, 200) for test in ("distance_covariance", "hsic", "energy_distance", "mmd")),
    ("energy_distance", 8000, 5, 20),
    ("energy_distance", 8000, 5, 4),
    ("energy_distance", 200_000, 1, 5000),
]
SERIES = [
    *(("distance_covariance", n, 5, 0) for n in (1000, 4000, 4001)),
    ("distance_covariance", 4000, 5, 20),
    ("hsic", 4000, 5, 0),
    ("distance_covariance", 4000, 1, 0),
]


def _measure_designs(test: str, n: int, columns: int, *designs: dict[str, object]) -> list[str]:
    data = workloads.generate_inputs(test, n, columns)
    options = workloads.build_options()
    if test in EQUALITY:
        pooled, options["groups"] = workloads.pool_samples(data)
        data = [pooled]
    call = partial(get_test_function(test), *data, **options)
    statistic_seconds = measure_min_time(partial(call, calibration=None), TIME_BUDGET_SECONDS)
    ratios = (
        measure_min_time(partial(call, **design), TIME_BUDGET_SECONDS) / statistic_seconds
        for design in designs
    )
    return [
        f"`{test}`",
        f"{n:,} x {columns}",
        f"{1e3 * statistic_seconds:.3g} ms",
        *map("{:.2f}".format, ratios),
    ]


def main() -> None:
    headings = "Test", "Rows x columns", "Plain statistic"
    caption = "**Clusters.** The time of the clusters' statistic, and of the default call."
    table = Table(caption, "Rows a cluster", *headings, "Statistic", "With its p-value")
    for test, n, columns, size in CLUSTERS:
        design: dict[str, object] = {"clusters": np.arange(n) // size}
        table.add_row(
            f"{size:,}", *_measure_designs(test, n, columns, design | {"calibration": None}, design)
        )
    table = Table("**Series.** The time of the whole test.", "`max_lag`", *headings, "`serial`")
    for test, n, columns, lag in SERIES:
        table.add_row(
            str(lag), *_measure_designs(test, n, columns, {"serial": True, "max_lag": lag})
        )


if __name__ == "__main__":
    main()
