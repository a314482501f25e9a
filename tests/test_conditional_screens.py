"""Screens by `conditional_hsic` give what the single tests give."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from distkern import screen
from distkern.independence import conditional_hsic

TEST = {"test": "conditional_hsic"}


def create_frames(n=150):
    z, e, f, g, h = np.random.default_rng(0).normal(size=(5, n))
    grade = np.array(list("abc"))[np.digitize(z + g, [-1, 1])]
    table = pd.DataFrame(
        {"a": z**2 + e, "b": z + e + f / 3, "grade": grade, "d": z + f, "e": 2 * z}
    )
    return table, pd.DataFrame({"z": z, "site": np.where(h > 0, "north", "south")})


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("options", [{}, {"calibration": "monte-carlo", "n_resamples": 99}])
def test_screen_rows_match_single_tests(gaps, options):
    table, given = create_frames()
    if gaps:
        table.loc[3, "a"], table.loc[8, "grade"], given.loc[5, "site"] = np.nan, None, None
    options = options | {"given": given, "nan_policy": "omit", "rng": 3, "stop_after": None}
    target = table[["grade", "b"]]
    for run, blocks in [
        (lambda **more: screen.pairs(table, **more), list(combinations(map(table.get, table), 2))),
        (lambda **more: screen.columns(table, target, **more), [(table[k], target) for k in table]),
    ]:
        singles = [conditional_hsic(x, y, **options) for x, y in blocks]
        with ThreadPoolExecutor(2) as pool:
            for result in (run(**TEST, **options), run(**TEST, **options, executor=pool)):
                for field in ("statistic", "pvalue", "n"):
                    assert getattr(result, field).tolist() == [getattr(s, field) for s in singles]


def test_effect_is_between_zero_and_one():
    table, given = create_frames()
    effect = screen.columns(table, table["b"], given=given, **TEST).effect
    assert effect[1] == pytest.approx(1)
    assert 1 > effect[0] > effect[3] > effect[4] == 0


def test_a_sparse_table_is_read_as_its_dense_copy():
    table, given = create_frames()
    dense = np.maximum(table[["a", "b", "d"]].to_numpy(), 0)
    one, other = (screen.pairs(t, given=given, **TEST) for t in (dense, sparse.csr_array(dense)))
    assert one.pvalue.tolist() == other.pvalue.tolist()


def test_a_column_with_too_few_rows_is_nan():
    table, given = create_frames()
    table.loc[10:, "a"] = np.nan
    with pytest.warns(UserWarning, match="1 of 5 tests are NaN"):
        result = screen.columns(table, table["d"], given=given, nan_policy="omit", **TEST)
    assert np.isnan(result.pvalue).tolist() == [True, False, False, False, False]


def test_given_is_required_only_by_conditional_test():
    table, given = create_frames()
    with pytest.raises(TypeError, match="needs the keyword 'given'"):
        screen.pairs(table, **TEST)
    with pytest.raises(TypeError, match="hsic takes no keyword 'given'"):
        screen.pairs(table, test="hsic", given=given)
    with pytest.raises(ValueError, match="given has 20 rows but table has 150"):
        screen.pairs(table, given=given.to_numpy()[:20], **TEST)
