"""`conditional_hsic`: its last stage against a literal replay, its invariances and its inputs."""

import signal
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

import distkern
from audit.conditional_designs import simulate_design
from distkern.independence import conditional_hsic

MONTE_CARLO = {"calibration": "monte-carlo", "n_resamples": 299, "rng": 7}
SHAPES = ["sine", "heavy", "binary", "levels", "bent", "jump", "counts", "several"]
ROUGH = ["largest", "octants", "layered", "codes", "bits", "two of fifteen"]


def simulate_blocks(design="product", n=300, seed=0, link=None):
    return simulate_design(design, n, np.random.default_rng(seed), link)


def run_test(x, y, z, **options):
    return conditional_hsic(x, y, given=z, **options)


def compute_literal_features(column):
    """With nothing given, the features of a column that is close to normal."""
    u = column - column.mean()
    u /= 1.25 * np.abs(u).mean()
    u /= np.sqrt(1 + (u / 1.7) ** 2)
    q, r = np.linalg.qr(np.vander(u, 5, increasing=True))
    return (q * np.sign(np.diag(r)))[:, 1:] * np.sqrt(len(u))


def compute_literal_scores(x, y, draws, seed):
    n, weights = len(x), np.array([1, 0.7, 0.4, 0.25])
    terms = np.einsum(
        "ia,ib->iab", compute_literal_features(x), compute_literal_features(y)
    ).reshape(n, -1)
    # Draws make up for the fitted means, and have a floor on each term's variance.
    enlarged = np.sqrt(np.maximum(1, 0.7 / (terms**2).mean(0)))
    terms *= np.sqrt(np.outer(weights, weights).ravel() / n)
    drawn = terms * enlarged * (n / (n - 1)) ** 0.4
    rng, signs = np.random.default_rng(seed), np.where(np.arange(n) < n / 2, 1, -1)
    sums = np.vstack([terms.sum(0), [rng.permutation(signs) @ drawn for _ in range(draws)]])
    scores = []
    for part in (slice(1), slice(1, None)):
        kernel = drawn[:, part] @ drawn[:, part].T
        mean, variance = np.trace(kernel), 4 * (np.triu(kernel, 1) ** 2).sum()
        spread = np.sqrt(variance) / (3 * mean)
        normal = (np.cbrt((sums[:, part] ** 2).sum(1) / mean) - 1 + spread**2) / spread
        scores.append(np.maximum(7 / 9 + normal * np.sqrt(2 / 9), 0) ** 3)
    statistic, *null = np.max(scores, axis=0)
    return statistic, np.array(null)


@pytest.mark.parametrize("n", [60, 201, 1100])
def test_exceedance_count_matches_literal_replay(n):
    x, y = np.random.default_rng(n).uniform(size=(2, n))
    statistic, null = compute_literal_scores(x, y, 299, 7)
    result = run_test(x, y, None, **MONTE_CARLO)
    assert result.statistic == pytest.approx(statistic, rel=1e-8)
    np.testing.assert_allclose(result.null_distribution, null, rtol=1e-7, atol=1e-12)
    assert 0 < result.exceedances == (null >= statistic).sum() < 299
    assert result.pvalue == (result.exceedances + 1) / 300
    stopped = run_test(x, y, None, **MONTE_CARLO, stop_after=3)
    assert stopped.n_resamples == np.flatnonzero(null >= statistic)[2] + 1


@pytest.mark.parametrize("design", SHAPES)
def test_approximate_pvalue_matches_monte_carlo(design):
    blocks = simulate_blocks(design, 500)
    approximate, sampled = run_test(*blocks), run_test(*blocks, calibration="monte-carlo", rng=1)
    assert (approximate.calibration, approximate.n_resamples) == ("approximate", 0)
    assert (
        approximate.statistic == sampled.statistic == run_test(*blocks, calibration=None).statistic
    )
    assert approximate.pvalue == pytest.approx(sampled.pvalue, abs=0.03)


