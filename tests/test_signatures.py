"""Keywords are declared once, and still show in every signature."""

import inspect
from typing import get_args

import pytest

from distkern import _core, equality, independence

from .support.assertions import assert_same_result
from .support.catalog import public_tests


@public_tests
def test_signature_defaults_match_rust_defaults(test):
    parameters = inspect.signature(test.function).parameters.values()
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.kind == parameter.KEYWORD_ONLY
    }
    assert {"n_resamples", "progress"} < defaults.keys()
    assert ("strata" in defaults) == test.supports("strata")
    assert all(f"{name} : " in test.function.__doc__ for name in defaults)
    if test.requires_given:
        assert defaults.pop("given") is inspect.Parameter.empty
    assert_same_result(
        test(*test.create_data(), **defaults | {"rng": 7}), test(*test.create_data(), rng=7)
    )


@public_tests
def test_unknown_keyword_raises_standard_type_error(test):
    with pytest.raises(TypeError, match=rf"{test.name}\(\) got an unexpected keyword .*'reps'"):
        test(*test.create_data(), reps=99)


@pytest.mark.parametrize("family", [equality, independence])
def test_name_literal_lists_all_screen_tests(family):
    assert list(get_args(family.TestName)) == _core.list_screen_tests(family is equality)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (independence.hsic, {"strata", "clusters", "serial", "max_lag", "confidence_level"}),
        (independence.conditional_hsic, set()),
        (equality.mmd, {"strata", "clusters", "confidence_level"}),
        (equality.permanova, {"strata", "clusters"}),
        (equality.Reference.test, {"strata", "confidence_level"}),
    ],
)
def test_help_shows_only_supported_keywords(function, expected):
    restricted = {"strata", "clusters", "serial", "max_lag", "confidence_level"}
    assert restricted & inspect.signature(function).parameters.keys() == expected
    assert {name for name in restricted if f"{name} : " in function.__doc__} == expected
