"""Every cell of the tables in docs/combinations.md, and every pair of keywords.

A supported combination must match the oracle, in a single call and in each screen. An unsupported
one must raise an error that names the keyword. `conditional_hsic`, approximate p-values and
confidence intervals have no oracle, so their properties are checked.
"""

import re
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from distkern import _core, equality, independence, screen

from .support import call_oracle, oracles
from .support.assertions import approx, assert_same_null

PAGE = (Path(__file__).parents[1] / "docs" / "combinations.md").read_text("utf-8")
(HEADINGS, *TABLE_ROWS), (_, *EXCLUSIONS) = (
    [[cell.strip() for cell in re.sub('[`"]', "", line).split("|")[1:-1]] for line in lines]
    for lines in (re.findall(r"^\| .*", part, re.M) for part in PAGE.split("\n## ")[1:])
)
EXCLUDED = {frozenset([one, other]) for one, rest in EXCLUSIONS for other in rest.split(", ")}

# Clusters of two and three rows, so that tests of independence subsample them. A lag needs 60 rows.
_rng = np.random.default_rng(0)
CLUSTERS = _rng.permutation(np.repeat(np.arange(26), [2, 3, 3, 2, 2] * 5 + [2]))
X, Y, Z = _rng.normal(size=(3, len(CLUSTERS), 2)) * [1, 5]
GROUPS, GIVEN = oracles.encode_labels(CLUSTERS % 5 < 2), Z[CLUSTERS]
MISSING_ROW, REFERENCE_SIZE = np.flatnonzero(CLUSTERS == 1)[-1], 40
KEYWORDS = {
    "strata": {"strata": CLUSTERS // 13},
    "clusters": {"clusters": CLUSTERS},
    "serial": {"serial": True},
    "max_lag": {"serial": True, "max_lag": 1},
    "confidence_level": {"confidence_level": 0.9},
    "adaptive": {"bandwidth": "adaptive"},
    "standardized": {"metric": "standardized"},
    "precomputed": {"metric": "precomputed"},
    "cycles": {"calibration": "cycles"},
    "approximate": {"calibration": "approximate"},
    "omit": {"nan_policy": "omit"},
}
RESAMPLING = {"n_resamples": 29, "rng": 0, "stop_after": 12}


class Case:
    """One table row with `keywords`, on `width` columns with rows in the given `order`."""

    def __init__(self, label, keywords, width, order=slice(None)):
        self.label, self.name = label, label.partition(",")[0]
        self.is_paired = hasattr(independence, self.name)
        self.options = {
            key: value for keyword in keywords for key, value in KEYWORDS[keyword].items()
        }
        x = X.copy()
        x[MISSING_ROW] = np.nan if "omit" in keywords else x[MISSING_ROW]
        blocks = [x, Y, Z][: 1 + self.is_paired + ("three" in label)]
        self.blocks = [block[order, :width] for block in blocks]
        if not self.is_paired:
            self.options["groups"] = GROUPS
        if re.search("given|partial|conditional", label):
            self.options["given"] = GIVEN
        for key, value in self.options.items():
            self.options[key] = value[order] if isinstance(value, np.ndarray) else value

    def encode_block(self, block):
        if self.options.get("metric") != "precomputed":
            return block
        missing = np.isnan(block).any(axis=1)
        return np.where(missing | missing[:, None], np.nan, oracles.compute_distances(block))

    def run_single(self):
        blocks, options = map(self.encode_block, self.blocks), RESAMPLING | self.options
        if self.name == call_oracle.PARTIAL:
            options["given"] = self.encode_block(options["given"])
        if self.name != "Reference":
            return getattr(independence if self.is_paired else equality, self.name)(
                *blocks, **options
            )
        measure = {key: options.pop(key) for key in ("metric", "bandwidth") if key in options}
        del options["groups"]
        measure |= {
            "test": self.label.split()[-1],
            "nan_policy": options.get("nan_policy", "raise"),
        }
        fixed, batch = np.split(self.blocks[0], [REFERENCE_SIZE])
        return equality.Reference(fixed, **measure).test(batch, **options)

    def run_screen(self, kind):
        (x, *y), options = self.blocks, RESAMPLING | self.options | {"test": self.name}
        if kind == "groups":
            return screen.groups(self.encode_block(x), **options)
        if kind == "pairs":
            return screen.pairs(np.hstack(self.blocks), **options)
        if options.get("metric") == "precomputed":
            options["metric"] = ("euclidean", "precomputed", "euclidean")[
                : 2 + ("given" in options)
            ]
        return screen.columns(x, *map(self.encode_block, y), **options)

    def run_oracle(self, result):
        name, blocks, options = self.name, self.blocks, dict(self.options)
        if name == call_oracle.PARTIAL:
            blocks = [*blocks, options.pop("given")]
        if name == "Reference":
            name = self.label.split()[-1]
            options |= {
                "groups": np.arange(len(X)) >= REFERENCE_SIZE,
                "fixed": blocks[0][:REFERENCE_SIZE],
            }
        order = getattr(result, "row_order", None), getattr(result, "block_order", None)
        # An approximate p-value is compared with enough resamples to detect a wrong null.
        resampling = (
            {"n_resamples": 300, "rng": 0} if result.calibration == "approximate" else RESAMPLING
        )
        call = call_oracle.CallOracle(name, blocks, order, **options)
        return call, call.compute_fields(result.calibration, **resampling)


def generate_screen_cases(row, keywords):
    """Yields each screen that supports the test, with the case that matches its single row."""
    for kind in filter(None, row[-1].split(", ")):
        if kind == "groups":
            yield kind, Case(row[0], keywords, 2, np.argsort(GROUPS, kind="stable"))
        elif "precomputed" not in keywords or (kind, row[-1]) == ("columns", "columns, pairs"):
            yield kind, Case(row[0], keywords, 1)


def assert_conditional_properties(case, result):
    """Checks invariance to row order and units, omission of incomplete rows, and power."""
    x, y = case.blocks
    rows = np.random.default_rng(1).permutation(np.flatnonzero(~np.isnan(x).any(axis=1)))
    x, y, given = x[rows], y[rows], case.options["given"][rows]
    options = RESAMPLING | case.options | {"given": given}
    transformed = independence.conditional_hsic(3 * x + 1, y / 7, **options)
    assert (result.calibration, result.n) == ("approximate", len(rows))
    assert tuple(transformed) == approx(tuple(result), 1e-6)
    assert (
        independence.conditional_hsic(x, x + y / 20, **options).pvalue < 0.01 < result.pvalue <= 1
    )


def assert_matches_oracle(case):
    result = case.run_single()
    if case.name == "conditional_hsic":
        assert_conditional_properties(case, result)
        return result
    call, expected = case.run_oracle(result)
    assert (result.statistic, result.n) == (approx(expected.statistic, 1e-8), expected.n)
    assert result.effect_corrected == pytest.approx(expected.effect_corrected, 1e-4, nan_ok=True)
    resampled, requested = expected.resampled, case.options.get("calibration", "monte-carlo")
    assert result.calibration == ("shifts" if "serial" in case.options else requested) or (
        (requested, result.calibration) == ("approximate", "monte-carlo")
    )
    if result.calibration == "approximate":
        standard_error = np.sqrt(resampled.pvalue * (1 - resampled.pvalue) / len(resampled.null))
        tolerance = min(0.1, 0.03 + 3 * standard_error)
        assert result.pvalue == pytest.approx(resampled.pvalue, abs=tolerance)
    else:
        assert (result.exceedances, result.n_resamples) == (
            resampled.exceedances,
            len(resampled.null),
        )
        assert result.pvalue == approx(resampled.pvalue)
    if case.name != "permanova" and result.calibration != "approximate":
        assert_same_null(result.null_distribution, resampled.null)
        assert result.zscore == approx(expected.zscore, 1e-3)
    for field in {"bandwidths", "lag"} & vars(result).keys():
        assert (getattr(result, field) or 0) == approx(getattr(expected, field))
    if hasattr(result, "witness"):
        assert result.witness[call.rows] == approx(expected.witness, 1e-8, 1e-12)
        assert np.isnan(np.delete(result.witness, call.rows)).all()
    if "confidence_level" in case.options:
        low, high = result.effect_interval
        assert low <= result.effect_corrected < high
    return result


def assert_supported(row, *keywords):
    if "groups" not in row[-1]:
        assert_matches_oracle(Case(row[0], keywords, 2))
    for kind, case in generate_screen_cases(row, keywords):
        result, actual = (
            assert_matches_oracle(case) if kind != "pairs" else case.run_single(),
            case.run_screen(kind),
        )
        for field in ("statistic", "pvalue", "n", "effect_corrected", "zscore"):
            expected = pytest.approx(getattr(result, field), 1e-5, nan_ok=True)
            assert getattr(actual, field).item() == expected, (kind, field)


def assert_rejected(row, keywords, causes):
    calls = [Case(row[0], keywords, 2).run_single]
    calls += [
        lambda k=kind, screen_case=case: screen_case.run_screen(k)
        for kind, case in generate_screen_cases(row, keywords)
    ]
    for call in calls:
        with pytest.raises((TypeError, ValueError)) as caught:
            call()
        for cause in causes:
            # The message may name the keyword instead of its value.
            assert re.search(f"{cause}|{[*KEYWORDS[cause]][-1]}", str(caught.value))


def list_supported_keywords(row):
    return [
        keyword
        for keyword, cell in zip(KEYWORDS, [*row[1:-1], "yes"], strict=True)
        if cell == "yes"
    ]


def test_manual_table_matches_capabilities():
    documented = {row[0]: set(list_supported_keywords(row)) - {"omit"} for row in TABLE_ROWS}
    declared = {name: set(features) - {"exact"} for name, features in _core.list_capabilities()}
    assert documented == declared


def test_manual_table_lists_every_test_and_keyword():
    public = {*independence.__all__, *equality.__all__} - {"distance_correlation"}
    assert {row[0].partition(",")[0] for row in TABLE_ROWS} == public
    assert [*HEADINGS[1:-1], "omit"] == list(KEYWORDS)


def parametrize_cells(list_keywords):
    """Parametrizes over each row of the table and each tuple in `list_keywords(row)`."""
    return pytest.mark.parametrize(
        ("row", "keywords"),
        [
            pytest.param(row, keywords, id="-".join([row[0], *keywords]))
            for row in TABLE_ROWS
            for keywords in list_keywords(row)
        ],
    )


@parametrize_cells(lambda row: [(), *combinations(list_supported_keywords(row), 1)])
def test_supported_keyword_matches_oracle(row, keywords):
    assert_supported(row, *keywords)


@parametrize_cells(
    lambda row: [(key,) for key in KEYWORDS if key not in list_supported_keywords(row)]
)
def test_unsupported_keyword_is_rejected(row, keywords):
    lacks_serial = keywords == ("max_lag",) and "serial" not in list_supported_keywords(row)
    assert_rejected(row, keywords, ["serial"] if lacks_serial else keywords)


def list_keyword_pairs(row):
    """Pairs of supported keywords that set different parameters."""
    pairs = combinations(list_supported_keywords(row), 2)
    return [(a, b) for a, b in pairs if KEYWORDS[a].keys().isdisjoint(KEYWORDS[b])]


@parametrize_cells(list_keyword_pairs)
def test_keyword_pair_matches_oracle_or_is_rejected(row, keywords):
    causes = {"serial" if keyword == "max_lag" else keyword for keyword in keywords}
    is_unsupported = row[0].startswith("dhsic, three") and causes == {"clusters", "approximate"}
    if is_unsupported or causes in EXCLUDED:
        assert_rejected(row, keywords, causes)
    else:
        assert_supported(row, *keywords)


def list_exact_keywords(row):
    if not row[-1] or row[0] == "conditional_hsic":
        return []
    other_calibrations = {"serial", "max_lag", "cycles", "approximate"}
    return [
        (keyword,) for keyword in list_supported_keywords(row) if keyword not in other_calibrations
    ]


@parametrize_cells(list_exact_keywords)
@pytest.mark.filterwarnings("ignore:6 clusters are too few")
def test_exact_calibration_matches_oracle(row, keywords):
    """Uses five or six units, so that the oracle can enumerate all permutations."""
    units = [0, 1, 2, 13, 15, 17][: 5 if "pairs" in row[-1] else 6]
    cluster_size = 3 if "clusters" in keywords else 1
    rows = [np.flatnonzero(unit == CLUSTERS)[:cluster_size] for unit in units]
    case = Case(
        row[0], keywords, 2, np.concatenate([*rows, *[[MISSING_ROW]] * ("omit" in keywords)])
    )
    case.options |= {"calibration": "exact", "n_resamples": 720}
    result = case.run_single()
    _, expected = case.run_oracle(result)
    assert tuple(result) == approx([expected.statistic, expected.resampled.pvalue], 1e-8)
