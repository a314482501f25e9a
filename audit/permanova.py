"""PERMANOVA's type I error rate, with and without covariates, and its power with rare groups."""

from collections.abc import Callable
from functools import partial

import numpy as np

from audit.bounds import are_rates_within_bounds, compute_type_i_bounds, format_rates
from audit.run import Run
from audit.trials import create_trial_options, get_monte_carlo_options
from benchmarks.distributions import Array
from benchmarks.markdown import Table
from distkern import equality

RESAMPLE_COUNT = 199
MIN_POWER_RATIO = 3
Generator = np.random.Generator
NullSimulator = Callable[[Array, Generator], tuple[Array, dict[str, object]]]


def simulate_normal(groups: Array, rng: Generator) -> tuple[Array, dict[str, object]]:
    return rng.standard_normal((len(groups), 3)), {}


def simulate_cauchy(groups: Array, rng: Generator) -> tuple[Array, dict[str, object]]:
    return rng.standard_cauchy((len(groups), 3)), {"exponent": 1}


def simulate_linear_covariates(groups: Array, rng: Generator) -> tuple[Array, dict[str, object]]:
    given = rng.standard_normal((len(groups), 2)) + groups[:, None]
    return rng.standard_normal((len(groups), 3)) + given @ rng.normal(0, 3, (2, 3)), {
        "given": given
    }


def simulate_skewed_covariate(groups: Array, rng: Generator) -> tuple[Array, dict[str, object]]:
    given = rng.exponential(1 + groups)
    return rng.exponential(size=(len(groups), 3)) + 2 * given[:, None], {"given": given}


def simulate_batches(groups: Array, rng: Generator) -> tuple[Array, dict[str, object]]:
    # A third of each group lies in another batch, so that batches never determine the groups.
    batch = np.where(
        np.arange(len(groups)) % 3, groups, (groups + rng.integers(1, 4, len(groups))) % 4
    )
    rows = rng.standard_normal((len(groups), 3)) + rng.normal(0, 3, (4, 3))[batch]
    return rows, {"given": batch.astype(str)}


NULLS: dict[str, NullSimulator] = {
    "normal": simulate_normal,
    "Cauchy, exponent 1": simulate_cauchy,
    "two slopes, tied to the groups": simulate_linear_covariates,
    "a skewed slope and skewed noise": simulate_skewed_covariate,
    "batches, tied to the groups": simulate_batches,
}


def simulate_null_pvalue(null: str, n: int, rng: Generator) -> float:
    groups = np.repeat([0, 1, 2], [n // 2, n // 3, n // 6])
    rows, options = NULLS[null](groups, rng)
    return equality.permanova(
        rows,
        groups=groups,
        **options,
        **get_monte_carlo_options(RESAMPLE_COUNT),
        **create_trial_options(rng),
    ).pvalue


def simulate_rare_groups(rng: Generator) -> list[float]:
    groups = np.repeat(np.arange(23), [60] * 3 + [1, 2] * 10)
    rows = rng.standard_normal((len(groups), 3)) + 0.5 * (groups == 0)[:, None]
    options = {
        "groups": groups,
        **get_monte_carlo_options(RESAMPLE_COUNT),
        **create_trial_options(rng),
    }
    return [
        equality.permanova(rows, exponent=1, **options).pvalue,
        equality.energy_distance(rows, **options).pvalue,
    ]


def report_section(run: Run) -> None:
    count = 200 if run.small else 5_000
    rate_bounds = compute_type_i_bounds(count)
    caption = (
        f"**PERMANOVA.** Rates on {count:,} null data sets of three columns, in groups split "
        f"3 : 2 : 1, with {RESAMPLE_COUNT} resamples."
    )
    table = Table(caption, "Data", "n", *(bound.heading for bound in rate_bounds), "Result")
    for null in NULLS:
        for n in (30,) if run.small else (30, 120):
            if run.is_selected(name := f"permanova level {null}, n = {n}"):
                pvalues = run.run_trials(name, partial(simulate_null_pvalue, null, n), count)
                run.record_row(
                    table,
                    null,
                    str(n),
                    *format_rates(rate_bounds, pvalues),
                    passed=are_rates_within_bounds(rate_bounds, pvalues),
                )
    if run.is_selected(name := "permanova rare groups"):
        count = 100 if run.small else 1_000
        caption = (
            f"Power at 0.05 on {count:,} data sets with three groups of 60 rows, one of them "
            "shifted by 0.5 in each of three columns, and twenty groups of one or two."
        )
        table = Table(caption, "`permanova`, exponent 1", "`energy_distance`", "Result")
        power, energy_power = np.mean(
            run.run_trials(name, simulate_rare_groups, count) <= 0.05, axis=0
        )
        run.record_row(
            table,
            f"{power:.3f}",
            f"{energy_power:.3f}",
            passed=bool(power >= MIN_POWER_RATIO * energy_power),
        )
