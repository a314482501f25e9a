"""PERMANOVA, compared with its formula and the R packages vegan and energy."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from scipy.spatial.distance import pdist, squareform

from distkern.equality import permanova

from .support import replay
from .support.catalog import MONTE_CARLO
from .support.datasets import FIXTURES, create_covariate_data
from .support.oracles import compute_distance_powers
from .support.replay import PermanovaPlan

CASES = json.loads((FIXTURES / "covariate_values.json").read_text())


@pytest.mark.parametrize("case", [case for case in CASES if case["test"] == "permanova"])
def test_statistics_match_r_packages(case):
    table = pd.read_csv(FIXTURES / case["data"], comment="#")
    options = {"groups": table[case["groups"]], "exponent": case.get("exponent", 2)}
    if "distances" in case:
        data = pdist(table.loc[:, "malic_acid":"proline"], "braycurtis")
        options["metric"] = "precomputed"
    else:
        data = table.drop(columns=case["groups"])
    if case.get("given"):
        options["given"] = table[["alcohol"]].assign(third=(table.index % 3).astype(str))
    result = permanova(data, **options)
    for name, value in case["expect"].items():
        assert getattr(result, name) == pytest.approx(value, rel=1e-10)


def assert_matches_plan(result, plan, expected):
    assert result.df == plan.df
    actual = result.statistic, result.r_squared, result.effect_corrected
    assert actual == pytest.approx((plan.statistic, plan.r_squared, plan.corrected), rel=1e-9)
    assert result.robust_statistic == pytest.approx(expected.statistic, rel=1e-9)
    assert result.sum_of_squares == pytest.approx(plan.between, rel=1e-9)
    assert (result.exceedances, result.pvalue) == (expected.exceedances, expected.pvalue)


@pytest.mark.parametrize(("n", "groups"), [(13, 2), (50, 3), (131, 12)])
@pytest.mark.parametrize(
    ("columns", "exponent"),
    [([], 2), ([], 0.5), (["age"], 2), (["site"], 1), (["age", "site"], 2)],
    ids=str,
)
@pytest.mark.parametrize("stratified", [False, True])
@pytest.mark.parametrize("equal_var", [False, True])
def test_counts_match_replay(n, groups, columns, exponent, stratified, equal_var):
    rows, labels, given = create_covariate_data(n, groups)
    given, strata = given[columns] if columns else None, np.arange(n) % 2 if stratified else None
    options = {"exponent": exponent, "strata": strata, "equal_var": equal_var}
    result = permanova(rows, groups=labels, given=given, **options, **MONTE_CARLO)
    studentized = exponent == 2 and not equal_var
    plan = PermanovaPlan(
        compute_distance_powers(rows, exponent), labels, given, strata, studentized, not equal_var
    )
    assert_matches_plan(result, plan, replay.run_monte_carlo(plan, 7, 199))
    is_exceedance = result.null_distribution > result.statistic * (1 - 1e-6)
    assert is_exceedance.sum() == result.exceedances


@pytest.mark.parametrize("options", [{}, {"workers": 1, "max_memory": 4 << 20}])
@pytest.mark.parametrize("stratified", [False, True])
def test_quadratic_form_backend_matches_replay(options, stratified):
    rows, labels, given = create_covariate_data(610)
    strata = np.arange(610) % 2 if stratified else None
    options = MONTE_CARLO | options | {"n_resamples": 49, "strata": strata}
    result = permanova(rows, groups=labels, given=given[["age"]], **options)
    plan = PermanovaPlan(compute_distance_powers(rows, 2), labels, given[["age"]], strata)
    assert_matches_plan(result, plan, replay.run_monte_carlo(plan, 7, 49))
    assert 0 < result.exceedances < 49


@pytest.mark.parametrize("stop_after", [None, 10])
def test_cycles_match_replay(stop_after):
    rows, labels, _ = create_covariate_data(53)
    rows = np.random.default_rng(0).permutation(rows)
    options = MONTE_CARLO | {"calibration": "cycles", "stop_after": stop_after}
    plan = PermanovaPlan(compute_distance_powers(rows, 2), labels)
    expected = replay.run_cycles(plan, 7, 199, stop_after)
    assert_matches_plan(permanova(rows, groups=labels, **options), plan, expected)


@pytest.mark.parametrize("adjusted", [False, True])
def test_small_permutation_set_is_enumerated(adjusted):
    rows, labels, given = create_covariate_data(6, 2)
    given = given[["age"]] if adjusted else None
    result, plan = (
        permanova(rows, groups=labels, given=given),
        PermanovaPlan(compute_distance_powers(rows, 2), labels, given),
    )
    expected = replay.run_exact(plan)
    assert (result.calibration, result.pvalue) == ("exact", pytest.approx(expected.pvalue))


@pytest.mark.parametrize("equal_var", [False, True])
def test_zscore_uses_equivalent_sum_of_squares(equal_var):
    rows, labels, _ = create_covariate_data(6, 2)
    result = permanova(rows, groups=labels, equal_var=equal_var)
    plan = PermanovaPlan(compute_distance_powers(rows, 2), labels, studentized=False)
    ratios = np.append(replay.run_exact(plan).null, result.robust_statistic)
    *null, observed = ratios / (ratios + plan.df[1] / plan.df[0])
    assert result.zscore == pytest.approx((observed - np.mean(null)) / np.std(null))


def simulate_sparse_counts(sizes, seed=0):
    """Most resamples give a small group of zeros, so the denominator's lower bound applies."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return rng.poisson(0.15, (len(labels), 2)) * rng.lognormal(size=(len(labels), 1)), labels


