"""A group whose rows are all omitted is dropped, as if they had never been passed."""

import numpy as np
import pytest

from distkern import equality, screen

NAMES = ["energy_distance", "mmd", "ball_divergence", "permanova"]
VALUES, LABELS = np.array([np.nan, 1, 2, 3, 7, 8, 9]), list("caaabbb")


@pytest.mark.parametrize("name", NAMES)
def test_emptied_group_is_dropped(name):
    run_test = getattr(equality, name)
    expected = run_test(VALUES[1:], groups=LABELS[1:])
    result = run_test(VALUES, groups=LABELS, nan_policy="omit")
    assert (*result, result.labels, result.sizes) == (*expected, ("a", "b"), (3, 3))
    result = run_test(*np.split(VALUES, [1, 4]), nan_policy="omit")
    assert (*result, result.labels) == (*expected, (1, 2))
    rows = screen.columns(VALUES[:, None], groups=LABELS, test=name, nan_policy="omit", alpha=0.1)
    assert (rows.statistic[0], rows.pvalue[0]) == tuple(expected)


def test_group_emptied_by_missing_strata_is_dropped_in_screens():
    table, strata = np.nan_to_num(VALUES)[:, None], [None] + ["site"] * 6
    rows = screen.columns(table, groups=LABELS, strata=strata, nan_policy="omit", alpha=0.1)
    assert (rows.pvalue[0], rows.n[0]) == (0.1, 6)


@pytest.mark.parametrize("name", NAMES)
def test_empty_sample_and_single_remaining_group_raise(name):
    run_test = getattr(equality, name)
    with pytest.raises(ValueError, match=r"samples\[1\] has too few rows: 0"):
        run_test([1, 2], [], [3, 4], nan_policy="omit")
    with pytest.raises(ValueError, match="too few rows"):
        run_test(VALUES[:4], groups=LABELS[:4], nan_policy="omit")
