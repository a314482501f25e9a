"""Time screens of columns: a gene table beside SciPy's Mann-Whitney, and p-values of dCov.

The row "atlas" also measures peak memory (Linux only), and runs only when it is named.
"""

import multiprocessing
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse, stats

from benchmarks import machine, workloads
from benchmarks.distributions import Array
from benchmarks.filters import create_filter_parser, matches_filters
from benchmarks.markdown import Table, format_duration, format_ratio
from benchmarks.timing import Call, measure_min_time, measure_time
from distkern import screen

CELLS = 10_000
GENES = 3_000
ATLAS = 100_000, 20_000
DEFAULT = "Two equal groups"
MIB = 2**20
screen_columns = partial(screen.columns, rng=0, progress=False)


def record_screen(results: list[Any], table: Any, **keywords: Any) -> None:
    results.append(screen_columns(table, **keywords))


def simulate_gene_table(is_upregulated: Array, genes: int, density: float | None = None) -> Any:
    """CSR log(1 + count / size), with a log-normal size a cell. Counts are Poisson with rates
    exp(N(-2.3, 1)), scaled to any `density`, and a quarter are 1.5 times higher in the cells
    where `is_upregulated` is set.
    """
    rng = np.random.default_rng(0)
    n = len(is_upregulated)
    rates = np.exp(rng.normal(-2.3, 1, genes))
    sizes = rng.lognormal(0, 0.3, n)
    fold_changes = np.where(np.arange(genes) % 4 == 0, 1.5, 1)
    for _ in range(50 if density else 0):
        nonzero_fractions = -np.expm1(-np.array([rates, rates * fold_changes]))
        rates *= density / (
            nonzero_fractions.mean(axis=1) @ [1 - is_upregulated.mean(), is_upregulated.mean()]
        )
    # Entries are written in place, a cell at a time, so that no temporary determines peak memory.
    capacity = int(1.02 * n * -np.expm1(-fold_changes * rates).sum())
    values = np.empty(capacity, np.float32)
    indices = np.empty(capacity, np.int32)
    indptr = [0]
    for cell in range(n):
        cell_rates = rates * fold_changes if is_upregulated[cell] else rates
        first_arrivals = rng.standard_exponential(genes, np.float32)
        # A non-zero Poisson count is the first arrival plus the arrivals in the remaining interval.
        nonzero_genes = np.flatnonzero(first_arrivals < cell_rates)
        span = slice(indptr[-1], indptr[-1] + len(nonzero_genes))
        values[span] = np.log1p(
            (1 + rng.poisson(cell_rates[nonzero_genes] - first_arrivals[nonzero_genes]))
            / sizes[cell]
        )
        indices[span] = nonzero_genes
        indptr.append(span.stop)
    stored = values[: indptr[-1]], indices[: indptr[-1]], np.array(indptr, np.int32)
    return sparse.csr_array(stored, shape=(n, genes))


def generate_labels(sizes: list[int]) -> Array:
    return np.random.default_rng(1).permutation(np.repeat(np.arange(len(sizes)), sizes))


