"""Each row of a screen matches a single call, with adjusted p-values."""

from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from scipy.stats import false_discovery_control

from distkern import equality, screen

from .support import oracles
from .support.assertions import approx, assert_same_screen
from .support.catalog import CORE_TESTS, equality_tests, independence_tests
from .support.screens import GROUPS, NAMES, SCREENS, TABLE, TARGET

FIXED_RESAMPLING = {"n_resamples": 299, "stop_after": 20, "rng": 7}
FIELDS = ["first", "second", "statistic", "effect", "effect_corrected", "zscore", "pvalue"]
FIELDS += ["pvalue_adjusted", "n", "n_resamples", "calibration", "pvalue_is_bound"]
FRAME = pd.DataFrame(TABLE, columns=NAMES)
every_screen = pytest.mark.parametrize("run", SCREENS.values(), ids=SCREENS)


def get_column(result, field):
    return list(result.to_dict()[field])


def get_row_keys(result):
    return list(zip(get_column(result, "first"), get_column(result, "second"), strict=True))


def assert_rows_match(result, singles):
    assert len(result) == len(singles)
    for field in ("pvalue", "n", "n_resamples", "calibration"):
        assert get_column(result, field) == [getattr(single, field) for single in singles], field
    assert get_column(result, "statistic") == approx([s.statistic for s in singles], 1e-12, 1e-15)
    for field in ("effect_corrected", "zscore"):
        expected = [getattr(single, field) for single in singles]
        np.testing.assert_allclose(get_column(result, field), expected, rtol=1e-9, atol=1e-12)


@independence_tests
@pytest.mark.parametrize("target", [TARGET[:, 0], TARGET, TARGET[:, 0] > 0], ids=["1", "2", "bool"])
def test_columns_against_target_match_single_calls(test, target):
    result = screen.columns(TABLE, target, test=test.name, **FIXED_RESAMPLING)
    assert_rows_match(result, [test(x, target, **FIXED_RESAMPLING) for x in TABLE.T])
    assert get_row_keys(result) == [(k, "target") for k in range(6)]


@equality_tests
def test_columns_between_groups_match_single_calls(test):
    groups = GROUPS == "z" if test.name == "mmd" else GROUPS
    result = screen.columns(FRAME, groups=groups, test=test.name, **FIXED_RESAMPLING)
    assert_rows_match(result, [test(x, groups=groups, **FIXED_RESAMPLING) for x in TABLE.T])
    assert get_row_keys(result) == [(name, "groups") for name in NAMES]


@independence_tests
def test_pairs_match_single_calls(test):
    result = screen.pairs(FRAME, test=test.name, **FIXED_RESAMPLING)
    assert_rows_match(result, [test(x, y, **FIXED_RESAMPLING) for x, y in combinations(TABLE.T, 2)])
    assert get_row_keys(result) == list(combinations(NAMES, 2))


@equality_tests
@pytest.mark.parametrize("width", [1, 6])
@pytest.mark.parametrize(
    ("control", "pairs"), [("a", ["za", "ma", "ba"]), (None, ["za", "zm", "zb", "am", "ab", "mb"])]
)
def test_groups_match_single_calls(test, width, control, pairs):
    data = TABLE[:, :width]
    result = screen.groups(data, GROUPS, control=control, test=test.name, **FIXED_RESAMPLING)
    assert_rows_match(
        result, [test(*(data[g == GROUPS] for g in pair), **FIXED_RESAMPLING) for pair in pairs]
    )
    assert get_row_keys(result) == list(map(tuple, pairs))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("distance_covariance", {"exponent": 0.5}),
        ("distance_covariance", {"metric": ("euclidean", "cosine")}),
        ("distance_covariance", {"strata": GROUPS}),
        ("distance_covariance", {"stop_after": None}),
        ("hsic", {"kernel": ("laplacian", "rbf"), "bandwidth": (0.5, "median")}),
        ("hsic", {"calibration": "approximate"}),
    ],
)
def test_keywords_are_forwarded_to_test(name, options):
    result = screen.columns(TABLE, TARGET, test=name, **FIXED_RESAMPLING | options)
    assert_rows_match(
        result, [CORE_TESTS[name](x, TARGET, **FIXED_RESAMPLING | options) for x in TABLE.T]
    )


