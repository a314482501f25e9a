"""`clusters`, compared with reference subsampling, cluster means and replayed permutations."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from scipy.spatial.distance import pdist

from distkern import equality, independence, screen

from .support import oracles, replay
from .support.assertions import (
    approx,
    assert_matches_replay,
    assert_same_result,
    get_counts,
    run_on_all_backends,
)
from .support.catalog import (
    CORE_TESTS,
    MONTE_CARLO,
    core_tests,
    equality_tests,
    independence_tests,
    parametrize_tests,
)
from .support.designs import ClusterDesign, compute_cluster_matrix

# Clusters with even indices form the first group, and are smaller.
UNEVEN_SIZES = [3, 40, 4, 5, 4, 19, 6, 34, 10, 12, 1, 22, 9, 30, 3, 25, 7, 2, 18]


def create_clustered_data(test, sizes, width=2, seed=0):
    """Returns shuffled rows with a random effect per cluster, and their design keywords."""
    rng = np.random.default_rng(seed)
    clusters = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    arrays = [
        rng.normal(size=(len(clusters), width)) + rng.normal(size=(len(sizes), width))[clusters]
        for _ in range(test.array_count if test.is_paired else 1)
    ]
    return arrays, {"clusters": clusters} | ({} if test.is_paired else {"groups": clusters % 2})


def assert_matches_cluster_oracle(test, arrays, design, **options):
    result, expected = test(*arrays, **design, **options), ClusterDesign(test, arrays, **design)
    plan = expected.create_plan(result)
    if result.calibration == "exact":
        assert_matches_replay(result, replay.run_exact(plan))
    else:
        run_replay = replay.run_cycles if result.calibration == "cycles" else replay.run_monte_carlo
        assert_matches_replay(result, run_replay(plan, options["rng"], options["n_resamples"]))
    assert (result.n, result.n_clusters) == (len(expected.rows), len(expected.matrices[0]))
    return result


@core_tests
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("stratified", [False, True])
def test_subsampled_clusters_match_replay(test, width, stratified):
    arrays, design = create_clustered_data(test, UNEVEN_SIZES, width)
    if stratified:
        design["strata"] = design["clusters"] % 3 == 0
    assert assert_matches_cluster_oracle(test, arrays, design, **MONTE_CARLO).n < sum(UNEVEN_SIZES)


@parametrize_tests("distance_covariance", "hsic", "energy_distance", "mmd", "ball_divergence")
def test_small_permutation_sets_are_enumerated(test):
    result = assert_matches_cluster_oracle(
        test, *create_clustered_data(test, [2, 3, 2, 3, 9, 8, 8, 11])
    )
    assert (result.calibration, result.n_resamples) == ("exact", 24 * 24 if test.is_paired else 70)
    assert test.is_paired or result.sizes == (4, 4)


@parametrize_tests("energy_distance", "mmd")
@pytest.mark.parametrize("calibration", ["exact", "monte-carlo", "cycles"])
def test_studentized_clusters_match_replay(test, calibration):
    arrays, design = create_clustered_data(test, [2, 30, 3, 25, 9, 8, 8, 11, 4])
    design["groups"] = design["clusters"] < 2
    assert (
        assert_matches_cluster_oracle(
            test, arrays, design, **MONTE_CARLO | {"calibration": calibration}
        ).n_clusters
        == 9
    )


@pytest.mark.parametrize("name", ["energy_distance", "mmd", "permanova"])
def test_all_rows_are_kept_with_ten_clusters_per_group(name):
    (x,), design = create_clustered_data(CORE_TESTS["mmd"], [3, 30] * 10 + [2])
    assert getattr(equality, name)(x, **design, **MONTE_CARLO).n == len(x)


@core_tests
@pytest.mark.parametrize("small_sizes", [[3], [3, 2, 40], [45, 20]])
def test_small_clusters_do_not_shrink_large_ones(test, small_sizes):
    arrays, design = create_clustered_data(test, [100] * 12 + small_sizes, 1)
    assert test(*arrays, **design, calibration=None).n >= 1200


@core_tests
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("decimals", [0, 15])
def test_statistic_is_invariant_to_row_order_and_unit(test, width, decimals):
    arrays, design = create_clustered_data(test, UNEVEN_SIZES, width)
    arrays = [x.round(decimals) for x in arrays]
    expected = test(*arrays, **design, calibration=None)
    order = np.random.default_rng(1).permutation(sum(UNEVEN_SIZES))
    design = {name: labels[order] for name, labels in design.items()}
    result = test(*(x[order] for x in arrays), **design, calibration=None)
    assert (result.statistic, result.n) == (approx(expected.statistic), expected.n)
    assert expected.n < sum(UNEVEN_SIZES)
    rescaled = test(*(x[order] * 2.54 + 1 for x in arrays), **design, calibration=None)
    assert rescaled.zscore == pytest.approx(result.zscore, nan_ok=True)


def test_adaptive_mmd_uses_max_studentized_zscore():
    (x,), design = create_clustered_data(CORE_TESTS["mmd"], UNEVEN_SIZES)
    zscores = [
        equality.mmd(x, **design, bandwidth=width, **MONTE_CARLO).zscore for width in (0.5, 4.0)
    ]
    result = equality.mmd(x, **design, bandwidth={0.5, 4.0}, **MONTE_CARLO)
    assert result.statistic == approx(max(zscores))


@parametrize_tests("distance_covariance", "hsic", "energy_distance", "mmd")
def test_cycles_and_approximation_use_clusters_as_units(test):
    arrays, design = create_clustered_data(test, [4, 5] * 60)
    result = assert_matches_cluster_oracle(
        test, arrays, design, calibration="cycles", n_resamples=200, rng=7
    )
    assert result.n_resamples == 239
    resampled, approximated = (
        test(*arrays, **design, calibration=c, rng=7) for c in ("auto", "approximate")
    )
    assert approximated.calibration == "approximate"
    assert approximated.pvalue == pytest.approx(resampled.pvalue, abs=0.03)


@parametrize_tests("distance_covariance", "mmd")
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("sizes", [[400, 350, 390, 360, 300, 301], [1, 2, 3, 7, 11] * 70])
def test_large_input_matches_oracle_on_all_backends(test, width, sizes):
    arrays, design = create_clustered_data(test, sizes, width)
    plan = ClusterDesign(test, arrays, **design).create_plan(
        test(*arrays, **design, calibration=None)
    )
    for result in run_on_all_backends(test, *arrays, **design, calibration=None):
        assert result.statistic == approx(plan.score(plan.observed))


@pytest.mark.parametrize(
    ("name", "geometry"),
    [
        ("energy_distance", {"exponent": 0.5}),
        ("energy_distance", {"metric": "cosine"}),
        ("distance_multivariance", {"exponent": 1.5}),
        ("hsic", {"kernel": "laplacian", "bandwidth": (0.5, 3.0)}),
        ("dhsic", {"bandwidth": 0.3}),
        ("dhsic", {"bandwidth": 10.0}),
    ],
)
def test_measure_is_applied_before_aggregation(name, geometry):
    test = CORE_TESTS[name]
    arrays, design = create_clustered_data(test, UNEVEN_SIZES)
    result = test(*arrays, **design, **geometry, **MONTE_CARLO)
    plan = ClusterDesign(test, arrays, **design, **geometry).create_plan(result)
    assert_matches_replay(result, replay.run_monte_carlo(plan, 7, 199))


@core_tests
def test_precomputed_distances_match_coordinates(test):
    arrays, design = create_clustered_data(test, UNEVEN_SIZES)
    precomputed = test(*map(pdist, arrays), metric="precomputed", **design, **MONTE_CARLO)
    assert_same_result(precomputed, test(*arrays, **design, **MONTE_CARLO), 1e-10)


def test_precomputed_gram_matrix_matches_coordinates():
    (x,), design = create_clustered_data(CORE_TESTS["mmd"], [*UNEVEN_SIZES, 5, 6])
    gram = oracles.compute_matrix("mmd", x, bandwidth=2.0)
    precomputed = equality.mmd(gram, kernel="precomputed", **design, **MONTE_CARLO)
    assert_same_result(precomputed, equality.mmd(x, bandwidth=2.0, **design, **MONTE_CARLO), 1e-10)


@equality_tests
def test_negative_cluster_distances_are_not_clamped(test):
    (x,), design = create_clustered_data(test, [3] * 10)
    d = oracles.compute_distances(np.random.default_rng(1).permutation(x)) ** 4
    result = test(d, metric="precomputed", **design)
    means = oracles.compute_matrix(test.name, d, metric="precomputed")
    expected = ClusterDesign(test, [x], **design)
    codes = oracles.encode_labels(design["clusters"])
    expected.matrices = [compute_cluster_matrix(test.name, means, codes)]
    assert test.has_kernel or expected.matrices[0].min() < 0
    assert_matches_replay(result, replay.run_exact(expected.create_plan(result)))


@core_tests
@pytest.mark.parametrize("width", [1, 2])
def test_singleton_or_duplicate_row_clusters_match_unclustered_test(test, width):
    arrays, labels = test.pool_arrays(test.create_data(width=width))
    options = MONTE_CARLO | ({"bandwidth": 1.0} if test.has_kernel else {})
    plain = test(*arrays, **labels, **options)
    assert_same_result(test(*arrays, **labels, clusters=np.arange(24)[::-1], **options), plain)
    assert plain.n_clusters is None
    copies = np.repeat(np.arange(24), 3)
    labels = {name: codes[copies] for name, codes in labels.items()}
    result = test(*(x[copies] for x in arrays), **labels, clusters=copies, **options)
    assert get_counts(result)[1:] == get_counts(plain)[1:]
    assert result.statistic == approx(plain.statistic)


@core_tests
@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**1000])
def test_counts_are_scale_invariant(test, width, scale):
    arrays, design = create_clustered_data(test, UNEVEN_SIZES, width)
    scaled = test(*(x * scale for x in arrays), **design, **MONTE_CARLO)
    assert get_counts(scaled) == get_counts(test(*arrays, **design, **MONTE_CARLO))


@parametrize_tests("distance_covariance", "hsic", "energy_distance", "ball_divergence")
@pytest.mark.parametrize("width", [1, 2])
def test_clusters_with_permuted_rows_have_zero_distance(test, width):
    rng = np.random.default_rng(0)
    rows, clusters = rng.normal(size=(7, width)), np.repeat(np.arange(8), 7)
    x = np.concatenate([rng.permutation(rows) for _ in range(8)])
    other = {"y": rng.normal(size=56)} if test.is_paired else {"groups": clusters % 2}
    assert tuple(test(x, **other, clusters=clusters)) == (0, 1)


@pytest.mark.parametrize("width", [1, 2])
@pytest.mark.parametrize("offset", [0, 1000])
def test_ball_divergence_preserves_ties_of_decimal_clusters(width, offset):
    clusters = np.arange(60) // 3
    integers = np.random.default_rng(0).integers(0, 6, (60, 1))
    codes = oracles.encode_labels(clusters)
    exact = compute_cluster_matrix(
        "ball_divergence", oracles.compute_exact_distances(integers), codes
    )
    decimal = np.tile(integers, width) / 10 + offset
    result = equality.ball_divergence(
        decimal, groups=clusters % 2, clusters=clusters, **MONTE_CARLO
    )
    assert result.statistic == approx(oracles.ball_divergence(exact, np.arange(20) % 2))


def test_distance_correlation_uses_cluster_matrices():
    test = CORE_TESTS["distance_covariance"]
    arrays, design = create_clustered_data(test, UNEVEN_SIZES)
    result, matrices = test(*arrays, **design), ClusterDesign(test, arrays, **design).matrices
    assert result.dcor == approx(oracles.distance_correlation(*matrices))
    assert result.dcov**2 == approx(oracles.distance_covariance(*matrices) / len(UNEVEN_SIZES))
    assert result.dcor2_unbiased == approx(oracles.compute_unbiased_dcor2(*matrices))


@parametrize_tests("energy_distance", "mmd")
def test_effect_and_witness_are_computed_per_cluster(test):
    arrays, design = create_clustered_data(test, UNEVEN_SIZES)
    result = test(*arrays, **design, confidence_level=0.9)
    expected = ClusterDesign(test, arrays, **design)
    kind = {"kernel" if test.has_kernel else "metric": "precomputed"}
    plain = test(*expected.matrices, groups=expected.groups, **kind)
    assert result.effect_corrected == approx(plain.effect_corrected)
    assert result.effect_interval[0] <= result.effect_corrected < result.effect_interval[1]
    codes = oracles.encode_labels(design["clusters"])
    assert result.witness[expected.rows] == approx(plain.witness[codes[expected.rows]])
    assert np.isnan(np.delete(result.witness, expected.rows)).all()


def test_separate_samples_use_concatenated_clusters():
    (x,), design = create_clustered_data(CORE_TESTS["mmd"], UNEVEN_SIZES)
    order = np.argsort(design["groups"], kind="stable")
    x, groups, clusters = x[order], design["groups"][order], design["clusters"][order]
    separate = equality.mmd(x[groups == 0], x[groups == 1], clusters=clusters, **MONTE_CARLO)
    assert_same_result(separate, equality.mmd(x, groups=groups, clusters=clusters, **MONTE_CARLO))


@core_tests
def test_incomplete_rows_are_omitted_before_subsampling(test):
    arrays, design = create_clustered_data(test, UNEVEN_SIZES)
    expected = test(
        *(x[2:] for x in arrays), **{k: v[2:] for k, v in design.items()}, **MONTE_CARLO
    )
    design["clusters"] = design["clusters"].astype(float)
    arrays[0][0, 0] = design["clusters"][1] = np.nan
    assert_same_result(test(*arrays, **design, nan_policy="omit", **MONTE_CARLO), expected)


@equality_tests
def test_crossed_design_requires_donors_as_strata(test):
    donor, condition = np.repeat(np.arange(6), 8), np.arange(48) % 2
    x = np.random.default_rng(0).normal(size=48) + 10 * donor + 3 * condition
    with pytest.raises(ValueError, match=r"groups must be constant.*rows 0 and 1.*donor as strata"):
        test(x, groups=condition, clusters=donor)
    both = np.column_stack([donor, condition])
    result = test(x, groups=condition, clusters=both, strata=donor)
    assert (result.n_resamples, result.n_clusters) == (64, 12)


@core_tests
def test_strata_must_be_constant_inside_clusters(test):
    arrays, design = create_clustered_data(test, UNEVEN_SIZES)
    with pytest.raises(ValueError, match="strata must be constant within each of the clusters"):
        test(*arrays, **design, strata=np.arange(sum(UNEVEN_SIZES)) % 2)


@independence_tests
@pytest.mark.parametrize("calibration", ["cycles", "approximate"])
def test_multiple_size_classes_require_monte_carlo(test, calibration):
    arrays, design = create_clustered_data(test, UNEVEN_SIZES)
    is_multiway_cycles = calibration == "cycles" and len(arrays) > 2
    cause = "three or more blocks" if is_multiway_cycles else "clusters of unequal sizes"
    with pytest.raises(ValueError, match=f"calibration .*{cause}"):
        test(*arrays, **design, calibration=calibration)


def test_block_determined_by_cluster_size_is_rejected():
    (x, _), design = create_clustered_data(CORE_TESTS["hsic"], [2, 20] * 4)
    with pytest.raises(
        ValueError, match=r"clusters allow no permutation that changes the data.*similar size"
    ):
        independence.hsic(x, design["clusters"] % 2, **design)


def test_too_few_clusters_raise_or_warn():
    x = np.arange(60.0)
    with pytest.raises(ValueError, match=r"x has too few clusters: 1 \(minimum 2\)"):
        independence.hsic(x, x, clusters=np.zeros(60))
    with pytest.raises(ValueError, match="group of row 40 has too few clusters: 1"):
        equality.mmd(x, groups=x // 40, clusters=x // 20)
    with pytest.warns(UserWarning, match=r"6 clusters .* 0\.1, so 0\.05 is unattainable") as caught:
        equality.energy_distance(x, groups=x // 30, clusters=x // 10)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match=r"minimum p-value is 0\.0625"):
        equality.energy_distance(x, groups=x // 6 % 2, clusters=x // 6, strata=x // 12)
    with pytest.warns(UserWarning, match=r"minimum p-value is 0\.167"):
        independence.hsic(x, x, clusters=x // 20)


@parametrize_tests("distance_covariance", "hsic", "energy_distance", "mmd", "ball_divergence")
def test_column_screen_matches_single_calls(test):
    (table, *target), design = create_clustered_data(test, UNEVEN_SIZES, 3)
    table[:30, 1] = np.nan
    options = design | MONTE_CARLO | {"nan_policy": "omit", "stop_after": 20}
    result = screen.columns(table, *target, test=test.name, **options)
    for k, column in enumerate(table.T):
        single = test(column, *target, **options)
        assert (result.statistic[k], result.pvalue[k], result.n[k]) == (*single, single.n)


@pytest.mark.parametrize("pooled", [False, True])
def test_group_screen_matches_single_calls(pooled):
    (x,), design = create_clustered_data(CORE_TESTS["mmd"], UNEVEN_SIZES, 70)
    clusters, groups = design["clusters"], design["clusters"] % 3
    with ThreadPoolExecutor(1) as pool:
        executor = pool if pooled else None
        result = screen.groups(x, groups, control=0, clusters=clusters, executor=executor)
    for k, group in enumerate(result.first):
        rows = np.r_[np.flatnonzero(groups == group), np.flatnonzero(groups == 0)]
        single = equality.energy_distance(x[rows], groups=groups[rows], clusters=clusters[rows])
        assert (result.statistic[k], result.pvalue[k], result.n[k]) == (*single, single.n)


@pytest.mark.parametrize("name", ["permanova", "partial_distance_covariance"])
def test_hint_for_given_that_varies_inside_clusters_works(name):
    (x,), design = create_clustered_data(CORE_TESTS["mmd"], [6] * 12)
    clusters, given = design["clusters"], x[:, 0]
    run_test = partial(equality.permanova, x[:, 1], **design)
    if name != "permanova":
        run_test = partial(getattr(independence, name), x[:, 1], x**2, clusters=clusters)
    with pytest.raises(ValueError, match=r"given must be constant.*its cluster's mean"):
        run_test(given=given)
    means = np.bincount(clusters, given) / 6
    assert run_test(given=means[clusters]).n_clusters == 12


@pytest.mark.parametrize("keyword", ["given", "strata"])
def test_hint_for_labels_that_vary_inside_clusters_works(keyword):
    x, clusters, kind = np.sin(np.arange(72)), np.arange(72) // 6, np.arange(72) % 2 == 0
    options = {"groups": clusters % 2, "clusters": clusters, keyword: kind}
    with pytest.raises(ValueError, match=r"test each \w+'s rows separately"):
        equality.permanova(x, **options)
    result = equality.permanova(x[kind], **{name: values[kind] for name, values in options.items()})
    assert result.n_clusters == 12