@pytest.mark.parametrize("sizes", [(4, 60), (60, 3, 1, 2), (1, 30), (2, 2, 1, 1, 40)], ids=str)
@pytest.mark.parametrize("calibration", ["monte-carlo", "cycles"])
@pytest.mark.parametrize("seed", range(3))
def test_denominator_bound_and_singletons_match_replay(sizes, calibration, seed):
    rows, labels = simulate_sparse_counts(sizes, seed)
    result = permanova(rows, groups=labels, **MONTE_CARLO | {"calibration": calibration})
    plan = PermanovaPlan(compute_distance_powers(rows, 2), labels)
    run_replay = replay.run_cycles if calibration == "cycles" else replay.run_monte_carlo
    assert_matches_plan(result, plan, run_replay(plan, 7, 199))


@pytest.mark.parametrize("sizes", [(4, 60), (60, 3, 1, 2), (5, 405)], ids=str)
@pytest.mark.parametrize("metric", ["euclidean", "braycurtis"])
@pytest.mark.parametrize("seed", range(2))
def test_denominator_bound_with_covariates_matches_replay(sizes, metric, seed):
    rows, labels = simulate_sparse_counts(sizes, seed)
    given = np.random.default_rng(seed).normal(size=len(rows))
    distances = squareform(pdist(rows + 0.1, metric))
    data = {"euclidean": rows, "braycurtis": distances}[metric]
    options = {"metric": "euclidean" if data is rows else "precomputed", "n_resamples": 99}
    result = permanova(data, groups=labels, given=given, **MONTE_CARLO | options)
    plan = PermanovaPlan(distances**2, labels, given)
    assert_matches_plan(result, plan, replay.run_monte_carlo(plan, 7, 99))


def test_nearly_balanced_design_matches_replay():
    rng = np.random.default_rng(1)
    rows, given, labels = rng.normal(size=(420, 3)), rng.normal(size=420), np.arange(420) % 2
    options = MONTE_CARLO | {"n_resamples": 99, "metric": "precomputed"}
    result = permanova(pdist(rows), groups=labels, given=given, **options)
    plan = PermanovaPlan(compute_distance_powers(rows, 2), labels, given)
    assert_matches_plan(result, plan, replay.run_monte_carlo(plan, 7, 99))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("adjusted", [False, True])
def test_negative_sum_of_squares_matches_replay(seed, adjusted):
    rng = np.random.default_rng(seed)
    labels = np.repeat([0, 1], [4, 20])
    distances = squareform(rng.uniform(1, 2, 276)) * np.where(labels[:, None] == labels, 1, 0.85)
    given = rng.normal(size=24) if adjusted else None
    result = permanova(distances, groups=labels, given=given, metric="precomputed", **MONTE_CARLO)
    plan = PermanovaPlan(distances**2, labels, given)
    assert result.statistic < 0
    assert_matches_plan(result, plan, replay.run_monte_carlo(plan, 7, 199))


def test_two_groups_on_one_column_give_welchs_statistic():
    rng = np.random.default_rng(0)
    samples = 3 * rng.normal(size=10), rng.normal(size=40)
    expected = stats.ttest_ind(*samples, equal_var=False).statistic ** 2
    assert permanova(*samples).robust_statistic == pytest.approx(expected)


