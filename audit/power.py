"""Power against published counts, and ball divergence beside energy."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import sqrt

import numpy as np

from audit.bounds import ALPHAS, compute_margin
from audit.run import Run
from audit.trials import Simulate, get_monte_carlo_options, simulate_pvalue
from benchmarks.distributions import DISTRIBUTIONS, Array
from benchmarks.markdown import Table

RESAMPLE_COUNT = 199
DATASET_COUNT = 300
REJECTION_RULE = f"p < {', '.join(f'{alpha:.2f}' for alpha in ALPHAS)}"


def simulate_linear(rng: np.random.Generator) -> list[Array]:
    x, noise = rng.standard_normal((2, 25, 2))
    return [x, x + 0.4 * noise]


def simulate_parabola(rng: np.random.Generator) -> list[Array]:
    x, noise = rng.standard_normal((2, 30))
    return [x, x**2 + 0.2 * noise]


def simulate_xor(rng: np.random.Generator) -> list[Array]:
    x, y = rng.integers(2, size=(2, 40))
    return [bits.astype(np.float64) for bits in (x, y, x ^ y)]


def simulate_shift_and_scale(rng: np.random.Generator) -> list[Array]:
    x, y = rng.standard_normal((2, 15, 3))
    return [x, 1 + 1.5 * y]


def simulate_imbalanced(distribution: str, scale: float, rng: np.random.Generator) -> list[Array]:
    sample = DISTRIBUTIONS[distribution]
    return [scale * sample(rng, (20, 3)), sample(rng, (500, 3))]


# The counts that pySHT publishes for the same design.
PUBLISHED = (
    ("distance_covariance", "n = 25, two columns, Y = X + 0.4 e", simulate_linear, (300, 300, 300)),
    ("hsic", "n = 30, Y = X^2 + 0.2 e", simulate_parabola, (281, 300, 300)),
    ("dhsic", "n = 40, fair bits, Z = X xor Y", simulate_xor, (122, 299, 300)),
    ("distance_multivariance", "n = 40, fair bits, Z = X xor Y", simulate_xor, (300, 300, 300)),
    (
        "energy_distance",
        "15 rows of N(0, I) against 15 of N(1, 2.25 I), three columns",
        simulate_shift_and_scale,
        (202, 276, 286),
    ),
)


def count_rejections(run: Run, name: str, test: str, simulate: Simulate, count: int) -> list[int]:
    pvalues = run.run_trials(
        name,
        partial(simulate_pvalue, test, simulate, get_monte_carlo_options(RESAMPLE_COUNT)),
        count,
    )
    # Strict, as in the published counts.
    return [int(np.sum(pvalues < alpha)) for alpha in ALPHAS]


def compute_max_difference(observed: int, expected: int) -> int:
    """Four standard errors of the difference of two counts, at their pooled rate."""
    return int(
        DATASET_COUNT
        * sqrt(2)
        * compute_margin((observed + expected) / (2 * DATASET_COUNT), DATASET_COUNT)
    )


def format_counts(counts: Sequence[int]) -> str:
    return ", ".join(map(str, counts))


def report_published(run: Run) -> None:
    caption = (
        f"**Power.** Data sets of {DATASET_COUNT} with {REJECTION_RULE} from {RESAMPLE_COUNT} "
        "resamples, beside the counts that pySHT publishes. They may differ by four standard "
        "errors of the difference."
    )
    table = Table(caption, "Test", "Alternative", "distkern", "Published", "Allowed gap", "Result")
    for test, alternative, simulate, published in PUBLISHED:
        if run.is_selected(name := f"power {test}"):
            observed = count_rejections(run, name, test, simulate, DATASET_COUNT)
            pairs = list(zip(observed, published, strict=True))
            max_differences = [compute_max_difference(a, b) for a, b in pairs]
            passed = all(abs(a - b) <= compute_max_difference(a, b) for a, b in pairs)
            counts = map(format_counts, (observed, published, max_differences))
            run.record_row(table, f"`{test}`", alternative, *counts, passed=passed)


def report_imbalanced(run: Run) -> None:
    count = 30 if run.small else DATASET_COUNT
    tests = ("ball_divergence", "energy_distance")
    caption = (
        f"**Imbalanced scale alternative.** 20 rescaled rows against 500, three columns. Data sets "
        f"of {count} with {REJECTION_RULE} from {RESAMPLE_COUNT} resamples; both tests see the "
        "same data. No bound."
    )
    table = Table(caption, "Data", "Scale", *(f"`{test}`" for test in tests), "Result")
    for distribution, scale in product(("Student t(3)", "Cauchy"), (0.5, 2)):
        if run.is_selected(name := f"power {' '.join(tests)} {distribution} scale {scale}"):
            simulate = partial(simulate_imbalanced, distribution, scale)
            counts = (
                format_counts(count_rejections(run, name, test, simulate, count)) for test in tests
            )
            run.record_row(table, distribution, f"{scale:g}", *counts, passed=None)


def report_section(run: Run) -> None:
    report_published(run)
    report_imbalanced(run)