def test_strata_are_subset_for_each_group_pair():
    strata = np.arange(len(TABLE)) % 5 // 2
    result = screen.groups(TABLE, GROUPS, control="a", strata=strata, **FIXED_RESAMPLING)
    rows = [np.r_[np.flatnonzero(g == GROUPS), np.flatnonzero(GROUPS == "a")] for g in "zmb"]
    test = equality.energy_distance
    assert_rows_match(
        result,
        [test(TABLE[r], groups=GROUPS[r], strata=strata[r], **FIXED_RESAMPLING) for r in rows],
    )


@equality_tests
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("outlier_scale", [1, 1e9, 1e290])
def test_cached_control_gives_bitwise_equal_statistics(test, metric, outlier_scale):
    groups = np.repeat(list("zam"), [21, 70, 16])
    data = np.random.default_rng(0).standard_normal((len(groups), 90))
    data[0] *= outlier_scale
    data[groups == "a", 3] = 2
    options = FIXED_RESAMPLING | {"metric": metric}
    result = screen.groups(data, groups, control="a", test=test.name, **options)
    singles = [test(data[groups == g], data[groups == "a"], **options) for g in "zm"]
    assert_rows_match(result, singles)
    assert get_column(result, "statistic") == [single.statistic for single in singles]


@pytest.mark.parametrize(
    "options",
    [{"test": "energy_distance"}, {"test": "mmd", "bandwidth": "adaptive"}, {"test": "permanova"}],
    ids=str,
)
def test_cached_control_distances_match_single_calls(options):
    groups = np.repeat(list("zam"), [33, 300, 20])
    data = np.random.default_rng(0).standard_normal((len(groups), 200))
    options = options | {"n_resamples": 1999, "stop_after": None, "rng": 7}
    result = screen.groups(data, groups, control="a", **options)
    test = getattr(equality, options.pop("test"))
    assert_rows_match(
        result, [test(data[groups == g], data[groups == "a"], **options) for g in "zm"]
    )


def test_independence_effects_match_formulas():
    dy = oracles.compute_distances(TARGET)
    ky = oracles.double_center(oracles.compute_gram(dy))
    for name, effect in {
        "distance_covariance": lambda d: oracles.distance_correlation(d, dy),
        "hsic": lambda d: oracles.compute_cosine(
            oracles.double_center(oracles.compute_gram(d)), ky
        ),
    }.items():
        result = screen.columns(TABLE, TARGET, test=name, calibration=None)
        assert get_column(result, "effect") == approx(
            [effect(oracles.compute_distances(x)) for x in TABLE.T]
        )
        assert np.isnan(get_column(result, "pvalue") + get_column(result, "pvalue_adjusted")).all()


@equality_tests
def test_equality_effects_match_formulas(test):
    groups = np.arange(len(TABLE)) < 20
    weight = 20 * 40 / 60 if test.name == "energy_distance" else 1
    expected = [oracles.compute_statistic(test.name, x, groups=groups) / weight for x in TABLE.T]
    result = screen.columns(TABLE, groups=groups, test=test.name, calibration=None)
    assert get_column(result, "effect") == approx(expected)


def adjust_holm(p):
    order = np.argsort(p)
    adjusted = np.maximum.accumulate(np.take(p, order) * np.arange(len(p), 0, -1))
    return np.minimum(adjusted, 1)[np.argsort(order)]


ADJUSTMENTS = {"bh": false_discovery_control, "holm": adjust_holm, None: list}


@every_screen
@pytest.mark.parametrize("adjust", ADJUSTMENTS)
@pytest.mark.parametrize("options", [FIXED_RESAMPLING, {"rng": 7}], ids=["fixed", "rounds"])
def test_adjusted_pvalues_match_reference(run, adjust, options):
    result = run(TABLE, adjust=adjust, **options)
    expected = ADJUSTMENTS[adjust](get_column(result, "pvalue"))
    assert get_column(result, "pvalue_adjusted") == approx(expected, 1e-14)


