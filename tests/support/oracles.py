"""Direct implementations of the published formulas, independent of distkern.

Each formula takes float64 matrices, or object matrices of fractions for an exact answer.
"""

from decimal import Decimal, localcontext
from fractions import Fraction
from itertools import combinations
from math import prod

import numpy as np
from scipy.spatial.distance import pdist, squareform


def reshape_to_matrix(x):
    x = np.asarray(x)
    return x.reshape(len(x), -1)


def compute_distances(x, metric="euclidean"):
    x = reshape_to_matrix(x)
    if metric == "discrete":
        return (x[:, None] != x[None]).any(axis=2).astype(float)
    x = x.astype(float)
    if metric == "precomputed":
        return x
    if metric == "cosine":
        x = x / np.linalg.norm(x, axis=1, keepdims=True)
    if metric == "standardized":
        x = x / x.std(axis=0)
    return squareform(pdist(x))


def compute_exact_distances(x):
    """Distances within one column, as fractions."""
    values = np.array([Fraction(float(v)) for v in np.ravel(x)])
    return abs(values[:, None] - values[None])


def compute_median_bandwidth(d):
    upper = d[np.triu_indices(len(d), 1)]
    return np.median(upper[upper > 0]) if upper.any() else np.nan


@np.vectorize
def _compute_precise_exp(value):
    with localcontext() as context:
        context.prec = 70
        return Fraction((Decimal(value.numerator) / value.denominator).exp())


def compute_gram(d, kernel="rbf", bandwidth="median"):
    if not d.any():
        return d + 1
    s = compute_median_bandwidth(d) if bandwidth == "median" else bandwidth
    s, exp = (Fraction(s), _compute_precise_exp) if d.dtype == object else (s, np.exp)
    return exp({"rbf": -((d / s) ** 2) / 2, "laplacian": -d / s}[kernel])


def compute_mean(m):
    return m.sum() / m.size


def compute_row_means(m):
    return m.sum(axis=1) / len(m)


def double_center(m):
    """H m H, for symmetric m."""
    rows = compute_row_means(m)
    return m - rows[:, None] - rows[None] + compute_mean(m)


def u_center(m):
    n = len(m)
    rows = m.sum(axis=1) / (n - 2)
    u = m - rows[:, None] - rows[None] + m.sum() / ((n - 1) * (n - 2))
    np.fill_diagonal(u, 0)
    return u


def compute_cosine(a, b):
    return compute_mean(a * b) / np.sqrt(float(compute_mean(a * a) * compute_mean(b * b)))


def distance_correlation(dx, dy):
    return np.sqrt(compute_cosine(double_center(dx), double_center(dy)))


def compute_unbiased_dcor2(dx, dy):
    return compute_cosine(u_center(dx), u_center(dy))


def distance_covariance(dx, dy):
    return len(dx) * compute_mean(double_center(dx) * double_center(dy))


def hsic(kx, ky):
    return compute_mean(kx * double_center(ky))


def dhsic(*grams):
    joint = compute_mean(prod(grams))
    margins = prod(compute_mean(k) for k in grams)
    cross = compute_mean(prod(compute_row_means(k) for k in grams))
    return len(grams[0]) * (joint + margins - 2 * cross)


def compute_off_diagonal_dhsic(*grams):
    """dHSIC without its permutation-invariant terms, which cause cancellation for many blocks."""
    joint = prod(grams)
    np.fill_diagonal(joint, 0)
    return len(joint) * (
        compute_mean(joint) - 2 * compute_mean(prod(compute_row_means(k) for k in grams))
    )


def distance_multivariance(*ds):
    d = len(ds)
    factors = [1 - double_center(m) / compute_mean(m) if m.any() else m + 1 for m in ds]
    return len(ds[0]) * (compute_mean(prod(factors)) - 1) / (2**d - d - 1)


def compute_group_sums(m, codes):
    indicators = np.eye(codes.max() + 1, dtype=int)[codes].astype(m.dtype)
    return indicators.T @ m @ indicators, indicators.sum(axis=0)


def compute_mean_distances(d, codes):
    sums, sizes = compute_group_sums(d, codes)
    return sums / np.outer(sizes, sizes)


def compute_energy_matrix(d, codes):
    m = compute_mean_distances(d, codes)
    return 2 * m - np.diag(m)[:, None] - np.diag(m)[None]


def energy_distance(d, codes):
    sizes = np.bincount(codes).astype(d.dtype)
    weighted = compute_energy_matrix(d, codes) * np.outer(sizes, sizes) / np.add.outer(sizes, sizes)
    return np.triu(weighted, 1).sum()


def mmd(k, codes):
    sums, (n, m) = compute_group_sums(k - np.diag(np.diag(k)), codes)
    return sums[0, 0] / (n * (n - 1)) + sums[1, 1] / (m * (m - 1)) - 2 * sums[0, 1] / (n * m)


def ball_divergence(d, codes):
    """Returns the exact value from the definition, which uses only ranks within rows of `d`."""
    total = Fraction(0)
    for pair in combinations(range(codes.max() + 1), 2):
        x, y = (np.flatnonzero(codes == g) for g in pair)
        for group_rows in (x, y):
            for i in group_rows:
                for j in group_rows:
                    inside = d[i] <= d[i, j]
                    fraction_x, fraction_y = (
                        Fraction(int(inside[g].sum()), len(g)) for g in (x, y)
                    )
                    total += (fraction_x - fraction_y) ** 2 / len(group_rows) ** 2
    return total


