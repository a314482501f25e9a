"""Time a prepared reference beside NumPy's distances, and screens beside one pooled statistic.

The row "drift" first prepares 50,000 rows, which takes some seconds.
"""

import pickle
from functools import partial

import numpy as np

from benchmarks import machine
from benchmarks.distributions import Array
from benchmarks.filters import create_filter_parser, matches_filters
from benchmarks.markdown import Table, format_duration, format_ratio
from benchmarks.timing import measure_min_time, measure_time
from distkern import equality, screen

ROWS = 50_000
WIDTH = 384
CONTROL = 10_000
GROUPS = 48
COLUMNS = 50


def compute_numpy_distances(batch: Array, rows: Array, squared_norms: Array) -> Array:
    """By one matrix product, given the squared norms of `rows`."""
    table: Array = -2 * batch @ rows.T
    table += squared_norms
    table += np.einsum("ij,ij->i", batch, batch)[:, None]
    np.sqrt(np.maximum(table, 0, out=table), out=table)
    return table


def report_drift(time_budget: float) -> None:
    rng = np.random.default_rng(0)
    references = []
    rows = rng.standard_normal((ROWS, WIDTH))
    prepare_seconds = measure_time(
        lambda: references.append(equality.Reference(rows, progress=False))
    )
    unpickle_seconds = measure_min_time(
        partial(pickle.loads, pickle.dumps(references[0])), time_budget
    )
    report = Table(f"{machine.describe_hardware()}.", "Reference", "Preparing", "Unpickling")
    report.add_row(
        f"{ROWS:,} rows of {WIDTH} columns",
        format_duration(prepare_seconds),
        format_duration(unpickle_seconds),
    )
    report = Table(
        "Tests against that reference.",
        "Batch",
        "Resamples",
        "`test`",
        "NumPy's distances",
        "Over NumPy",
    )
    squared_norms = np.einsum("ij,ij->i", rows, rows)
    for size, resample_count in [(200, 999), (200, 0), (20, 999)]:
        batch = rng.standard_normal((size, WIDTH))
        test = partial(references[0].test, batch, rng=0, progress=False)
        test = (
            partial(test, n_resamples=resample_count)
            if resample_count
            else partial(test, calibration=None)
        )
        distkern_seconds = measure_min_time(test, time_budget)
        numpy_seconds = measure_min_time(
            partial(compute_numpy_distances, batch, rows, squared_norms), time_budget
        )
        report.add_row(
            f"{size}",
            f"{resample_count}",
            format_duration(distkern_seconds),
            format_duration(numpy_seconds),
            format_ratio(distkern_seconds / numpy_seconds),
        )


def report_screens(filters: list[str], time_budget: float) -> None:
    caption = (
        f"{GROUPS} groups against {CONTROL:,} rows of {COLUMNS} columns. "
        f"{machine.describe_hardware()}."
    )
    headings = ("Pooled statistic", "No resamples", "Over pooled", "Defaults", "Over pooled")
    report = Table(caption, "Rows a group", "Against", *headings)
    for name, sizes, control in [
        ("100", [100] * GROUPS, 0),
        ("1 to 20", 1 + np.arange(GROUPS) % 20, 0),
        ("100", [100] * GROUPS, screen.REST),
    ]:
        control_name = "`REST`" if control is screen.REST else "The control"
        if not matches_filters(f"screen {name} {control_name}", filters):
            continue
        groups = np.repeat(np.arange(GROUPS + 1), np.r_[CONTROL, sizes])
        data = np.random.default_rng(0).standard_normal((len(groups), COLUMNS))
        single = partial(equality.energy_distance, data, groups=groups, calibration=None)
        run = partial(screen.groups, data, groups, control=control, rng=0, progress=False)
        pooled = measure_min_time(single, time_budget)
        cells = []
        for call in (partial(run, calibration=None), run):
            distkern_seconds = measure_min_time(call, time_budget)
            cells += [format_duration(distkern_seconds), format_ratio(distkern_seconds / pooled)]
        report.add_row(name, control_name, format_duration(pooled), *cells)


def main() -> None:
    parser = create_filter_parser(__doc__)
    parser.add_argument(
        "--time-budget", type=float, default=2.0, help="seconds to spend on a timing"
    )
    args = parser.parse_args()
    if matches_filters("drift", args.filters):
        report_drift(args.time_budget)
    report_screens(args.filters, args.time_budget)


if __name__ == "__main__":
    main()
