"""Validation of precomputed input tolerates rounding noise and rejects the wrong matrix type."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.spatial.distance import cdist, pdist, squareform

from distkern import independence, screen

from .support import oracles
from .support.assertions import assert_same_result, assert_same_screen, run_on_all_backends
from .support.catalog import MONTE_CARLO, core_tests, kernel_tests
from .support.screens import GROUPS, SCREENS, TABLE, TARGET


def create_distances(test, n=37):
    """Returns distance matrices in which rows 2 and 5 coincide, and their keywords."""
    arrays, options = test.pool_arrays(test.create_data(n))
    for x in arrays:
        x[5] = x[2]
    return [oracles.compute_distances(x) for x in arrays], options | MONTE_CARLO


def add_noise(d, fraction):
    noisy = d + fraction * d.max() * np.diag(np.resize([1, -1, 0], len(d))).astype(d.dtype)
    noisy[2, 5] = noisy[5, 2] = -fraction * d.max()
    return noisy


@core_tests
@pytest.mark.parametrize(("dtype", "fraction"), [("f8", 1e-16), ("f8", 9e-7), ("f4", 9e-4)])
@pytest.mark.parametrize("convert", [np.array, np.asfortranarray, "condensed"])
def test_rounding_noise_is_treated_as_zero(test, dtype, fraction, convert):
    matrices, options = create_distances(test)
    matrices = [d.astype(dtype) for d in matrices]
    if convert == "condensed":
        convert = lambda d: squareform(d, checks=False)  # noqa: E731
    options["metric"] = "precomputed"
    if "exponent" in test.function.__doc__:
        options["exponent"] = 0.3
    noisy = [convert(add_noise(d, fraction)) for d in matrices]
    originals = [d.copy() for d in noisy]
    for result, expected in zip(
        *(run_on_all_backends(test, *inputs, **options) for inputs in (noisy, matrices)),
        strict=True,
    ):
        assert_same_result(result, expected)
    np.testing.assert_equal(noisy, originals)


@core_tests
@pytest.mark.parametrize(("dtype", "value"), [("f8", 2.0**-14), ("f4", 2.0**-4)])
@pytest.mark.parametrize("index", [(3, 3), (2, 5)])
def test_negative_entry_error_reports_value(test, dtype, value, index):
    matrices, options = create_distances(test)
    matrices[0][index] = matrices[0][index[::-1]] = -value
    with pytest.raises(ValueError, match=f"row {index[0]}, column {index[1]}") as caught:
        test(*(d.astype(dtype) for d in matrices), metric="precomputed", **options)
    assert float(str(caught.value).split(", ")[1]) == -value


@pytest.mark.parametrize(
    "create_matrix", [lambda w: 1 - np.corrcoef(w), lambda w: cdist(w, w, "cosine")]
)
def test_numpy_and_scipy_distance_matrices_are_accepted(create_matrix):
    d = create_matrix(TABLE)
    assert np.diag(d).any()
    clean = squareform(d, checks=False)
    test, options = independence.distance_covariance, {"metric": ("precomputed", "euclidean")}
    assert_same_result(*(test(m, TARGET, **options, **MONTE_CARLO) for m in (d, clean)), rel=1e-12)


@kernel_tests
@pytest.mark.parametrize("fraction", [0, 1e-16])
def test_distance_matrix_is_rejected_as_gram_matrix(test, fraction):
    matrices, options = create_distances(test)
    with pytest.raises(ValueError, match=r"zero diagonal.*metric"):
        test(*(add_noise(d, fraction) for d in matrices), kernel="precomputed", **options)
    assert test(*(0 * d for d in matrices), kernel="precomputed", **options).pvalue == 1


@core_tests
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "discrete"])
@pytest.mark.parametrize(("dtype", "fraction"), [("f8", 0), ("f4", 1e-4)])
def test_distance_matrix_is_rejected_as_coordinates(test, metric, dtype, fraction):
    matrices, options = create_distances(test)
    with pytest.raises(ValueError, match=r"precomputed.*pdist"):
        test(*(add_noise(d.astype(dtype), fraction) for d in matrices), metric=metric, **options)


@core_tests
def test_pdist_hint_treats_matrix_rows_as_features(test):
    matrices, options = create_distances(test)
    result = test(*map(pdist, matrices), metric="precomputed", **options)
    padded = (np.pad(d, [(0, 0), (0, 1)]) for d in matrices)
    assert_same_result(result, test(*padded, **options), rel=1e-10)


@pytest.mark.parametrize(
    "x", [np.zeros((6, 6)), 1 - np.eye(4), np.eye(6), np.eye(6) - 1, np.tri(6, k=-1)], ids=str
)
def test_other_square_arrays_are_accepted_as_coordinates(x):
    y = np.arange(len(x)) ** 2
    expected = oracles.compute_statistic("distance_covariance", x, y)
    assert independence.distance_covariance(x, y).statistic == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("run", SCREENS.values(), ids=SCREENS)
def test_screens_reject_distance_matrix_as_coordinates(run):
    with ThreadPoolExecutor(1) as threads:
        for executor in (None, threads):
            with pytest.raises(ValueError, match="pdist"):
                run(oracles.compute_distances(TABLE), executor=executor)


def test_screen_target_accepts_condensed_distances():
    options = {"metric": ("euclidean", "precomputed"), **MONTE_CARLO}
    forms = pdist(TARGET), squareform(pdist(TARGET))
    assert_same_screen(*(screen.columns(TABLE, convert, **options) for convert in forms))


@pytest.mark.parametrize("test", ["energy_distance", "ball_divergence", "mmd"])
@pytest.mark.parametrize("control", ["a", None])
def test_group_screens_accept_condensed_distances(test, control):
    options = {"metric": "precomputed", "test": test, "control": control, **MONTE_CARLO}
    expected = screen.groups(oracles.compute_distances(TABLE), GROUPS, **options)
    condensed = squareform(oracles.compute_distances(TABLE))
    with ThreadPoolExecutor(1) as threads:
        for executor in (None, threads):
            result = screen.groups(condensed, GROUPS, executor=executor, **options)
            assert_same_screen(result, expected)


LAYOUTS = {
    "by rows": lambda d: d,
    "by columns": np.asfortranarray,
    "float32": lambda d: d.astype(np.float32),
    "condensed": lambda d: squareform(d, checks=False),
}
# Large matrices are validated in tiles of 120 rows. Clusters change the row order.
CLUSTERS = {
    "rows": None,
    "swapped tiles": np.repeat([0, 1, 0, 1], 120),
    "scattered": np.arange(480) % 160,
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("clusters", CLUSTERS.values(), ids=CLUSTERS)
@pytest.mark.parametrize(("row", "column"), [(0, 1), (119, 120), (130, 300), (5, 479), (478, 479)])
def test_invalid_entry_is_detected_in_any_tile(layout, clusters, row, column):
    d = squareform(pdist(np.random.default_rng(0).standard_normal((480, 2))))
    invalid_entries = [(np.nan, "missing"), (np.inf, "infinite"), (-1.0, "negative entry")]
    for value, message in invalid_entries:
        d[row, column] = d[column, row] = value
        with pytest.raises(ValueError, match=message):
            independence.distance_covariance(
                layout(d), layout(d), metric="precomputed", clusters=clusters, calibration=None
            )


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("row", "column"), [(130, 300), (300, 130), (479, 0)])
@pytest.mark.parametrize(("value", "message"), [(99.0, "not symmetric"), (np.nan, "missing")])
def test_both_triangles_are_validated(order, row, column, value, message):
    x = np.random.default_rng(0).standard_normal((480, 2))
    d = np.array(squareform(pdist(x)), order=order)
    d[row, column] = value
    with pytest.raises(ValueError, match=message):
        independence.distance_correlation(d, x, metric=("precomputed", "euclidean"))
