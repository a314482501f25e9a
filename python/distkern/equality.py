"""Do these groups share one distribution?"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from . import _core
from ._call import CallContext, TestOutput, run_test
from ._docstrings import fill_docstring
from ._keywords import Keywords, check_keywords
from ._reference import Reference
from ._types import Bandwidth, Data, Kernel, Labels, Measure, Metric
from ._validation import ArgumentReader
from .results import BallDivergenceResult, EnergyDistanceResult, MmdResult, PermanovaResult

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Reference", "ball_divergence", "energy_distance", "mmd", "permanova"]

_Fields = TypeVar("_Fields", bound="_core.EqualityFields")

# The valid values of a screen's `test`.
TestName: TypeAlias = Literal["energy_distance", "ball_divergence", "mmd", "permanova"]


@fill_docstring
def energy_distance(
    *samples: Data,
    groups: Labels | None = None,
    metric: Metric = "euclidean",
    exponent: float = 1.0,
    **options: "Unpack[Keywords]",
) -> EnergyDistanceResult:
    """Test whether the groups share one distribution, by energy distance.

    The statistic sums n m / (n + m) E over pairs of groups of sizes n and m, where E is twice
    the mean distance between the two minus the mean distance within each (Szekely and Rizzo 2013).

    Parameters
    ----------
    {samples}
    {metric}
    {exponent}
    {options}

    Notes
    -----
    {equality}

    The test is consistent against any difference, if the distances to the power `exponent` have a
    finite mean. The test is strongest on shifts. For differences of scale or heavy tails consider
    `ball_divergence`, and for many rare groups `permanova`.

    References
    ----------
    Szekely and Rizzo (2013). Energy statistics: a class of statistics based on distances. Journal
    of Statistical Planning and Inference 143(8), 1249-1272.

    Examples
    --------
    >>> result = energy_distance([0, 1, 2, 3], [10, 11, 12, 13])
    >>> float(result.energy[0, 1]), result.pvalue == 1 / 35
    (17.5, True)
    """
    fields = _run_equality_test(
        _core.energy_distance, samples, groups, Measure(metric, exponent), options
    )
    return EnergyDistanceResult(**fields)


@fill_docstring
def ball_divergence(
    *samples: Data,
    groups: Labels | None = None,
    metric: Metric = "euclidean",
    **options: "Unpack[Keywords]",
) -> BallDivergenceResult:
    """Test whether the groups share one distribution, by ball divergence.

    The statistic averages the squared difference of two groups' fractions in the closed balls that
    are centered on one row and pass through another of its group, and sums that over pairs of
    groups (Pan et al. 2018). Only the order of distances matters, so heavy tails do not weaken
    it. It has no approximate calibration.

    Parameters
    ----------
    {samples}
    {metric}
    {options}

    Notes
    -----
    {equality}

    It needs no moments. Radii that differ only by the rounding of the rows count as equal, so the
    data's unit does not matter.

    References
    ----------
    Pan, Tian, Wang and Zhang (2018). Ball divergence: nonparametric two sample test. Annals of
    Statistics 46(3), 1109-1137.

    Examples
    --------
    >>> ball_divergence([1, 2, 4, 20, 30, 50], groups=list("aaabbb")).pvalue
    0.1
    """
    fields = _run_equality_test(_core.ball_divergence, samples, groups, Measure(metric), options)
    return BallDivergenceResult(**fields)


@fill_docstring
def mmd(
    *samples: Data,
    groups: Labels | None = None,
    kernel: Kernel = "rbf",
    bandwidth: Bandwidth = "median",
    metric: Metric = "euclidean",
    **options: "Unpack[Keywords]",
) -> MmdResult:
    """Test whether exactly two groups share one distribution, by maximum mean discrepancy.

    The statistic is the unbiased MMD^2, which may be negative (Gretton et al. 2012).

    Parameters
    ----------
    {samples}
    {kernel}
    {metric}
    {options}

    Notes
    -----
    {equality}

    With either kernel, the test is consistent against any difference, with no moment condition. The
    median bandwidth is that of the pooled rows. It has low power for fine structure, which
    "adaptive" detects.

    References
    ----------
    Gretton, Borgwardt, Rasch, Schoelkopf and Smola (2012). A kernel two-sample test. Journal of
    Machine Learning Research 13, 723-773.

    Examples
    --------
    >>> round(mmd([0, 1], [0, 1], bandwidth=1).statistic, 6)
    -0.393469
    """
    measure = Measure(metric, kernel=kernel, bandwidth=bandwidth)
    return MmdResult(
        **_run_equality_test(_core.mmd, samples, groups, measure, options), kernels=(kernel,)
    )


@fill_docstring
def permanova(
    *samples: Data,
    groups: Labels | None = None,
    given: Data | None = None,
    metric: Metric = "euclidean",
    exponent: float = 2.0,
    equal_var: bool = False,
    **options: "Unpack[Keywords]",
) -> PermanovaResult:
    """Test whether the groups differ, by the F ratio of a linear model on distances.

    This is PERMANOVA (Anderson 2001), and with ``exponent=1`` DISCO (Rizzo and Szekely 2010).
    Groups are weighted by size, so rare ones do not reduce its power.

    Parameters
    ----------
    {samples}
    given : array_like, optional
        Covariates, with one row for each pooled row, fitted before the groups. Text, booleans and
        categoricals are labels. Numbers enter linearly, and need exponent 2.
    {metric}
    exponent : float
        The power of the distances, precomputed ones too: above 0 and at most 2. On Euclidean rows,
        2 compares means, and a lower one whole distributions.
    equal_var : bool
        By default, exponent 2 orders resamples by a studentized statistic, so that unequal
        dispersions do not count as a difference of means (Anderson et al. 2017). True orders them
        by F, as vegan does. With `clusters` the statistic is always studentized.
    {options}

    Notes
    -----
    {equality}

    With `given`, a resample permutes the design against the residual matrix (Freedman and Lane
    1983), and the type I error rate is close to exact if the linear model holds. If `given` holds
    only labels, and their cells allow 1,000 labelings, resamples stay within the cells, which is
    exact.

    References
    ----------
    Anderson (2001). A new method for non-parametric multivariate analysis of variance. Austral
    Ecology 26(1), 32-46.

    Anderson, Walsh, Clarke, Gorley and Guerra-Castro (2017). Some solutions to the multivariate
    Behrens-Fisher problem for dissimilarity-based analyses. Australian and New Zealand Journal of
    Statistics 59(1), 57-79.

    Rizzo and Szekely (2010). DISCO analysis: a nonparametric extension of analysis of variance.
    Annals of Applied Statistics 4(2), 1034-1055.

    Freedman and Lane (1983). A nonstochastic interpretation of reported significance levels.
    Journal of Business and Economic Statistics 1(4), 292-298.

    Examples
    --------
    >>> result = permanova([1, 2, 3], [7, 8, 9])
    >>> round(result.statistic, 9), result.df, result.pvalue
    (54.0, (1, 4), 0.1)
    """
    measure = Measure(metric, exponent, equal_var=equal_var)
    return PermanovaResult(
        **_run_equality_test(_core.permanova, samples, groups, measure, options, given)
    )


def _run_equality_test(
    test: Callable[[Any, CallContext], TestOutput[_Fields]],
    samples: Sequence[Data],
    groups: Labels | None,
    measure: Measure,
    options: Keywords,
    given: Data | None = None,
) -> _Fields:
    check_keywords(test.__name__, options)
    if groups is not None and len(samples) != 1:
        raise ValueError(f"groups goes with one pooled sample, not with {len(samples)} samples")
    if groups is None and measure.is_precomputed:
        raise ValueError("a precomputed matrix must cover all rows at once, and come with groups")
    reader = ArgumentReader()
    arrays = reader.read_samples(samples, measure)
    codes, labels = (
        (None, tuple(range(len(samples)))) if groups is None else reader.read_groups(groups)
    )
    covariates = None if given is None else reader.read_covariates(given, linear=True)
    arguments = arrays, codes, reader.get_measure("samples", measure), covariates
    fields = run_test(partial(test, arguments), options, reader)
    fields["labels"] = tuple(labels[code] for code in fields["labels"])
    return fields