class BallCounter:
    """Computes `ball_divergence` faster, from integer counts along sorted neighbors."""

    def __init__(self, d):
        self.neighbors = np.argsort(d, axis=1)
        self.last_tie_indices = np.array(
            [np.searchsorted(np.sort(row), row, "right") - 1 for row in d]
        )

    def __call__(self, codes):
        sizes = np.bincount(codes)
        labels = np.arange(len(sizes))[:, None, None]
        total = Fraction(0)
        for a, size in enumerate(sizes.tolist()):
            group_rows = np.flatnonzero(codes == a)
            cumulative = np.cumsum(
                codes[self.neighbors[group_rows]] == labels, axis=2, dtype=np.int32
            )
            inside = np.take_along_axis(
                cumulative, self.last_tie_indices[group_rows][None, :, group_rows], axis=2
            )
            differences = inside[a] * sizes[:, None, None] - inside * np.int64(size)
            squares = (differences**2).sum(axis=(1, 2))
            for other in np.unique(sizes).tolist():
                total += Fraction(int(squares[sizes == other].sum()), size**4 * other**2)
        return total


INDEPENDENCE = {f.__name__: f for f in (distance_covariance, hsic, dhsic, distance_multivariance)}
KERNEL_TESTS = ("hsic", "dhsic", "mmd")


def compute_matrix(
    name, x, *, metric="euclidean", exponent=1, kernel="rbf", bandwidth="median", exact=False
):
    """The distance or Gram matrix that the named test is defined on."""
    if kernel == "precomputed":
        return np.asarray(x, dtype=float)
    d = compute_exact_distances(x) if exact else compute_distances(x, metric)
    return compute_gram(d, kernel, bandwidth) if name in KERNEL_TESTS else d**exponent


def compute_matrices(name, blocks, **geometry):
    """Returns one matrix per block. A tuple option has one value per block."""
    return [
        compute_matrix(
            name, x, **{k: v[r] if isinstance(v, tuple) else v for k, v in geometry.items()}
        )
        for r, x in enumerate(blocks)
    ]


def encode_labels(labels):
    codes = {}
    return np.array([codes.setdefault(label, len(codes)) for label in labels])


def pool_samples(samples, groups=None):
    if groups is None:
        groups = [k for k, sample in enumerate(samples) for _ in range(len(sample))]
    return np.concatenate([reshape_to_matrix(s) for s in samples]), encode_labels(groups)


def create_scorer(name, m):
    """The named equality statistic as a function of the group codes."""
    if name == "ball_divergence":
        return BallCounter(m)
    formula = {"energy_distance": energy_distance, "mmd": mmd}[name]
    return lambda codes: formula(m, codes)


def compute_statistic(name, *arrays, groups=None, **geometry):
    """Returns the expected statistic of the named test for the same arguments."""
    if name in INDEPENDENCE:
        return INDEPENDENCE[name](*compute_matrices(name, arrays, **geometry))
    pooled, codes = pool_samples(arrays, groups)
    return create_scorer(name, compute_matrix(name, pooled, **geometry))(codes)


def compute_permutation_moments(a, b):
    """Returns the mean and standard deviation of sum(a * b[p][:, p]) over all permutations p."""
    n, sums = len(a), []
    for m in (a, b):
        d, off = np.diag(m), m - np.diag(np.diag(m))
        rows, total, squares = off.sum(1), off.sum(), np.sum(off**2)
        overlapping = rows @ rows - squares
        disjoint = total**2 - 4 * overlapping - 2 * squares
        sums.append(
            [
                d.sum(),
                total,
                d @ d,
                d.sum() ** 2 - d @ d,
                d @ rows,
                d.sum() * total - 2 * d @ rows,
                squares,
                overlapping,
                disjoint,
            ]
        )
    tuple_counts = np.cumprod([n, n - 1.0, n - 2, n - 3])
    terms = np.prod(sums, axis=0) / tuple_counts[[0, 1, 0, 1, 1, 2, 1, 2, 3]]
    mean = terms[0] + terms[1]
    return mean, np.sqrt(terms[2:] @ [1, 1, 4, 2, 2, 4, 1] - mean**2)


def compute_off_diagonal_mean(m):
    return (m.sum() - np.trace(m)) / (len(m) * (len(m) - 1))


def compute_unbiased_energy(d, codes, a, b):
    first, second = (np.flatnonzero(codes == group) for group in (a, b))
    within = (compute_off_diagonal_mean(d[np.ix_(rows, rows)]) for rows in (first, second))
    return 2 * d[np.ix_(first, second)].mean() - sum(within)


def compute_witness(m, codes):
    others = ~np.eye(len(m), dtype=bool)
    first, second = (m.mean(axis=1, where=others & (codes == group)) for group in (0, 1))
    differences = first - second
    return differences - (differences[codes == 0].mean() + differences[codes == 1].mean()) / 2


def compute_distance_powers(rows, exponent=1.0):
    return squareform(pdist(np.reshape(rows, (len(rows), -1)))) ** exponent