@every_screen
def test_defaults_match_explicit_values(run):
    name = (
        "distance_covariance" if run in (SCREENS["target"], SCREENS["pairs"]) else "energy_distance"
    )
    explicit = run(TABLE, test=name, adjust="bh", alpha=0.05, stop_after=20, executor=None, rng=7)
    assert_same_screen(run(TABLE, rng=7), explicit)


@pytest.mark.parametrize("adjust", ADJUSTMENTS)
def test_resampling_rounds_continue_one_random_stream(adjust):
    table, groups = TABLE.copy(), np.arange(len(TABLE)) % 2
    table[:, 3] += 10 * groups
    result = screen.columns(table, groups=groups, adjust=adjust, alpha=5e-4, rng=7)
    resample_counts, pvalues = get_column(result, "n_resamples"), get_column(result, "pvalue")
    assert get_column(result, "pvalue_adjusted")[3] <= 5e-4
    assert resample_counts[3] > 9999 >= max(np.delete(resample_counts, 3))
    for x, resample_count, p in zip(table.T, resample_counts, pvalues, strict=True):
        b = equality.energy_distance(
            x, groups=groups, n_resamples=resample_count, rng=7
        ).exceedances
        assert b <= 20
        assert p == approx(20 / (resample_count + 20 - b), 1e-14)


def test_exact_min_pvalue_above_alpha_warns():
    with pytest.warns(UserWarning, match="alpha"):
        result = screen.columns(TABLE[:6], groups=[0, 0, 0, 1, 1, 1], alpha=0.01)
    assert get_column(result, "n_resamples") == [20] * 6


@pytest.mark.filterwarnings("error")
def test_exact_rows_ignore_stop_after_without_warning():
    groups = np.arange(14) % 2
    result = screen.columns(TABLE[:14], groups=groups)
    assert_rows_match(result, [equality.energy_distance(x, groups=groups) for x in TABLE[:14].T])


@pytest.mark.parametrize("name", ["target", "between", "pairs"])
def test_constant_column_gives_pvalue_one(name):
    table = TABLE.copy()
    table[:, 0] = 0.1
    rows = SCREENS[name](table, rng=7).to_pandas()
    constant = rows["first"] == 0
    assert set(rows["pvalue"][constant]) == {1}
    assert set(rows["effect"][constant]) == {0}
    assert (rows["effect"][~constant] > 0).all()


def create_incomplete_table():
    table = TABLE.copy()
    table[2, 1] = table[[5, 9], 4] = np.nan
    return table


@every_screen
def test_missing_values_are_rejected_by_default(run):
    with pytest.raises(ValueError, match=r"row 2\b"):
        run(create_incomplete_table())


def test_missing_rows_are_omitted_per_test():
    table, options = create_incomplete_table(), FIXED_RESAMPLING | {"nan_policy": "omit"}
    dcov, energy = CORE_TESTS["distance_covariance"], CORE_TESTS["energy_distance"]
    control = table[GROUPS == "a"]
    for name, singles in {
        "target": [dcov(x, TARGET, **options) for x in table.T],
        "between": [energy(x, groups=GROUPS, **options) for x in table.T],
        "pairs": [dcov(x, y, **options) for x, y in combinations(table.T, 2)],
        "control": [energy(table[g == GROUPS], control, **options) for g in "zmb"],
    }.items():
        assert_rows_match(SCREENS[name](table, **options), singles)


def test_row_with_too_few_observations_is_nan_and_excluded_from_adjustment():
    table = TABLE.copy()
    table[1:, 0] = np.nan
    with pytest.warns(UserWarning, match="1 of 6 tests are NaN"):
        result = screen.columns(table, TARGET, nan_policy="omit", **FIXED_RESAMPLING)
    assert "of 5 tests significant at 0.05, 1 not tested" in repr(result)
    expected = screen.columns(table[:, 1:], TARGET, **FIXED_RESAMPLING)
    for field in ("pvalue", "pvalue_adjusted"):
        np.testing.assert_array_equal(
            get_column(result, field), [np.nan, *get_column(expected, field)]
        )


