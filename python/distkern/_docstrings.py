"""Adds the shared docstring sections and the common keywords to each public function."""

import re
from collections.abc import Callable
from inspect import Parameter, cleandoc, signature
from textwrap import indent
from typing import TypeVar

from ._keywords import DEFAULTS, KEYWORDS, Keywords, list_keywords

_Function = TypeVar("_Function", bound=Callable[..., object])

_SHARED_SECTIONS = {
    "samples": """*samples : array_like
    Two or more samples with the same columns, or one pooled sample. Rows are observations.
groups : array_like, optional
    One label for each row of a pooled sample. Several columns mean their combinations.
    Groups are reported in order of first appearance.""",
    "metric": """metric : {"euclidean", "cosine", "discrete", "standardized", "precomputed"}
    "cosine" is the chord sqrt(2 - 2 cos). "discrete" is 0 for equal rows and 1 otherwise, and
    takes labels. "standardized" makes every column count alike, and takes numbers and labels
    together. "precomputed" takes square or condensed distances in place of rows.""",
    "exponent": """exponent : float
    The power of the distances, strictly between 0 and 2.""",
    "kernel": """kernel : {"rbf", "laplacian", "precomputed"}
    exp(-d^2 / (2 s^2)), exp(-d / s), or a Gram matrix in place of rows.
bandwidth : "median", "adaptive", float or set of float
    s, in the data's units. "median" is the exact median of the positive distances. In `mmd` and
    `hsic`, "adaptive" makes the statistic the largest z-score over a grid of multiples of that,
    with an exact type I error rate; a set is a custom grid.""",
    "screen": """adjust : {"bh", "holm", None}
    Benjamini-Hochberg controls the false discovery rate, and Holm the family-wise error rate.
alpha : float
    The significance level for the adjusted p-values.
executor : concurrent.futures.Executor or distributed.Client, optional
    Runs chunks of tests, each on one thread unless `workers` is given. A Dask `Client` sends the
    shared data to each worker once.
**keywords
    Those of `test`. `stop_after` is 20 unless given. If `n_resamples` is omitted, it increases
    until every test is significant at `alpha` or has stopped.

Notes
-----
Each test assumes what its single call does. Benjamini-Hochberg also assumes that the tests are
independent or positively dependent, while Holm holds under any dependence. Tests stop early
(Besag and Clifford 1991), so a p-value is only as small as significance requires: rank by
`effect_corrected` or `zscore`.

References
----------
Benjamini and Hochberg (1995). Controlling the false discovery rate: a practical and powerful
approach to multiple testing. Journal of the Royal Statistical Society B 57(1), 289-300.

Holm (1979). A simple sequentially rejective multiple test procedure. Scandinavian Journal of
Statistics 6(2), 65-70.

Besag and Clifford (1991). Sequential Monte Carlo p-values. Biometrika 78(2), 301-304.""",
    "independence": """\
The null hypothesis is that the blocks are independent. If the rows are i.i.d., the permutation
test controls the type I error rate exactly at any sample size. Batches, repeated measures and
time series need `strata`, `clusters` or `serial`.""",
    "equality": """\
The null hypothesis is that all groups have one distribution. If the rows are independent, the
permutation test controls the type I error rate exactly at any group sizes. Batches, matched pairs
and repeated measures need `strata` or `clusters`.""",
}
# Each keyword's entry and name. `python -OO` removes docstrings.
_KEYWORD_ENTRIES = re.findall(r"(?m)^((\w+) : .*(?:\n .*)*)", cleandoc(Keywords.__doc__ or ""))


def fill_docstring(function: _Function) -> _Function:
    """Fills in each ``{name}`` placeholder that is alone on its line, and expands ``**options``."""
    entries = _SHARED_SECTIONS
    if "options" in function.__annotations__:
        names = list_keywords(function.__qualname__.partition(".")[0])
        _expand_options(function, names)
        options = "\n".join(entry for entry, name in _KEYWORD_ENTRIES if name in names)
        entries = entries | {"options": options}
    lines = []
    for line in (function.__doc__ or "").splitlines():
        margin, _, name = line.removesuffix("}").partition("{")
        lines.append(indent(entries[name], margin) if name in entries else line)
    function.__doc__ = "\n".join(lines)
    return function


def _expand_options(function: Callable[..., object], names: list[str]) -> None:
    declared = signature(function)
    *parameters, _ = declared.parameters.values()
    del function.__annotations__["options"]
    for name in names:
        hint = function.__annotations__[name] = KEYWORDS[name]
        default = DEFAULTS.get(name)
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=hint))
    vars(function)["__signature__"] = declared.replace(parameters=parameters)
