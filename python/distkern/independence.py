"""Are these row-paired blocks independent?

`metric`, `kernel` and `bandwidth` take one value, or a tuple with one for each block.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar

from . import _core
from ._call import CallContext, TestOutput, run_test
from ._docstrings import fill_docstring
from ._keywords import Keywords, check_keywords
from ._progress import ignore_progress
from ._types import Array, Bandwidth, Data, Kernel, Measure, Metric, NanPolicy, PerBlock
from ._validation import ArgumentReader
from ._validation.regressor import Regressor, wrap_regressor
from .results import (
    ConditionalResult,
    DistanceCovarianceResult,
    HsicResult,
    IndependenceResult,
    PartialDistanceCovarianceResult,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "conditional_hsic",
    "dhsic",
    "distance_correlation",
    "distance_covariance",
    "distance_multivariance",
    "hsic",
    "partial_distance_covariance",
]

_Fields = TypeVar("_Fields")

# The valid values of a screen's `test`.
TestName: TypeAlias = Literal[
    "distance_covariance",
    "hsic",
    "dhsic",
    "distance_multivariance",
    "partial_distance_covariance",
    "conditional_hsic",
]


@fill_docstring
def distance_covariance(
    x: Data,
    y: Data,
    *,
    metric: PerBlock[Metric] = "euclidean",
    exponent: float = 1.0,
    **options: "Unpack[Keywords]",
) -> DistanceCovarianceResult:
    """Test whether `x` and `y` are independent, by distance covariance.

    The statistic is n V^2, where V^2 is the mean product of the doubly centered distance matrices
    (Szekely, Rizzo and Bakirov 2007).

    Parameters
    ----------
    x, y : array_like
        Row-paired blocks of any widths. A 1-D input is one column.
    {metric}
    {exponent}
    {options}

    Notes
    -----
    {independence}

    The test is consistent against any dependence, if each block's distances to the power `exponent`
    have a finite mean. For heavy tails, lower `exponent` or use `hsic`.

    References
    ----------
    Szekely, Rizzo and Bakirov (2007). Measuring and testing dependence by correlation of distances.
    Annals of Statistics 35(6), 2769-2794.

    Examples
    --------
    >>> result = distance_covariance([0, 1, 3, 7, 8], [0, 1, 3, 7, 8])
    >>> result.calibration, result.pvalue == 1 / 120
    ('exact', True)
    """
    fields = _run_independence_test(
        _core.distance_covariance, {"x": x, "y": y}, Measure(metric, exponent), options
    )
    return DistanceCovarianceResult(**fields)


@fill_docstring
def distance_correlation(
    x: Data,
    y: Data,
    *,
    metric: PerBlock[Metric] = "euclidean",
    exponent: float = 1.0,
    nan_policy: NanPolicy = "raise",
    workers: int | None = None,
) -> float:
    """The distance correlation of `x` and `y`, with no test.

    Parameters
    ----------
    x, y : array_like
        Row-paired blocks of any widths. A 1-D input is one column.
    {metric}
    {exponent}
    nan_policy, workers
        As for `distance_covariance`.

    Notes
    -----
    It lies between 0 and 1, unless precomputed distances make it negative. In the population it is
    0 only under independence, but a sample's value is biased upwards, the more so with few rows or
    many columns. To compare samples, use the `effect_corrected` of `distance_covariance`.

    References
    ----------
    Szekely, Rizzo and Bakirov (2007). Measuring and testing dependence by correlation of distances.
    Annals of Statistics 35(6), 2769-2794.

    Examples
    --------
    >>> round(distance_correlation([0, 1, 3, 7, 8, 12], [2, 0, 5, 4, 11, 9]), 6)
    0.858673
    """
    blocks = _read_blocks(ArgumentReader(), {"x": x, "y": y}, Measure(metric, exponent))
    options = {"workers": workers, "nan_policy": nan_policy}
    return _core.distance_correlation(blocks, (options, ignore_progress))


@fill_docstring
def hsic(
    x: Data,
    y: Data,
    *,
    kernel: PerBlock[Kernel] = "rbf",
    bandwidth: PerBlock[Bandwidth] = "median",
    metric: PerBlock[Metric] = "euclidean",
    **options: "Unpack[Keywords]",
) -> HsicResult:
    """Test whether `x` and `y` are independent, by the Hilbert-Schmidt independence criterion.

    The statistic is tr(K H L H) / n^2, for Gram matrices K and L and the centering matrix H
    (Gretton et al. 2008).

    Parameters
    ----------
    x, y : array_like
        Row-paired blocks of any widths. A 1-D input is one column.
    {kernel}
    {metric}
    {options}

    Notes
    -----
    {independence}

    With either kernel, the test is consistent against any dependence, with no moment condition. The
    median bandwidth has low power for fine structure, which "adaptive" detects.

    References
    ----------
    Gretton, Fukumizu, Teo, Song, Schoelkopf and Smola (2008). A kernel statistical test of
    independence. Advances in Neural Information Processing Systems 20, 585-592.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.linspace(-1, 1, 100)
    >>> hsic(x, x**2, rng=7).pvalue
    0.0001
    """
    measure = Measure(metric, kernel=kernel, bandwidth=bandwidth)
    fields = _run_independence_test(_core.hsic, {"x": x, "y": y}, measure, options)
    return HsicResult(
        **fields, kernels=tuple(block_measure.kernel for block_measure in measure.split_by_block(2))
    )


@fill_docstring
def dhsic(
    *blocks: Data,
    kernel: PerBlock[Kernel] = "rbf",
    bandwidth: PerBlock[Bandwidth] = "median",
    metric: PerBlock[Metric] = "euclidean",
    **options: "Unpack[Keywords]",
) -> HsicResult:
    """Test whether the blocks are mutually independent, by the d-variable HSIC.

    The statistic is n [mean(prod K) + prod mean(K) - 2 mean(prod rowmean(K))] over the blocks'
    Gram matrices (Pfister et al. 2018). It needs twice as many rows as blocks.

    Parameters
    ----------
    *blocks : array_like
        From 2 to 256 row-paired blocks of any widths. A 1-D input is one column.
    {kernel}
    {metric}
    {options}

    Notes
    -----
    {independence}

    Mutual independence is more than that of each pair, and a rejection does not say which blocks
    are dependent: `screen.pairs` tests the pairs.

    References
    ----------
    Pfister, Buehlmann, Schoelkopf and Peters (2018). Kernel-based tests for joint independence.
    Journal of the Royal Statistical Society B 80(1), 5-31.

    Examples
    --------
    >>> import numpy as np
    >>> x, y = np.random.default_rng(0).integers(0, 2, (2, 100))
    >>> dhsic(x, y, x ^ y, rng=7).pvalue < 0.01
    True
    """
    measure = Measure(metric, kernel=kernel, bandwidth=bandwidth)
    fields = _run_independence_test(_core.dhsic, _name_blocks(blocks), measure, options)
    return HsicResult(
        **fields,
        kernels=tuple(
            block_measure.kernel for block_measure in measure.split_by_block(len(blocks))
        ),
    )


@fill_docstring
def distance_multivariance(
    *blocks: Data,
    metric: PerBlock[Metric] = "euclidean",
    exponent: float = 1.0,
    **options: "Unpack[Keywords]",
) -> IndependenceResult:
    """Test whether the d blocks are mutually independent, by total distance multivariance.

    The statistic is n [mean(prod (1 + A)) - 1] / (2^d - d - 1), where A = -H D H / mean(D) for a
    block's distances D (Boettcher, Keller-Ressel and Schilling 2019).

    Parameters
    ----------
    *blocks : array_like
        From 2 to 256 row-paired blocks of any widths. A 1-D input is one column.
    {metric}
    {exponent}
    {options}

    Notes
    -----
    {independence}

    A block's scale does not matter. As with `distance_covariance`, heavy tails cost power: lower
    `exponent`, or use `dhsic`. A rejection does not say which blocks are dependent.

    References
    ----------
    Boettcher, Keller-Ressel and Schilling (2019). Distance multivariance: new dependence measures
    for random vectors. Annals of Statistics 47(5), 2757-2789.

    Examples
    --------
    >>> import numpy as np
    >>> x, y = np.random.default_rng(0).integers(0, 2, (2, 100))
    >>> distance_multivariance(x, y, x ^ y, rng=7).pvalue
    0.0001
    """
    measure = Measure(metric, exponent)
    fields = _run_independence_test(
        _core.distance_multivariance, _name_blocks(blocks), measure, options
    )
    return IndependenceResult(**fields)


@fill_docstring
def conditional_hsic(
    x: Data,
    y: Data,
    *,
    given: Data | None,
    regressor: Regressor | None = None,
    **options: "Unpack[Keywords]",
) -> ConditionalResult:
    """Test whether `x` and `y` are independent given `given`.

    Bounded features of each side are regressed on `given`, and the statistic measures how far
    their residuals covary, globally and locally in `given`. There is nothing to tune, a column's
    unit and origin do not matter, and time and memory are linear in the rows.

    Parameters
    ----------
    x, y : array_like
        Row-paired blocks of any widths, with at least 20 rows. Text, booleans and categoricals
        are labels, and all other columns are numbers.
    given : array_like or None
        What to account for, read in the same way. With no columns, or constant ones, this is a
        test of plain independence.
    regressor : object, optional
        A model with scikit-learn's `fit` and `predict`. Copies of it predict each column of `x` and
        `y` from `given` in five folds, and those predictions join the regressions' basis.
    {options}

    Raises
    ------
    ValueError
        If `given` is sampled too sparsely: the p-value is small, but regression errors that `x`
        and `y` share could explain it.

    Notes
    -----
    The null distribution comes from giving the rows' residual products random signs. Here "auto"
    means "approximate", which fits a distribution to it and never resamples; `n_resamples`, `rng`
    and `stop_after` serve "monte-carlo". "exact", "cycles", `confidence_level` and the keywords for
    dependent rows raise errors. So do `strata`: put them in `given`.

    Rows must be independent of each other. No test of this hypothesis has an exact type I error
    rate when `given` is continuous (Shah and Peters 2020). This one controls it if the way in which
    at least one side depends on `given` can be learned from the rows, as smooth, periodic, spatial
    and tree-like functions and pairwise interactions can. It can reject a true null if both sides
    follow one function of many columns that is neither learnable nor visible between neighboring
    rows. The manual's page on conditional independence says where the rate was measured.

    A side that `given` determines is independent of anything given it. The p-value is then 1, and
    the result's `determined` says so.

    References
    ----------
    Shah and Peters (2020). The hardness of conditional independence testing and the generalised
    covariance measure. Annals of Statistics 48(3), 1514-1538.

    Examples
    --------
    >>> import numpy as np
    >>> z, e, f = np.random.default_rng(0).standard_normal((3, 500))
    >>> x, y = z**2 + e, np.cos(z) + f / 2
    >>> conditional_hsic(x, y, given=None).pvalue < 1e-6
    True
    >>> conditional_hsic(x, y, given=z).pvalue > 0.05
    True
    """
    check_keywords("conditional_hsic", options)
    reader = ArgumentReader()
    blocks = (
        reader.read_variables(x, "x"),
        reader.read_variables(y, "y"),
        reader.read_covariates(given),
    )
    run = partial(_core.conditional_hsic, blocks, wrap_regressor(regressor))
    return ConditionalResult(**run_test(run, options, reader))


@fill_docstring
def partial_distance_covariance(
    x: Data,
    y: Data,
    *,
    given: Data,
    metric: PerBlock[Metric] = "euclidean",
    exponent: float = 1.0,
    **options: "Unpack[Keywords]",
) -> PartialDistanceCovarianceResult:
    """Measure dependence beyond `given`. This is not a test of conditional independence.

    It can be far from zero where `x` and `y` are independent given `given`, and zero where they are
    not: for that question, use `conditional_hsic`. The U-centered distance matrices of `x` and `y`
    are projected off that of `given`, and the statistic is n times their inner product over
    n (n - 3) (Szekely and Rizzo 2014). A resample permutes the projected matrix of `y`.

    Parameters
    ----------
    x, y, given : array_like
        Row-paired blocks of any widths. A tuple of metrics has one for each of the three.
    {metric}
    {exponent}
    {options}

    Notes
    -----
    The p-value is for the hypothesis that `pdcov` is 0 in the population. Its type I error rate is
    not exact, since projecting makes the rows of a matrix only nearly exchangeable. Rows must be
    independent of each other, unless `strata`, `clusters` or `serial` says how they are not.

    References
    ----------
    Szekely and Rizzo (2014). Partial distance correlation with methods for dissimilarities. Annals
    of Statistics 42(6), 2382-2412.

    Examples
    --------
    >>> x, z = [0, 1, 3, 7, 8, 12], [2, 0, 5, 4, 11, 9]
    >>> partial_distance_covariance(x, x, given=z).pdcor
    1.0
    >>> partial_distance_covariance(x, z, given=z).pdcor
    0.0
    """
    blocks = {"x": x, "y": y, "given": given}
    fields = _run_independence_test(
        _core.partial_distance_covariance, blocks, Measure(metric, exponent), options
    )
    return PartialDistanceCovarianceResult(**fields)


def _name_blocks(blocks: Sequence[Data]) -> dict[str, Data]:
    return {f"blocks[{k}]": block for k, block in enumerate(blocks)}


def _read_blocks(
    reader: ArgumentReader, blocks: Mapping[str, Data], measure: Measure
) -> list[tuple[Array, Measure]]:
    named = zip(blocks.items(), measure.split_by_block(len(blocks)), strict=True)
    return [
        (reader.read_block(block, name, block_measure), reader.get_measure(name, block_measure))
        for (name, block), block_measure in named
    ]


def _run_independence_test(
    test: Callable[[Any, CallContext], TestOutput[_Fields]],
    blocks: Mapping[str, Data],
    measure: Measure,
    options: Keywords,
) -> _Fields:
    check_keywords(test.__name__, options)
    reader = ArgumentReader()
    arrays = _read_blocks(reader, blocks, measure)
    return run_test(partial(test, arrays), options, reader)