@pytest.mark.parametrize("use_executor", [False, True])
@pytest.mark.parametrize("options", [{"test": "mmd"}, {"calibration": "approximate"}], ids=str)
def test_undersized_group_gives_nan_only_in_its_row(use_executor, options):
    groups = list("uuuuvvvvw")
    with ThreadPoolExecutor(1) as threads, pytest.warns(UserWarning, match="1 of 2") as caught:
        execution = {"executor": threads} if use_executor else {}
        result = screen.groups(TABLE[:9], groups, control="u", alpha=0.5, **options, **execution)
    assert np.isnan(result.pvalue).tolist() == [False, True]
    assert [warning.filename for warning in caught] == [__file__]


@every_screen
def test_singleton_strata_give_nan_pvalues(run):
    with pytest.warns(UserWarning, match="strata") as caught:
        result = run(TABLE, strata=np.arange(len(TABLE)))
    assert len(caught) == 1
    assert np.isnan(result.pvalue).all()


def test_uncalibrated_screen_repr_reports_no_tests():
    assert "15 statistics, none tested" in repr(screen.pairs(TABLE, calibration=None))


@pytest.mark.parametrize("seed", range(4))
def test_permutation_set_smaller_than_round_is_enumerated(seed):
    groups = np.repeat([0, 1], 8)
    table = np.random.default_rng(0).standard_normal((16, 1000))
    table[:, :5] += 100 * groups[:, None]
    result = screen.columns(table, groups=groups, rng=seed)
    with pytest.warns(UserWarning, match="unattainable"):
        screen.columns(table[:, 4:], groups=groups, rng=seed)
    assert result.calibration[:5] == ("exact",) * 5
    assert result.pvalue[:5].tolist() == [2 / 12870] * 5
    assert (result.pvalue_adjusted[:5] <= 0.05).all()


@every_screen
@pytest.mark.parametrize(
    "wrap",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        pd.DataFrame,
        sparse.csr_matrix,
        sparse.csc_array,
        sparse.coo_array,
    ],
)
def test_containers_match_arrays(run, wrap):
    table = np.maximum(TABLE, 0)
    assert_same_screen(run(wrap(table), **FIXED_RESAMPLING), run(table, **FIXED_RESAMPLING))


def test_sparse_table_is_not_fully_densified():
    class GuardedArray(sparse.csc_array):
        def toarray(self, *args, **kwargs):
            assert self.shape != (500, 20_000)
            return super().toarray(*args, **kwargs)

    table = GuardedArray(
        sparse.random(500, 20_000, density=0.002, random_state=np.random.default_rng(0))
    )
    assert len(screen.columns(table, groups=np.arange(500) % 2, calibration=None)) == 20_000


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_result_uses_input_column_names(library):
    frame = library.DataFrame(dict(zip(NAMES, TABLE.T, strict=True)))
    result = screen.columns(
        frame, library.DataFrame({"time": TARGET[:, 0]})["time"], **FIXED_RESAMPLING
    )
    assert get_row_keys(result) == [(name, "time") for name in NAMES]
    assert list(result.to_dict()) == list(result.to_pandas().columns) == FIELDS
    assert result.to_pandas().to_dict("list") == {f: get_column(result, f) for f in FIELDS}


@pytest.mark.parametrize(("name", "names"), [("pairs", NAMES), ("all-groups", list("zamb"))])
@pytest.mark.parametrize("field", ["effect", "pvalue"])
def test_matrix_is_symmetric_and_matches_rows(name, names, field):
    result = SCREENS[name](FRAME, **FIXED_RESAMPLING)
    matrix, upper = result.matrix(field), np.triu_indices(len(names), 1)
    assert list(result.names) == names
    assert matrix[upper].tolist() == matrix.T[upper].tolist() == get_column(result, field)


