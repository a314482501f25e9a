"""Thousands of tests in one call, with adjusted p-values."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from enum import Enum
from inspect import signature
from typing import TYPE_CHECKING, Any, Final

import numpy as np

from . import _core, equality, independence
from ._docstrings import fill_docstring
from ._keywords import KEYWORDS, Keywords
from ._parallel import Settings, Workload, run_screen
from ._types import (
    MIXED_MEASURE,
    Adjust,
    Array,
    Bandwidth,
    Data,
    Kernel,
    Labels,
    Measure,
    Metric,
    Options,
    PerBlock,
)
from ._validation import ArgumentReader, find_label, is_sparse
from ._validation.regressor import Regressor, wrap_regressor
from ._validation.sparse import prepare_sparse
from .results import ScreenResult

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from distributed import Client
    from typing_extensions import Unpack

__all__ = ["REST", "columns", "groups", "pairs"]


class _Control(Enum):
    """As a screen's `control`, REST compares each group with all the other rows.

    >>> groups([0, 1, 2, 3, 4, 5], list("aabbcc"), control=REST, calibration=None).second
    (REST, REST, REST)
    """

    REST = "REST"

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


REST: Final = _Control.REST


class ScreenKeywords(Keywords, total=False):
    """The keywords that a screen forwards to its test."""

    metric: PerBlock[Metric]
    exponent: float
    equal_var: bool
    kernel: PerBlock[Kernel]
    bandwidth: PerBlock[Bandwidth]
    given: Data | None
    regressor: Regressor | None


@fill_docstring
def columns(
    table: Data,
    target: Data | None = None,
    *,
    groups: Labels | None = None,
    control: Hashable | None = None,
    test: independence.TestName | equality.TestName | None = None,
    adjust: Adjust = "bh",
    alpha: float = 0.05,
    executor: Executor | Client | None = None,
    **keywords: Unpack[ScreenKeywords],
) -> ScreenResult:
    """Test each column against `target`, or between `groups`.

    Rows must be exchangeable under the null: for cells of the same donors give `clusters`, and for
    batches `strata`.

    Parameters
    ----------
    table : array_like or sparse
        One column for each test.
    target : array_like, optional
        A block of any width, row-paired with the table.
    groups : array_like, optional
        One label per row, in place of a target. Several columns mean their combinations.
    control : hashable, optional
        One of the labels, or `REST`. Each column is then tested for each other group against it,
        or for each group against all the other rows, and not between all groups at once.
    test : str, optional
        By default "distance_covariance" with a target, and "energy_distance" with groups.
    {screen}

    Examples
    --------
    >>> import numpy as np
    >>> table = np.random.default_rng(0).standard_normal((200, 4))
    >>> result = columns(table, table[:, 2] ** 2, rng=7)
    >>> np.flatnonzero(result.pvalue_adjusted <= 0.05).tolist()
    [2]
    """
    if (target is None) == (groups is None):
        raise TypeError("screen.columns needs either a target or groups, and not both")
    if control is not None and groups is None:
        raise TypeError("control is one of the labels in groups, so it cannot go with a target")
    if test is None:
        test = "distance_covariance" if groups is None else "energy_distance"
    settings = _parse_settings(test, groups is None, adjust, alpha, keywords)
    reader = ArgumentReader()
    values, names = _read_columns(reader, table, settings.measures[:1])
    tests = _pair_with_index(np.arange(len(names)), 0)
    second_names: Sequence[Hashable]
    if groups is None:
        block, target_names = reader.read_named_block(target, "target", settings.measures[1])
        workload = Workload(values, block)
        second_names = (_get_target_name(target, target_names),)
    elif control is None:
        workload = Workload(values, groups=reader.read_codes(groups, "groups"))
        second_names = ("groups",)
    else:
        codes, second_names = reader.read_groups(groups)
        code = _find_control_code(control, second_names)
        workload = Workload(values, groups=codes, control=code)
        tests = _core.list_column_group_pairs(
            len(names), len(second_names), code, _get_memory_options(settings)
        )
    workload, settings = _add_covariates(workload, settings, reader, keywords)
    return run_screen(workload, tests, settings, executor, reader, names, second_names)


@fill_docstring
def pairs(
    table: Data,
    *,
    test: independence.TestName = "distance_covariance",
    adjust: Adjust = "bh",
    alpha: float = 0.05,
    executor: Executor | Client | None = None,
    **keywords: Unpack[ScreenKeywords],
) -> ScreenResult:
    """Test every pair of columns for independence.

    Pairs that have a column in common give dependent p-values.

    Parameters
    ----------
    table : array_like or sparse
        Rows are observations.
    test : str
        Any test of independence.
    {screen}

    Examples
    --------
    >>> table = [[0, 2, 0], [1, 0, 1], [3, 5, 3], [7, 4, 7], [8, 11, 8], [12, 9, 12]]
    >>> pairs(table, calibration=None).matrix("effect").round(3)[0].tolist()
    [nan, 0.859, 1.0]
    """
    settings = _parse_settings(test, True, adjust, alpha, keywords)
    reader = ArgumentReader()
    values, names = _read_columns(reader, table, settings.measures[:2])
    tests = _core.list_all_pairs(len(names), _get_memory_options(settings))
    workload, settings = _add_covariates(Workload(values), settings, reader, keywords)
    return run_screen(workload, tests, settings, executor, reader, names)


@fill_docstring
def groups(
    data: Data,
    groups: Labels,
    *,
    control: Hashable | None = None,
    test: equality.TestName = "energy_distance",
    adjust: Adjust = "bh",
    alpha: float = 0.05,
    executor: Executor | Client | None = None,
    **keywords: Unpack[ScreenKeywords],
) -> ScreenResult:
    """Test each group against `control`, or every pair of groups, for equality.

    Each test is the single call on its two groups alone, so a median bandwidth and standardized
    scales are computed per pair. Tests that have a group in common give dependent p-values. Against
    `REST`, one group that differs makes all the others differ from their rest too.

    Parameters
    ----------
    data : array_like or sparse
        All rows, or their precomputed matrix, square or condensed.
    groups : array_like
        One label per row. Several columns mean their combinations.
    control : hashable, optional
        One of the labels, or `REST` to compare each group with all the other rows.
    test : str
        Any test of equality.
    {screen}

    Examples
    --------
    >>> data = [0, 1, 2, 3, 10, 11, 12, 13, 3, 1, 0, 2]
    >>> result = groups(data, list("cccczzzzaaaa"), control="c", alpha=0.1)
    >>> result.first, result.effect.tolist()
    (('z', 'a'), [17.5, 0.0])
    """
    settings = _parse_settings(test, False, adjust, alpha, keywords)
    reader = ArgumentReader()
    values, _ = reader.read_named_block(data, "data", settings.measures[0], sparse_layout="csr")
    codes, labels = reader.read_groups(groups)
    code = None if control is None else _find_control_code(control, labels)
    if code is None:
        tests = _core.list_all_pairs(len(labels), _get_memory_options(settings))
        second_names = None
    else:
        compared = _core.list_column_group_pairs(
            1, len(labels), code, _get_memory_options(settings)
        )[:, 1]
        tests = _pair_with_index(compared, code)
        second_names = {code: REST if control is REST else labels[code]}
    workload = Workload(values, groups=codes, by_rows=True, control=code)
    workload, settings = _add_covariates(workload, settings, reader, keywords)
    return run_screen(workload, tests, settings, executor, reader, labels, second_names)


def _parse_settings(
    test: str, is_independence: bool, adjust: Adjust, alpha: float, keywords: Mapping[str, Any]
) -> Settings:
    family = independence if is_independence else equality
    tests = _core.list_screen_tests(not is_independence)
    if not isinstance(test, str) or test not in tests:
        raise ValueError(f"test must be one of {', '.join(tests)} for this screen, not {test!r}")
    parameters = signature(getattr(family, test)).parameters.values()
    test_keywords = {
        parameter.name: parameter
        for parameter in parameters
        if parameter.kind == parameter.KEYWORD_ONLY
    }
    for name in keywords.keys() - KEYWORDS.keys() - (test_keywords.keys() - {"groups"}):
        raise TypeError(f"a screen by {test} takes no keyword {name!r}")
    if (
        "given" in test_keywords
        and test_keywords["given"].default is not None
        and "given" not in keywords
    ):
        raise TypeError(f"a screen by {test} needs the keyword 'given'")
    options = {name: value for name, value in keywords.items() if name in KEYWORDS}
    names = [name for name in Measure._fields if name in test_keywords]
    measure = Measure(**{name: keywords.get(name, test_keywords[name].default) for name in names})
    if test == "conditional_hsic":
        measures = [MIXED_MEASURE] * 3
    elif test == "partial_distance_covariance":
        measures = measure.split_by_block(3)
    else:
        measures = [
            *(measure.split_by_block(2) if is_independence else [measure] * 2),
            MIXED_MEASURE,
        ]
    regressor = wrap_regressor(keywords.get("regressor"))
    return Settings(test, measures, options, "n_resamples" not in options, adjust, alpha, regressor)


def _add_covariates(
    workload: Workload, settings: Settings, reader: ArgumentReader, keywords: Mapping[str, Any]
) -> tuple[Workload, Settings]:
    """Reads the covariates, and notes which columns of each argument held labels."""
    given = keywords.get("given")
    (first, second, third) = settings.measures
    if settings.test == "partial_distance_covariance":
        if third.is_precomputed:
            raise ValueError("the metric of given cannot be 'precomputed' in a screen")
        given = reader.read_block(given, "given", third)
        third = reader.get_measure("given", third)
    elif given is not None:
        given, labels = reader.read_covariates(given, linear=settings.test == "permanova")
        given = given if given.shape[1] else None
        third = third._replace(label_columns=labels)
    first = reader.get_measure("data" if workload.by_rows else "table", first)
    measures = [first, reader.get_measure("target", second), third]
    return workload._replace(given=given), settings._replace(measures=measures)


def _read_columns(
    reader: ArgumentReader, table: Data, measures: list[Measure]
) -> tuple[Any, Sequence[Hashable]]:
    if any(measure.is_precomputed for measure in measures):
        raise ValueError("the metric and kernel of a table's columns cannot be 'precomputed'")
    # Labels are accepted only if neither block's metric requires numbers.
    measure = min(measures, key=lambda measure: (measure.is_discrete, measure.is_standardized))
    layout = "csr" if is_sparse(table) and getattr(table, "format", None) == "csr" else "csc"
    values, names = reader.read_named_block(table, "table", measure, sparse_layout=layout)
    if is_sparse(values):
        values = prepare_sparse(values, measure)
    return values, names or range(values.shape[1])


def _get_target_name(target: Any, columns: Sequence[Hashable] | None) -> Hashable:
    names = columns or [getattr(target, "name", None)]
    return names[0] if len(names) == 1 and names[0] not in (None, "") else "target"


def _find_control_code(control: Hashable, labels: Sequence[Hashable]) -> int:
    code = _core.REST if control is REST else find_label(control, labels)
    if code is None:
        raise ValueError(
            f"control is {control!r}, which is not among the labels in groups; to compare each "
            "group with all the other rows, pass control=screen.REST"
        )
    return code


def _pair_with_index(first_indices: Array, second: int) -> Array:
    return np.column_stack(
        [first_indices.astype(np.uintp), np.full(len(first_indices), second, np.uintp)]
    )


def _get_memory_options(settings: Settings) -> Options:
    return {"max_memory": settings.options.get("max_memory")}