# The last three hold several proposed bases at once.
@pytest.mark.parametrize(
    ("design", "mebibytes"), [("bent", 60), ("jump", 200), ("several", 200), ("largest", 200)]
)
def test_result_is_independent_of_workers_and_max_memory(design, mebibytes):
    blocks = simulate_blocks(design, 3500)
    first = run_test(*blocks, workers=1, **MONTE_CARLO)
    other = run_test(*blocks, workers=3, max_memory=mebibytes << 20, **MONTE_CARLO)
    assert (other.statistic, other.pvalue) == (first.statistic, first.pvalue)
    assert np.array_equal(other.null_distribution, first.null_distribution)
    assert run_test(*blocks, workers=1).pvalue == run_test(*blocks, workers=2).pvalue


@pytest.mark.parametrize("name", distkern.instruction_sets())
def test_instruction_sets_agree(name, monkeypatch):
    expected = run_test(*simulate_blocks("bent")).pvalue
    monkeypatch.setenv("DISTKERN_SIMD", name)
    assert run_test(*simulate_blocks("bent")).pvalue == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("design", SHAPES + ROUGH)
@pytest.mark.parametrize("unit", [-3.7, 1e-200, 1e250])
def test_pvalue_is_invariant_to_scale_offset_and_argument_order(design, unit):
    x, y, z = simulate_blocks(design)
    units = unit * (-2.1) ** np.arange(z.shape[1])
    moved = run_test(unit * (y - 40), (x + 7) / unit, (z + 100) * units)
    assert moved.pvalue == pytest.approx(run_test(x, y, z).pvalue, rel=1e-4)


@pytest.mark.parametrize("design", ["sine", "spread", "jump", "stairs", "corner", "quiet"])
def test_confounding_is_removed(design):
    # Of 40 true nulls, eight or more are rejected with a chance of 0.0007.
    assert (
        sum(run_test(*simulate_blocks(design, seed=seed)).pvalue <= 0.05 for seed in range(40)) < 8
    )
    assert run_test(*simulate_blocks(design, 1000)[:2], None).pvalue < 0.01


@pytest.mark.parametrize("design", ROUGH)
def test_rough_confounding_keeps_error_rate_and_power(design):
    # Of 30 true nulls, seven or more are rejected with a chance of 0.0006.
    assert (
        sum(run_test(*simulate_blocks(design, 200, seed)).pvalue <= 0.05 for seed in range(30)) < 7
    )
    x, y, z = simulate_blocks(design, 600)
    shared = 0.5 * np.random.default_rng(1).normal(size=600)
    assert run_test(x + shared, y + shared, z).pvalue < 1e-4


@pytest.mark.parametrize(("design", "n"), [("loud half", 4000), ("rounded", 1000)])
def test_error_rate_holds_at_large_sample_sizes(design, n):
    # Of ten true nulls, three or more are rejected with a chance of 0.0001.
    assert sum(run_test(*simulate_blocks(design, n, seed)).pvalue <= 0.01 for seed in range(10)) < 3


@pytest.mark.parametrize(("n", "count"), [(200, 12), (600, 1)])
def test_maximum_of_four_columns_is_determined(n, count):
    assert {run_test(*simulate_blocks("noiseless", n, seed)).pvalue for seed in range(count)} == {1}


@pytest.mark.parametrize("link", ["linear", "square", "signed"])
def test_each_dependence_type_is_detected(link):
    assert run_test(*simulate_blocks("bent", 2000, link=link)).pvalue < 1e-6


def test_rare_events_that_never_coincide_are_not_significant():
    x, y = np.zeros((2, 200))
    x[:12], y[12:24] = 1, 1
    assert run_test(x, y, None).pvalue > 0.2


def test_dependence_is_detected_in_wide_blocks_and_column_pairs():
    rng = np.random.default_rng(0)
    x, (z, f) = rng.normal(size=(800, 60)), rng.normal(size=(2, 800))
    assert run_test(x + z[:, None], x[:, 57] + z + f / 2, z).pvalue < 1e-6
    assert run_test(x + z[:, None], z + f / 2, z).pvalue > 0.01
    assert run_test(x[:, :2], np.sign(x[:, 0] * x[:, 1]) + f / 2, z).pvalue < 1e-6