def iter_cases(density: float | None) -> Iterator[tuple[str, list[int], dict[str, Any]]]:
    """Each case's name, group sizes and keywords. The first group has the raised rates."""
    halves = [CELLS // 2] * 2
    tenths = [CELLS // 10] * 10
    yield DEFAULT, halves, {}
    yield 'The same, `"approximate"`', halves, {"calibration": "approximate"}
    yield "Ten equal groups", tenths, {}
    if density is None:
        yield "Ten equal groups, each against `REST`", tenths, {"control": screen.REST}
        yield (
            "Ten groups of 40 to 4,000 cells",
            [1_000, 4_000, 2_500, 1_200, 600, 300, 200, 100, 60, 40],
            {},
        )
        for rows in (1, 5, 20):
            yield f"A group of {rows} against the others", [rows, CELLS - rows], {}


def report_genes(filters: list[str], time_budget: float) -> None:
    caption = f"{GENES:,} genes by {CELLS:,} cells. {machine.describe_hardware()}."
    headings = ("Groups", "Time", "Over two groups", "Max resamples", "`mannwhitneyu`", "Speed-up")
    report = Table(caption, "Non-zero", *headings)
    default_seconds = {}
    for name, density in {"usual": None, "1%": 0.01, "30%": 0.3}.items():
        for case, sizes, keywords in iter_cases(density):
            if not matches_filters(f"genes {name} {case}", filters):
                continue
            groups = generate_labels(sizes)
            table = simulate_gene_table(groups == 0, GENES, density)
            results: list[Any] = []
            distkern_seconds = measure_min_time(
                partial(record_screen, results, table, groups=groups, **keywords), time_budget
            )
            if case == DEFAULT:
                default_seconds[name] = distkern_seconds
            ratio_to_default = (
                format_ratio(distkern_seconds / default_seconds[name])
                if name in default_seconds
                else ""
            )
            peer = ["", ""]
            if len(sizes) == 2 and not keywords:
                # SciPy is fastest on contiguous columns.
                samples = [table[groups == group].toarray(order="F") for group in (0, 1)]
                # Its first calls incur page faults, so it is always repeated.
                scipy_seconds = min(
                    measure_time(partial(stats.mannwhitneyu, *samples)) for _ in range(3)
                )
                peer = [
                    format_duration(scipy_seconds),
                    format_ratio(scipy_seconds / distkern_seconds),
                ]
            nonzero_fraction = table.nnz / (CELLS * GENES)
            resample_count = results[0].n_resamples.max()
            report.add_row(
                f"{nonzero_fraction:.0%}",
                case,
                format_duration(distkern_seconds),
                ratio_to_default,
                f"{resample_count:,}",
                *peer,
            )


def iter_dependence_calls() -> Iterator[tuple[str, Call]]:
    table, target = workloads.generate_table_and_target(500, 2_000)
    table[:, ::4] += target[:, None]
    yield (
        "`screen.columns`: 2,000 columns of 500 rows against a target, a quarter dependent",
        partial(screen_columns, table, target),
    )
    pairs = partial(screen.pairs, table[:, :60], rng=0, progress=False)
    yield "`screen.pairs`: the first 60 of those columns", pairs


def measure_atlas() -> tuple[float, int, int, int]:
    """The time, the table's bytes, the process's peak bytes, and the discoveries."""
    halves = generate_labels([ATLAS[0] // 2] * 2)
    table = simulate_gene_table(halves == 0, ATLAS[1], 0.05)
    results: list[Any] = []
    seconds = measure_time(partial(record_screen, results, table, groups=halves))
    status = Path("/proc/self/status").read_text()
    peak = 1024 * int(status.split("VmHWM:")[1].split()[0])
    size = table.data.nbytes + table.indices.nbytes + table.indptr.nbytes
    return seconds, size, peak, np.count_nonzero(results[0].pvalue_adjusted <= 0.05)


def main() -> None:
    parser = create_filter_parser(__doc__)
    parser.add_argument(
        "--time-budget", type=float, default=1.0, help="seconds to spend on a timing"
    )
    args = parser.parse_args()
    # A group of one cell cannot reach alpha, which causes a warning.
    warnings.filterwarnings("ignore", ".*unattainable")
    report_genes(args.filters, args.time_budget)
    report = Table("Default p-values.", "Screen by distance covariance", "Time")
    for name, call in iter_dependence_calls():
        if matches_filters(f"dependence {name}", args.filters):
            report.add_row(name, format_duration(measure_min_time(call, args.time_budget)))
    if args.filters and matches_filters("atlas", args.filters):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            seconds, size, peak, discovery_count = process.submit(measure_atlas).result()
        caption = f"{ATLAS[1]:,} genes by {ATLAS[0]:,} cells, 5% dense."
        cells = (
            f"{size / MIB:,.0f} MiB",
            f"{peak / MIB:,.0f} MiB",
            format_ratio(peak / size),
            f"{discovery_count:,}",
        )
        Table(caption, "Time", "Table", "Peak of the process", "Over the table", "Found").add_row(
            format_duration(seconds), *cells
        )


if __name__ == "__main__":
    main()
