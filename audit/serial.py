"""Tests on time series: the type I error rate, stationarity errors, and lag detection."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from audit.bounds import compute_margin
from audit.run import Run
from audit.trials import create_trial_options
from benchmarks.catalog import PAIRWISE, get_test_function
from benchmarks.distributions import Array
from benchmarks.markdown import Table

Series = Callable[[np.random.Generator, int], Array]

MAX_ERROR_RATE = 0.075
BURN_IN = 200


def simulate_ar1(autocorrelation: float, rng: np.random.Generator, n: int) -> Array:
    """AR(1) with variance 1."""
    innovations = np.sqrt(1 - autocorrelation**2) * rng.standard_normal(n + BURN_IN)
    return np.asarray(lfilter([1], [1, -autocorrelation], innovations)[BURN_IN:])


def simulate_garch(rng: np.random.Generator, n: int) -> Array:
    variance = 1.0
    values = []
    for shock in rng.standard_normal(n + BURN_IN).tolist():
        values.append(variance**0.5 * shock)
        variance = 0.05 + 0.1 * values[-1] ** 2 + 0.85 * variance
    return np.array(values[BURN_IN:])


def simulate_random_walk(rng: np.random.Generator, n: int) -> Array:
    return rng.standard_normal(n).cumsum()


def simulate_season(amplitude: float, rng: np.random.Generator, n: int) -> Array:
    return amplitude * np.sin(np.arange(n) * np.pi / 6) + rng.standard_normal(n)


def simulate_periodic_peaks(rng: np.random.Generator, n: int) -> Array:
    return np.asarray(2.0 * (np.arange(n) % 12 == 0) + rng.standard_normal(n))


def simulate_trend(rise: float, rng: np.random.Generator, n: int) -> Array:
    return np.linspace(0, rise, n) + rng.standard_normal(n)


def simulate_slow_sinusoid(rng: np.random.Generator, n: int) -> Array:
    return 0.7 * np.sin(np.linspace(0, 3 * np.pi, n)) + rng.standard_normal(n)


def scale_linearly(rng: np.random.Generator, n: int) -> Array:
    return np.linspace(1, 2, n) * rng.standard_normal(n)


def scale_by_step(rng: np.random.Generator, n: int) -> Array:
    return np.where(np.arange(n) < n // 2, 1, 2) * rng.standard_normal(n)


def scale_by_season(amplitude: float, rng: np.random.Generator, n: int) -> Array:
    return np.exp(amplitude * np.sin(np.arange(n) * np.pi / 12)) * rng.standard_normal(n)


def difference_growth(rng: np.random.Generator, n: int) -> Array:
    return np.diff(np.geomspace(1, 5, n + 1) * (1 + rng.standard_normal(n + 1) / 20))


def scale_heavy_tails(rng: np.random.Generator, n: int) -> Array:
    return np.geomspace(1, 3, n) * rng.standard_t(3, n)


def scale_columns(rng: np.random.Generator, n: int) -> Array:
    return np.linspace(1, 1.5, n)[:, None] * rng.standard_normal((n, 5))


def scale_by_burst(rng: np.random.Generator, n: int) -> Array:
    return np.where(abs(np.arange(n) / n - 0.4) < 0.05, 3, 1) * rng.standard_normal(n)


def scale_by_weekday(rng: np.random.Generator, n: int) -> Array:
    return np.where(np.arange(n) % 7 < 2, 0.5, 1) * rng.standard_normal(n)


def scale_by_month(rng: np.random.Generator, n: int) -> Array:
    return np.exp(0.5 * np.sin(np.arange(n) * np.pi / 6)) * rng.standard_normal(n)


class Case(NamedTuple):
    first: Series
    second: Series | None = None
    # Whether the rejection rate is bounded, and whether the ValueError rate is at n = 1,000.
    is_bounded: bool = True
    is_stationary: bool = False


NULLS = {
    "AR(1) at 0.5": Case(partial(simulate_ar1, 0.5), is_stationary=True),
    "AR(1) at 0.9": Case(partial(simulate_ar1, 0.9), is_stationary=True),
    "GARCH(1, 1)": Case(simulate_garch, is_stationary=True),
    "Season of 2 against AR(1) at 0.5": Case(
        partial(simulate_season, 2.0), partial(simulate_ar1, 0.5)
    ),
    "Random walks": Case(simulate_random_walk),
    "Seasons of 2": Case(partial(simulate_season, 2.0)),
    "Seasons of 0.6": Case(partial(simulate_season, 0.6)),
    "Peaks of 2": Case(simulate_periodic_peaks),
    "Trends of 3": Case(partial(simulate_trend, 3.0)),
    "Trends of 1": Case(partial(simulate_trend, 1.0)),
    "Seasons of 0.3": Case(partial(simulate_season, 0.3), is_bounded=False),
    "Trends of 0.5": Case(partial(simulate_trend, 0.5), is_bounded=False),
    "Swells of 0.7": Case(simulate_slow_sinusoid),
    "Spreads that double": Case(scale_linearly),
    "Spreads that double in one step": Case(scale_by_step),
    "Seasonal spreads, exp(0.5 sin), period 24": Case(partial(scale_by_season, 0.5)),
    "Seasonal spreads, exp(0.25 sin), period 24": Case(partial(scale_by_season, 0.25)),
    "Differences of fivefold growth": Case(difference_growth),
    "Spreads of t(3) that triple": Case(scale_heavy_tails),
    "Spreads of five columns that grow by half": Case(scale_columns),
    "Spreads that triple for a tenth of the rows": Case(scale_by_burst),
    "Spreads that halve on two days of seven": Case(scale_by_weekday),
    "Season of 2 against seasonal spreads": Case(partial(simulate_season, 2.0), scale_by_month),
}


def _run_serial_tests(x: Array, y: Array, max_lag: int, rng: np.random.Generator) -> list[float]:
    """For each test: whether it is significant, whether it raises, and whether its lag is 3."""
    outcomes: list[float] = []
    for test in PAIRWISE:
        try:
            result = get_test_function(test)(
                x, y, serial=True, max_lag=max_lag, **create_trial_options(rng)
            )
            outcomes += [result.pvalue <= 0.05, False, result.lag == 3]
        except ValueError as error:
            if "requires stationary" not in str(error):
                raise
            outcomes += [False, True, False]
    return outcomes


def simulate_independent_pair(case: Case, n: int, rng: np.random.Generator) -> list[float]:
    return _run_serial_tests(case.first(rng, n), (case.second or case.first)(rng, n), 0, rng)


def simulate_lagged_pair(
    link: Callable[[Array], Array], n: int, rng: np.random.Generator
) -> list[float]:
    x = simulate_ar1(0.5, rng, n + 3)
    return _run_serial_tests(x[3:], link(x[:-3]) + simulate_ar1(0.5, rng, n), 4, rng)


def report_section(run: Run) -> None:
    count, lengths = (100, [200]) if run.small else (1000, [200, 1000])
    max_rate = 0.05 + compute_margin(0.05, count) if run.small else MAX_ERROR_RATE
    caption = (
        f"**Series.** The fractions of {count:,} unrelated pairs that are significant at 0.05, "
        f"which must be at most {max_rate:.3f}, and refused, which must be under 0.05 for "
        "stationary pairs of 1,000 rows. Seasons and peaks have period 12, and swells one and a "
        "half cycles in all. Their amplitudes, and a trend's whole rise, are in deviations of the "
        "noise."
    )
    headings = [f"`{test}`{part}" for test in PAIRWISE for part in ("", " refused")]
    table = Table(caption, "Pair", "Rows", *headings, "Result")
    for (label, case), n in product(NULLS.items(), lengths):
        if run.is_selected(name := f"serial {label} {n}"):
            fractions = (
                run.run_trials(name, partial(simulate_independent_pair, case, n), count)
                .mean(0)
                .reshape(-1, 3)
            )
            significant, error_fraction, _ = fractions.max(0)
            passed = significant <= max_rate and not (
                case.is_stationary and n > 200 and error_fraction >= 0.05
            )
            cells = (f"{fraction:.3f}" for fraction in fractions[:, :2].flat)
            run.record_row(
                table, label, f"{n:,}", *cells, passed=bool(passed) if case.is_bounded else None
            )

    count = 50 if run.small else 200
    caption = (
        f"**Lags.** Of {count} pairs with y[t + 3] = f(x[t]) + e[t], for x and e AR(1) at 0.5, "
        "the fractions that `max_lag=4` finds significant at lag 3, which must be 0.8 or more, and "
        "refuses."
    )
    table = Table(caption, "f", "Rows", *headings, "Result")
    for (label, link), n in product({"x^2": np.square, "x": np.positive}.items(), lengths):
        if run.is_selected(name := f"serial lag {label} {n}"):
            outcomes = run.run_trials(name, partial(simulate_lagged_pair, link, n), count).reshape(
                count, -1, 3
            )
            power = (outcomes[..., 0] * outcomes[..., 2]).mean(0)
            error_fraction = outcomes[..., 1].mean(0)
            cells = (
                f"{fraction:.3f}" for fraction in np.column_stack([power, error_fraction]).flat
            )
            run.record_row(table, label, f"{n:,}", *cells, passed=bool(power.min() >= 0.8))
