"""False discoveries of whole screens at their default settings."""

from collections.abc import Callable, Sequence
from functools import partial
from math import sqrt
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from audit.bounds import STANDARD_ERRORS, compute_margin
from audit.run import Run
from audit.trials import create_trial_options
from benchmarks.markdown import Table
from distkern import screen

Simulate = Callable[[int, np.random.Generator], dict[str, Any]]

ROW_COUNT = 20
COLUMNS = 499
ALPHA = 0.05
RATE_LABELS = {"bh": "BH, false discovery rate", "holm": "Holm, family-wise rate"}
# Adjustment, real effects and screens. One Holm discovery costs more than a whole null screen.
CELLS = (("bh", 0, 1_500), ("bh", 50, 400), ("holm", 0, 12_000), ("holm", 50, 120))
SPARSE_CELLS = (("bh", 0, 1_500), ("bh", 50, 400), ("holm", 0, 1_500))
SPARSE_ROWS = 200


def simulate_target_screen(effect_count: int, rng: np.random.Generator) -> dict[str, Any]:
    target = rng.standard_normal(ROW_COUNT)
    table = rng.standard_normal((ROW_COUNT, COLUMNS))
    # From weak to strong, so that some tests remain undecided for many rounds.
    table[:, :effect_count] += target[:, None] * np.linspace(0.3, 1.5, effect_count)
    return {"table": table, "target": target}


def simulate_group_screen(effect_count: int, rng: np.random.Generator) -> dict[str, Any]:
    groups = np.arange(SPARSE_ROWS) % 2
    rates = np.full((SPARSE_ROWS, COLUMNS), 0.3)
    rates[groups == 1, :effect_count] *= np.linspace(1.5, 4, effect_count)
    table = rng.poisson(rates) / rng.lognormal(0, 0.3, (SPARSE_ROWS, 1))
    return {"table": csr_array(table), "groups": groups}


def simulate_error_and_discoveries(
    simulate: Simulate, adjust: str, effect_count: int, rng: np.random.Generator
) -> tuple[float, float]:
    """One screen's contribution to the controlled rate, and its true discoveries."""
    result = screen.columns(
        **simulate(effect_count, rng), adjust=adjust, **create_trial_options(rng)
    )
    rejected = np.asarray(result.to_dict()["pvalue_adjusted"]) <= ALPHA
    true_count = int(rejected[:effect_count].sum())
    false_count = int(rejected[effect_count:].sum())
    return (
        false_count / max(1, true_count + false_count) if adjust == "bh" else float(false_count > 0)
    ), true_count


def report_section(run: Run) -> None:
    caption = (
        f"**Screens.** `screen.columns` on {COLUMNS} columns of {ROW_COUNT} rows at default "
        f"settings. A valid rate may equal {ALPHA}, so its estimate may lie four standard errors "
        "above. Where there are real effects, some must be found."
    )
    _report_cells(run, caption, "screens", simulate_target_screen, CELLS)
    caption = (
        f"The same for the energy test on shared permutations: {COLUMNS} sparse columns of scaled "
        f"counts, in two groups of {SPARSE_ROWS // 2} rows."
    )
    _report_cells(run, caption, "screens sparse", simulate_group_screen, SPARSE_CELLS)


def _report_cells(
    run: Run, caption: str, kind: str, simulate: Simulate, cases: Sequence[tuple[str, int, int]]
) -> None:
    columns = ("Real effects", "Screens", "Rate", "At most", "Mean found", "Result")
    table = Table(caption, "Adjustment", *columns)
    for adjust, effect_count, full_count in cases:
        if not run.is_selected(name := f"{kind} {adjust} {effect_count} real"):
            continue
        count = min(full_count // 20, 150) if run.small else full_count
        trial = partial(simulate_error_and_discoveries, simulate, adjust, effect_count)
        errors, discoveries = run.run_trials(name, trial, count).T
        # Only here is a screen's error a proportion, which varies far less than a 0 or 1.
        if adjust == "bh" and effect_count:
            bound = ALPHA + STANDARD_ERRORS * errors.std(ddof=1) / sqrt(count)
        else:
            bound = ALPHA + compute_margin(ALPHA, count)
        passed = bool(errors.mean() <= bound and (discoveries.any() or not effect_count))
        cells = (f"{count:,}", f"{errors.mean():.4f}", f"{bound:.4f}", f"{discoveries.mean():.1f}")
        run.record_row(table, RATE_LABELS[adjust], str(effect_count), *cells, passed=passed)