@every_screen
@pytest.mark.parametrize(
    "option",
    [
        {"test": "t"},
        {"adjust": "sidak"},
        {"alpha": 0},
        {"alpha": 1.5},
        {"n_resamples": 0},
        {"z": 1},
    ],
    ids=str,
)
def test_invalid_options_are_rejected(run, option):
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        run(TABLE, **option)


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: screen.columns(TABLE), "target"),
        (lambda: screen.columns(TABLE, TARGET, groups=GROUPS), "groups"),
        (lambda: screen.columns(TABLE, TARGET[1:]), "target"),
        (lambda: screen.columns(FRAME, pd.Series(TARGET[:, 0])[::-1]), "index"),
        (lambda: screen.pairs(TABLE, test="mmd"), "test"),
        (lambda: screen.groups(TABLE, GROUPS, test="hsic"), "test"),
        (lambda: screen.groups(TABLE, GROUPS[1:]), "groups"),
        (lambda: screen.groups(TABLE, GROUPS, control="absent"), "control"),
    ],
)
def test_invalid_arguments_are_rejected(call, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        call()


@pytest.mark.parametrize("use_executor", [False, True])
def test_errors_report_input_row_and_column(use_executor):
    table = TABLE.copy()
    table[7, 4] = np.inf
    with ThreadPoolExecutor(1) as threads:
        executor = threads if use_executor else None
        for run in SCREENS.values():
            with pytest.raises(ValueError, match="row 7, column 4"):
                run(table, executor=executor, **FIXED_RESAMPLING)


def test_pair_count_exceeding_memory_is_rejected():
    with pytest.raises(MemoryError, match="max_memory"):
        screen.pairs(np.zeros((3, 10**6)))


@pytest.mark.parametrize("run", SCREENS.values(), ids=SCREENS)
def test_generator_matches_seed_and_advances(run):
    generator = np.random.default_rng(7)
    first, second = (run(TABLE, **FIXED_RESAMPLING | {"rng": generator}) for _ in range(2))
    assert_same_screen(first, run(TABLE, **FIXED_RESAMPLING))
    assert get_column(first, "pvalue") != get_column(second, "pvalue")


def test_advanced_generator_does_not_overlap_sibling_streams():
    bit_generator, sibling_root = np.random.PCG64(1), np.random.PCG64(1)
    siblings = [sibling_root, *(sibling_root.jumped(k) for k in range(1, 9))]
    siblings += map(np.random.PCG64, np.random.SeedSequence(1).spawn(8))
    sibling_outputs = {word for sibling in siblings for word in sibling.random_raw(50_000).tolist()}
    for _ in range(3):
        screen.columns(
            TABLE, TARGET, **FIXED_RESAMPLING | {"rng": np.random.Generator(bit_generator)}
        )
        assert bit_generator.random_raw() not in sibling_outputs


@pytest.mark.parametrize(
    "options",
    [
        {"test": "energy_distance"},
        {"test": "energy_distance", "metric": "cosine", "exponent": 0.5},
        {"test": "energy_distance", "metric": "discrete"},
        {"test": "energy_distance", "confidence_level": 0.9},
        {"test": "energy_distance", "calibration": "approximate"},
        {"test": "mmd", "calibration": "cycles"},
        {"test": "mmd", "confidence_level": 0.9},
        {"test": "mmd", "bandwidth": "adaptive"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("width", "outlier_scale"), [(3, 1), (70, 1), (3, 1e9)])
def test_groups_against_rest_match_single_calls(options, width, outlier_scale):
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.repeat(range(5), [4, 17, 20, 30, 90]))
    data = (3 * rng.standard_normal((len(groups), width)) + (groups == 1)[:, None]).round() + 0.5
    data[0] *= outlier_scale
    data[5, 1], options = np.nan, FIXED_RESAMPLING | options | {"nan_policy": "omit"}
    result = screen.groups(data, groups, control=screen.REST, **options)
    test = CORE_TESTS[options.pop("test")]
    singles = [test(data[groups == g], data[groups != g], **options) for g in result.first]
    if options.get("calibration") == "approximate":
        # An approximate p-value is not a count, so it depends on rounding in the sums.
        assert result.pvalue == approx([single.pvalue for single in singles])
    else:
        assert_rows_match(result, singles)
    if "confidence_level" in options:
        assert result.effect_interval == approx([s.effect_interval for s in singles], 1e-6)