def test_the_last_of_many_given_columns_is_accounted_for():
    rng = np.random.default_rng(0)
    z, (e, f) = rng.normal(size=(400, 150)), rng.normal(size=(2, 400))
    x, y = z[:, -1] ** 2 + e / 2, z[:, -1] ** 2 + f / 2
    assert run_test(x, y, z).pvalue > 0.01
    assert run_test(x, y + e, z).pvalue < 1e-4


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a,
        lambda a, b: 0 * a,
        lambda a, b: 3 * a - b,
        lambda a, b: a > 0.3,
        lambda a, b: np.sin(a) * b,
        lambda a, b: np.exp(a + b),
        lambda a, b: np.floor(a),
        lambda a, b: np.round(3 * (a + b)),
        lambda a, b: abs(a),
    ],
)
@pytest.mark.parametrize("options", [{}, MONTE_CARLO])
def test_determined_block_has_pvalue_one(function, options):
    _, y, z = simulate_blocks()
    result = run_test(function(*z.T), y, z, **options)
    assert (result.statistic, result.pvalue, result.determined) == (0, 1, (True, False))


def test_rounded_noise_is_not_determined():
    assert run_test(*simulate_blocks("rounded", 20_000, link="linear")).pvalue < 1e-6


def test_small_noise_is_not_determined():
    z, e = np.random.default_rng(0).normal(size=(2, 300))
    assert run_test(z + 1e-5 * e, np.sin(z) + 0.005 * e, z).pvalue < 1e-6


def test_no_given_columns_or_constant_ones_test_plain_independence():
    x, y, _ = simulate_blocks(n=100)
    nothing = [
        [],
        np.empty((100, 0)),
        pd.DataFrame(index=range(100)),
        np.ones((100, 2)),
        ["a"] * 100,
    ]
    assert {run_test(x, y, given).pvalue for given in nothing} == {run_test(x, y, None).pvalue}


def simulate_sites(n=400):
    rng = np.random.default_rng(3)
    site, age = rng.integers(0, 9, n), rng.normal(size=n)
    shift = rng.normal(size=9)[site] + age
    return shift + rng.normal(size=n), shift + rng.normal(size=n), site, age


def test_labels_give_same_result_in_every_container():
    x, y, site, age = simulate_sites()
    text = [f"site {k}" for k in site]
    frame = pd.DataFrame({"site": text, "age": age})
    containers = [
        frame.assign(site=pd.Categorical(8 - site)),
        pl.DataFrame({"site": text, "age": age}),
        {"site": text, "age": age},
        [text, age],
        list(zip(text, age, strict=True)),
        frame.to_numpy(),
    ]
    expected = run_test(x, y, frame).pvalue
    assert expected > 0.01 > run_test(x, y, age).pvalue
    assert {run_test(x, y, given).pvalue for given in containers} == {expected}


def test_x_and_y_accept_labels():
    x, y, site, age = simulate_sites()
    given, grade = {"site": site.astype(str), "age": age}, np.array(list("bdac"))
    first, second = grade[np.digitize(x, [-1, 0, 1])], y > 0
    assert run_test(first, second, given).pvalue > 0.01
    assert run_test(first, x + y > 0, given).pvalue < 1e-6
    assert run_test(site % 2 == 0, y, given).determined == (True, False)


def test_times_are_numbers():
    x, y, z = simulate_blocks("sine")
    seconds = np.round(1e6 * z[:, 0]).astype(int)
    times = np.datetime64("2020-01-01", "ns") + seconds * np.timedelta64(1, "s")
    assert run_test(x, y, pd.Series(times)).pvalue == pytest.approx(run_test(x, y, seconds).pvalue)


def test_missing_values_raise_or_are_omitted():
    x, y, site, age = simulate_sites()
    given = pd.DataFrame({"age": age, "site": site.astype(str)})
    given.loc[5, "site"] = None
    with pytest.raises(ValueError, match=r"given has a missing value .* row 5, column 1"):
        run_test(x, y, given)
    y[9] = np.nan
    kept = np.delete(np.arange(400), [5, 9])
    omitted = run_test(x, y, given, nan_policy="omit")
    assert (omitted.n, omitted.pvalue) == (398, run_test(x[kept], y[kept], given.iloc[kept]).pvalue)


