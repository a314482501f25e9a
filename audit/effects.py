"""The correlation of corrected effects with group size, and the coverage of their intervals."""

from functools import partial
from itertools import product

import numpy as np

from audit.interval_cases import report_cases
from audit.run import Run
from benchmarks.catalog import EQUALITY, get_test_function
from benchmarks.distributions import Array
from benchmarks.markdown import Table
from distkern import screen

TESTS = ("distance_covariance", "hsic", "energy_distance", "mmd")
TRANSFORMS = {"normal": lambda x: x, "skewed": np.exp, "binary": lambda x: (x > 0.5) * 1.0}
# The correlation of the underlying normals, or their shift in standard deviations.
STRENGTHS = {"none": (0.0, 0.0), "weak": (0.3, 0.3), "strong": (0.8, 1.5)}
MIN_COVERAGE = 0.92
MAX_WIDTH_RATIO = {"none": 2.5, "strong": 1.5}
MAX_CORRELATION = 0.1


def simulate_estimate(
    test: str, shape: str, strength: str, n: int, columns: int, rng: np.random.Generator
) -> list[float]:
    x, y = rng.standard_normal((2, n, columns))
    correlation, shift = STRENGTHS[strength]
    if test in EQUALITY:
        x = x[: 2 * n // 5]
        y = y[2 * n // 5 :] + shift
    else:
        y = correlation * x + np.sqrt(1 - correlation**2) * y
    data = map(TRANSFORMS[shape], (x, y))
    result = get_test_function(test)(*data, confidence_level=0.95, calibration=None, workers=1)
    return [result.effect_corrected, *result.effect_interval]


def compute_coverage_and_width(outcomes: Array, true_effect: float) -> tuple[float, float]:
    """The coverage of the intervals, and their mean width over the estimates' 95% range."""
    estimates, low, high = outcomes.T
    estimate_range = np.diff(np.quantile(estimates, [0.025, 0.975]))[0]
    return float(np.mean((low <= true_effect) & (true_effect <= high))), float(
        np.mean(high - low) / estimate_range
    )


def report_section(run: Run) -> None:
    _report_size_correlation(run)
    _report_intervals(run)
    report_cases(run)


def _report_size_correlation(run: Run) -> None:
    groups = 150 if run.small else 2_000
    caption = (
        f"**Effects and size.** Correlation with the logarithm of the size, over {groups:,} null "
        "groups of 10 to 1,000 rows and three columns, each against its own 300 controls."
    )
    table = Table(caption, "Test", "`effect`", "`effect_corrected`", "`zscore`", "Result")
    bound = max(MAX_CORRELATION, 3.5 / np.sqrt(groups))
    for test in ("energy_distance", "mmd"):
        if run.is_selected(name := f"effects size {test}"):
            sizes, *fields = run.run_trials(name, partial(simulate_null_group, test), groups).T
            correlations = [np.corrcoef(np.log(sizes), field)[0, 1] for field in fields]
            passed = max(map(abs, correlations[1:])) <= bound
            run.record_row(table, f"`{test}`", *(f"{r:.3f}" for r in correlations), passed=passed)


def simulate_null_group(test: str, rng: np.random.Generator) -> list[float]:
    size = int(10 * 100 ** rng.random())
    data = rng.standard_normal((size + 300, 3))
    labels = np.arange(size + 300) < size
    row = screen.groups(data, labels, control=False, test=test, calibration=None, workers=1)
    return [size, row.effect[0], row.effect_corrected[0], row.zscore[0]]


def _report_intervals(run: Run) -> None:
    cells = ((50, 1, 300),) if run.small else ((50, 1, 2_000), (300, 3, 1_000), (2_000, 1, 500))
    caption = (
        "**Intervals.** Coverage of 95% intervals, and in brackets their mean width over the true "
        "95% range of the estimate. Data are normal, log-normal, or normal cut at 0.5. Blocks have "
        "the correlation 0, 0.3 or 0.8, and groups (split 2 : 3) the shift 0, 0.3 or 1.5. The "
        "truth is 0, or the mean estimate at n = 2,000. There are "
        + ", ".join(
            f"{count:,} data sets at n = {n:,} ({columns} wide)" for n, columns, count in cells
        )
        + "."
    )
    table = Table(caption, "Test", "Data", *(f"Effect: {name}" for name in STRENGTHS), "Result")
    for test, shape in product(TESTS, TRANSFORMS):
        true_effects: dict[tuple[str, int], float] = {}
        for n, columns, count in reversed(cells):
            if not run.is_selected(name := f"effects interval {test} {shape} n = {n}"):
                continue
            texts = []
            passed = True
            for strength in STRENGTHS:
                trial = partial(simulate_estimate, test, shape, strength)
                outcomes = run.run_trials(f"{name} {strength}", partial(trial, n, columns), count)
                if (strength, columns) not in true_effects:
                    large_sample_outcomes = (
                        outcomes
                        if n == 2_000
                        else run.run_trials(name, partial(trial, 2_000, columns), count // 25)
                    )
                    true_effects[strength, columns] = float(
                        large_sample_outcomes[:, 0].mean() * (strength != "none")
                    )
                coverage, width = compute_coverage_and_width(
                    outcomes, true_effects[strength, columns]
                )
                texts.append(f"{coverage:.3f} ({width:.2f})")
                # A small run measures coverage, and the range of a skewed estimate, only roughly.
                min_coverage, width_tolerance = (
                    (MIN_COVERAGE - 0.05, 1.3) if run.small else (MIN_COVERAGE, 1)
                )
                passed &= (
                    coverage >= min_coverage
                    and width <= width_tolerance * MAX_WIDTH_RATIO.get(strength, np.inf)
                )
            run.record_row(table, f"`{test}`", f"{shape}, n = {n:,}", *texts, passed=passed)
