"""A shared data table, and each kind of screen as a function of that table."""

import numpy as np

from distkern import screen

_rng = np.random.default_rng(21)
NAMES = ["zinc", "iron", "lead", "gold", "tin", "copper"]
GROUPS = np.array(list("zamb" * 12 + "aaaz" * 3))
TARGET = _rng.standard_normal((60, 2))
TABLE = _rng.standard_normal((60, 6))
# Effects of several sizes, so that only some tests stop early, and one column with ties.
TABLE[:, 0] += 2 * TARGET[:, 0]
TABLE[:, 1] += 0.5 * TARGET[:, 0]
TABLE[:, 2] += 2 * (GROUPS == "m") + 2 * (GROUPS == "b")
TABLE[:, 5] = TABLE[:, 5].round()

SCREENS = {
    "target": lambda table, **options: screen.columns(table, TARGET, **options),
    "between": lambda table, **options: screen.columns(table, groups=GROUPS, **options),
    "markers": lambda table, **options: screen.columns(
        table, groups=GROUPS, control=screen.REST, **options
    ),
    "pairs": screen.pairs,
    "rest": lambda table, **options: screen.groups(table, GROUPS, control=screen.REST, **options),
    "control": lambda table, **options: screen.groups(table, GROUPS, control="a", **options),
    "all-groups": lambda table, **options: screen.groups(table, GROUPS, **options),
}