@pytest.mark.parametrize("calibration", ["auto", "exact", "approximate"])
def test_pairs_in_given_are_permuted_within_pairs(calibration):
    index = np.arange(24)
    rows = np.random.default_rng(0).normal(size=(24, 200)) + (index % 2 / 4)[:, None]
    options = {"groups": index % 2, "calibration": calibration}
    result = permanova(rows, given=(index // 2).astype(str), **options)
    expected = permanova(rows, groups=index % 2, strata=index // 2)
    assert (result.n_resamples, result.pvalue) == (2**12, expected.pvalue)


def test_bias_of_denominator_is_corrected_within_cells():
    labels, sites = np.repeat([0, 1], [10, 20]), (np.arange(30) % 3).astype(str)
    rows = np.random.default_rng(3).normal(size=(30, 400)) * np.where(labels, 1, 3)[:, None]
    result = permanova(rows, groups=labels, given=sites, **MONTE_CARLO)
    plan = PermanovaPlan(compute_distance_powers(rows, 2), labels, sites)
    expected = replay.run_monte_carlo(plan, 7, 199)
    weights = np.diag(plan.h) / np.diag(plan.e)
    dispersions = np.diag(plan.e @ plan.residuals @ plan.e) / np.diag(plan.e)
    bias = np.sum((np.eye(30) - plan.e) ** 2 * (weights - weights[:, None]) * dispersions)
    threshold = plan.between / (plan.between / expected.statistic + bias)
    assert result.robust_statistic == pytest.approx(expected.statistic)
    assert result.exceedances == np.sum(expected.null >= threshold) > expected.exceedances


def test_equal_var_must_be_boolean():
    with pytest.raises(TypeError, match="equal_var must be True or False"):
        permanova([1, 2, 3], [4, 5], equal_var="no")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_non_euclidean_distances_match_replay(dtype):
    rows, labels, given = create_covariate_data(70)
    distances = squareform(pdist(np.abs(rows), "braycurtis")).astype(dtype)
    result = permanova(distances, groups=labels, given=given, metric="precomputed", **MONTE_CARLO)
    plan = PermanovaPlan(distances.astype(float) ** 2, labels, given)
    assert_matches_plan(result, plan, replay.run_monte_carlo(plan, 7, 199))


def test_single_column_matches_anova():
    samples = [np.random.default_rng(size).normal(size=size) for size in (5, 40, 1)]
    assert permanova(*samples).statistic == pytest.approx(stats.f_oneway(*samples).statistic)


@pytest.mark.parametrize(
    "transform",
    [
        lambda given: pl.DataFrame(given.to_dict("list")),
        lambda given: given.assign(age=given.age * 1e200),
        lambda given: given.assign(age=given.age + 1e4),
        lambda given: given.assign(twice=2 * given.age, one=1.0, first=given.site == "a"),
    ],
)
def test_result_depends_only_on_span_of_given(transform):
    rows, labels, given = create_covariate_data(60)
    result, expected = (
        permanova(rows, groups=labels, given=covariates, **MONTE_CARLO)
        for covariates in (transform(given), given)
    )
    assert (result.df, result.exceedances) == (expected.df, expected.exceedances)
    assert result.statistic == pytest.approx(expected.statistic, rel=1e-9)


def test_separate_samples_use_concatenated_given():
    rows, labels, given = create_covariate_data(40, 2)
    order = np.argsort(labels, kind="stable")
    rows, labels, age = rows[order], labels[order], given.age.to_numpy()[order]
    result = permanova(rows[labels == 0], rows[labels == 1], given=age, **MONTE_CARLO)
    assert tuple(result) == tuple(permanova(rows, groups=labels, given=age, **MONTE_CARLO))


def test_rows_with_missing_given_are_omitted():
    rows, labels, given = create_covariate_data(40)
    incomplete = given.assign(age=given.age.where(given.index >= 3))
    with pytest.raises(ValueError, match="given"):
        permanova(rows, groups=labels, given=incomplete)
    result = permanova(rows, groups=labels, given=incomplete, nan_policy="omit", **MONTE_CARLO)
    expected = permanova(rows[3:], groups=labels[3:], given=given[3:], **MONTE_CARLO)
    assert tuple(result) == pytest.approx(tuple(expected))


def test_clustered_test_matches_test_of_cluster_means():
    _, labels, given = create_covariate_data(24)
    clusters = np.repeat(np.arange(24), 5)
    rows = np.random.default_rng(0).normal(size=(120, 3))
    options = {"groups": labels[clusters], "clusters": clusters, **MONTE_CARLO}
    result = permanova(rows, given=given.age.to_numpy()[clusters], **options)
    expected = permanova(
        rows.reshape(24, 5, 3).mean(1), groups=labels, given=given.age, **MONTE_CARLO
    )
    assert tuple(result) == pytest.approx(tuple(expected))
    assert (result.n, result.n_clusters, result.df) == (120, 24, expected.df)
    with pytest.raises(ValueError, match="given"):
        permanova(rows, given=rows[:, 0], **options)


@pytest.mark.parametrize("adjusted", [False, True])
def test_approximate_pvalue_matches_monte_carlo(adjusted):
    rows, labels, given = create_covariate_data(300)
    options = {"groups": np.roll(labels, 1), "given": given if adjusted else None, "rng": 0}
    result = permanova(rows, calibration="approximate", **options)
    assert result.calibration == "approximate"
    assert result.pvalue == pytest.approx(permanova(rows, **options).pvalue, abs=0.03)


@pytest.mark.parametrize("given", [None, np.sin(np.arange(30.0))])
def test_zero_sums_of_squares_give_zero_or_infinite_statistic(given):
    labels = np.arange(30) % 3
    rows = np.ones(30) if given is None else 3 * given
    assert tuple(permanova(rows, groups=labels, given=given)) == (0, 1)
    assert tuple(permanova(labels + rows, groups=labels, given=given, **MONTE_CARLO)) == (
        np.inf,
        0.005,
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"given": np.arange(30) % 4}, r"4 different integers.*astype\(str\).*astype\(float\)"),
        ({"given": pl.DataFrame({"batch": np.arange(30) % 20})}, "column 'batch'"),
        ({"given": (np.arange(30) % 6).astype(str)}, "groups are determined by given"),
        ({"given": np.arange(30.0), "exponent": 1}, "strata.*conditional_hsic"),
        ({"given": np.arange(30.0), "calibration": "cycles"}, "cycles.*given"),
        ({"given": np.arange(29.0)}, "given has 29 rows"),
        ({"given": np.eye(30)[:, 1:28] + 0.0}, "rows"),
        ({"exponent": 2.1}, "exponent"),
        ({"exponent": 0}, "exponent"),
        ({"confidence_level": 0.9}, "confidence_level"),
        ({"serial": True}, "serial"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        permanova(create_covariate_data(30)[0], groups=np.arange(30) % 3, **options)


def test_negative_residual_is_rejected():
    given = np.arange(12.0)
    options = {"groups": np.arange(12) % 2, "given": given, "metric": "precomputed"}
    with pytest.raises(ValueError, match="negative residual"):
        permanova(pdist(given[:, None]) ** 2, **options)


@pytest.mark.parametrize(
    ("n_resamples", "expected_calibration"), [(999, "monte-carlo"), (9999, "cycles")]
)
def test_auto_calibration_includes_cost_of_precomputed_matrix(n_resamples, expected_calibration):
    rows, options = np.random.default_rng(0).normal(size=(1000, 2)), {"n_resamples": n_resamples}
    options["groups"] = np.arange(1000) % 2
    assert permanova(rows, **options).calibration == "cycles"
    assert (
        permanova(pdist(rows), metric="precomputed", **options).calibration == expected_calibration
    )


@pytest.mark.parametrize("calibration", ["monte-carlo", "cycles"])
def test_hundreds_of_groups_match_replay(calibration):
    labels = np.minimum(np.arange(540) // 2, 259)
    rows = np.random.default_rng(0).normal(size=(540, 2))
    options = MONTE_CARLO | {"n_resamples": 29, "calibration": calibration, "exponent": 1}
    result = permanova(rows, groups=labels, **options)
    plan = PermanovaPlan(compute_distance_powers(rows), labels, studentized=False)
    run_replay = replay.run_cycles if calibration == "cycles" else replay.run_monte_carlo
    expected = run_replay(plan, 7, 29)
    assert_matches_plan(result, plan, expected)
    null = permanova(rows, groups=labels, exponent=1, strata=np.zeros(540), rng=0)
    assert result.zscore == pytest.approx(null.zscore, abs=0.06)


def test_memory_is_linear_in_group_count():
    rows = np.random.default_rng(0).normal(size=(20_000, 1))
    options = {"n_resamples": 9, "max_memory": 64 << 20, "rng": 0}
    result = permanova(rows, groups=np.arange(20_000) // 2, **options)
    pairs = rows.reshape(-1, 2)
    expected = 2 * pairs.mean(1).var(ddof=1) / pairs.var(1, ddof=1).mean()
    assert result.statistic == pytest.approx(expected)