def test_invalid_input_raises_with_argument_name():
    x, y, z = simulate_blocks(n=50)
    shuffled = pd.DataFrame(z).iloc[::-1]
    for blocks, options, message in [
        ((x[:19], y[:19], z[:19]), {}, "too few rows: 19 .minimum 20"),
        ((x, y[1:], z), {}, "y has 49 rows but x has 50"),
        ((x, y, z[1:]), {}, "given has 49 rows but x has 50"),
        ((x, y, np.empty((3, 0))), {}, "given has 3 rows but x has 50"),
        ((z[:, :0], y, z), {}, "x has no columns"),
        ((x, y, np.where(z > 1, np.inf, z)), {}, "given has an infinite value"),
        ((x, y, np.arange(50).astype(str)), {}, "given has 50 different labels .* as text"),
        ((x, y, np.ones((50, 2001))), {}, "at most 2000"),
        ((pd.Series(x), y, shuffled), {}, "x and given have different ids"),
        ((x, y, z), {"calibration": "exact"}, '"exact" is not available'),
        ((x, y, z), {"strata": x > 0}, "add them to given"),
        ((x, y, z), {"clusters": x > 0}, "clusters is not available"),
        ((x, y, z), {"serial": True}, "serial is not available"),
        ((x, y, z), {"confidence_level": 0.9}, "confidence_level is not available"),
        ((x, y, z), {"calibration": "cycles"}, "cycles.*conditional_hsic"),
        ((x, y, z), {"n_resamples": 0}, "n_resamples"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_test(*blocks, **options)
    with pytest.raises(TypeError, match="mostly decimal numbers"):
        run_test(x, y, x.astype(str))
    with pytest.raises(TypeError, match="given must hold real numbers"):
        run_test(x, y, x + 1j)
    with pytest.raises(TypeError, match="unexpected keyword argument 'kernel'"):
        run_test(x, y, z, kernel="rbf")
    with pytest.raises(MemoryError, match="max_memory"):
        run_test(*simulate_blocks(n=5000), max_memory=1 << 20)


def simulate_degenerate_column(rng, n):
    values = rng.normal(size=n)
    kinds = [
        values,
        np.round(values),
        1.0 * (np.arange(n) == 3),
        np.where(np.arange(n) < 2, values, 0),
        np.where(np.arange(n) == 1, 1.7e308, values),
        np.sign(values) * 1.7e308 * rng.random(n),
        5e-324 * np.round(5 * values),
        np.exp(30 * values),
        1e15 + np.round(3 * values),
        rng.standard_cauchy(n),
        np.arange(n) * 1.0,
        np.arange(n) % 3 * 1.0,
        np.ones(n),
    ]
    return kinds[rng.integers(len(kinds))]


def test_degenerate_columns_give_pvalue_and_are_not_modified():
    errors = []
    for seed in range(200):
        rng = np.random.default_rng(seed)
        n, widths = rng.choice([20, 23, 64, 150]), rng.choice([1, 1, 2, 3, 14], 3)
        blocks = [
            np.column_stack([simulate_degenerate_column(rng, n) for _ in range(w)]) for w in widths
        ]
        copies = [block.copy() for block in blocks]
        try:
            result = run_test(*blocks, **(MONTE_CARLO if seed % 4 == 0 else {}))
            assert 0 < result.pvalue <= 1 and 0 <= result.statistic < np.inf, seed
        except ValueError as error:
            errors.append(str(error))
        assert all(map(np.array_equal, blocks, copies))
    # Both sides may hold one rough function of the row index, which given holds too.
    assert len(errors) <= 6 and all("sampled too sparsely" in error for error in errors)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a timer signal")
def test_regressions_check_for_signals():
    blocks = np.random.default_rng(0).normal(size=(200_000, 28))
    positions = []

    def handle_signal(_number, frame):
        # Pending signals merge, so three at one instruction need checks inside the extension.
        positions.append((id(frame), frame.f_lasti))
        if positions.count(positions[-1]) == 3 and "distkern" in frame.f_code.co_filename:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, handle_signal)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        # With a constant y and no calibration, the regressions are all that the call does.
        with pytest.raises(KeyboardInterrupt):
            run_test(blocks[:, 4:], np.ones(200_000), blocks[:, :4], calibration=None, workers=1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
