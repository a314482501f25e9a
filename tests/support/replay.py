"""Reference calibrations, with NumPy's permutations or full enumeration."""

from dataclasses import dataclass
from itertools import combinations, count, permutations, product
from math import factorial, isqrt, prod

import numpy as np
import pandas as pd

from . import oracles


@dataclass(frozen=True)
class Replay:
    statistic: float
    null: np.ndarray
    exceedances: int
    pvalue: float


def split_by_stratum(strata, n):
    codes = np.zeros(n, dtype=int) if strata is None else oracles.encode_labels(strata)
    return [np.flatnonzero(codes == s) for s in range(codes.max() + 1)]


def merge_strata(strata, segments):
    """Returns one value per row, from one sequence per stratum."""
    merged = np.empty(sum(map(len, strata)), dtype=int)
    for rows, part in zip(strata, segments, strict=True):
        merged[rows] = part
    return merged


def permute_within_strata(rng, strata):
    return merge_strata(strata, [rows[rng.permutation(len(rows))] for rows in strata])


def permute_multiset(codes):
    """Every distinct ordering of a multiset."""
    if len(codes) == 0:
        yield codes
        return
    is_first_label = codes == codes[0]
    suffixes = list(permute_multiset(codes[~is_first_label]))
    for indices in combinations(range(len(codes)), is_first_label.sum()):
        others = np.delete(np.arange(len(codes)), indices)
        for suffix in suffixes:
            arranged = np.full(len(codes), codes[0])
            arranged[others] = suffix
            yield arranged


class IndependencePlan:
    """A resample is one permutation for each block after the first."""

    def __init__(self, name, blocks, row_order=None, block_order=None, strata=None, **geometry):
        matrices = oracles.compute_matrices(name, blocks, **geometry)
        n = len(matrices[0])
        rows = np.arange(n) if row_order is None else np.asarray(row_order)
        order = range(len(blocks)) if block_order is None else block_order
        self.first, *self.rest = (matrices[r][np.ix_(rows, rows)] for r in order)
        self.strata = split_by_stratum(None if strata is None else [strata[i] for i in rows], n)
        self.formula = oracles.INDEPENDENCE[name]
        self.observed = [np.arange(n)] * len(self.rest)
        self.tie_tolerance = 2.0**-40

    def score(self, perms):
        transformed = (
            m.take(p, axis=0).take(p, axis=1) for m, p in zip(self.rest, perms, strict=True)
        )
        return self.formula(self.first, *transformed)

    def sample_permutation(self, rng):
        return [permute_within_strata(rng, self.strata) for _ in self.rest]

    def enumerate_permutations(self):
        perms = [
            merge_strata(self.strata, segments)
            for segments in product(*map(permutations, self.strata))
        ]
        return product(perms, repeat=len(self.rest))


class EqualityPlan:
    """A resample is a labeling of the pooled rows."""

    def __init__(self, name, samples, groups=None, strata=None, **geometry):
        pooled, self.observed = oracles.pool_samples(samples, groups)
        m = oracles.compute_matrix(name, pooled, **geometry)
        self.score = oracles.create_scorer(name, m)
        self.strata = split_by_stratum(strata, len(m))
        has_wide_tolerance = name == "energy_distance" and m.max() <= 256 * np.median(m)
        self.tie_tolerance = 2.0**-26 if has_wide_tolerance else 2.0**-40

    def sample_permutation(self, rng):
        return self.observed[permute_within_strata(rng, self.strata)]

    def enumerate_permutations(self):
        within = (permute_multiset(self.observed[rows]) for rows in self.strata)
        return (merge_strata(self.strata, segments) for segments in product(*within))


def create_plan(name, arrays, **options):
    return (IndependencePlan if name in oracles.INDEPENDENCE else EqualityPlan)(
        name, arrays, **options
    )


def _score_permutations(plan, resamples):
    statistic = plan.score(plan.observed)
    null = np.array([plan.score(permutation) for permutation in resamples])
    tolerance = plan.tie_tolerance * abs(statistic)
    if null.dtype != object:
        # Replaces the product's minimum tolerance, twice its error bound. On data of order one it
        # exceeds the oracle's rounding error, and is far below any gap between distinct scores.
        tolerance = max(tolerance, 1e-11 * abs(null).max(), 1e-13)
    return float(statistic), null.astype(float), null - statistic >= -tolerance


def run_exact(plan):
    statistic, null, exceeds = _score_permutations(plan, plan.enumerate_permutations())
    return Replay(statistic, null, int(exceeds.sum()), exceeds.mean())


def run_monte_carlo(plan, rng, n_resamples, stop_after=None):
    rng = np.random.default_rng(rng)
    statistic, null, exceeds = _score_permutations(
        plan, (plan.sample_permutation(rng) for _ in range(n_resamples))
    )
    b = int(exceeds.sum())
    if stop_after is not None and b >= stop_after:
        last = np.flatnonzero(exceeds)[stop_after - 1] + 1
        return Replay(statistic, null[:last], stop_after, stop_after / last)
    return Replay(statistic, null, b, (b + 1) / (n_resamples + 1))


def run_cycles(plan, rng, n_resamples, stop_after=None):
    """Scores every circular shift of each random permutation, except the observed order."""
    rng, n = np.random.default_rng(rng), len(plan.strata[0])
    first, segments, b = rng.permutation(n), [], 0
    items = plan.observed if isinstance(plan, EqualityPlan) else np.arange(n)

    def create_permutation(rolled):
        permutation = np.empty(n, int)
        permutation[first] = rolled
        return permutation if isinstance(plan, EqualityPlan) else [permutation]

    for cycle in range(-(-(n_resamples + 1) // n)):
        v = items[rng.permutation(n) if cycle else first]
        shifts = range(0 if cycle else 1, n)
        statistic, null, exceeds = _score_permutations(
            plan, (create_permutation(np.roll(v, s)) for s in shifts)
        )
        segments.append(null)
        b += int(exceeds.sum())
        if stop_after is not None and b >= stop_after:
            break
    null = np.concatenate(segments)
    return Replay(statistic, null, b, (b + 1) / (len(null) + 1))


def generate_partial_labelings(seed, sizes, rows):
    """Yields the resamples of a screen's later rounds: 512 labelings of the first `rows` rows."""
    n, largest = sum(sizes), np.argmax(sizes)
    for block in count(1):
        rng = np.random.Generator(np.random.PCG64(seed).advance(block * (isqrt(2**113) | 1)))
        labels = np.full((512, n), largest)
        if 32 * (n - sizes[largest]) <= n:
            others = np.repeat(range(len(sizes)), sizes)
            for labeling, label in product(labels, others[others != largest]):
                while labeling[row := rng.integers(n)] != largest:
                    pass
                labeling[row] = label
        else:
            remaining = np.tile(sizes, (512, 1))
            for row in range(rows):
                indices = rng.integers(n - row, size=512)
                labels[:, row] = (indices[:, None] >= remaining.cumsum(axis=1)).sum(axis=1)
                remaining[range(512), labels[:, row]] -= 1
        yield labels[:, :rows]


class PartialPlan(IndependencePlan):
    """The plan of partial distance covariance, from three distance matrices."""

    def __init__(self, x, y, given, strata=None):
        n, c = len(x), oracles.u_center(given)
        self.first, second = (
            u - c * (u * c).sum() / (c * c).sum() for u in map(oracles.u_center, (x, y))
        )
        self.rest, self.observed = [second], [np.arange(n)]
        self.strata, self.tie_tolerance = split_by_stratum(strata, n), 2.0**-40
        self.formula = lambda a, b: (a * b).sum() / (n - 3)
        norms = np.linalg.norm(self.first) * np.linalg.norm(second)
        self.pdcor = (self.first * second).sum() / norms


def compute_projection(*columns):
    design = np.column_stack(columns).astype(float)
    return design @ np.linalg.pinv(design, rcond=1e-10)


def find_cells(groups, given, strata):
    """Returns the effective strata: `strata`, crossed with the categorical covariates."""
    given = pd.DataFrame(given)
    categorical = given.loc[
        :, [given[c].dtype.kind != "f" or given[c].nunique() < 3 for c in given]
    ]
    codes = pd.Series(list(map(tuple, categorical.to_numpy()))).factorize()[0]
    is_mixed = categorical.shape[1] < given.shape[1]
    if codes.max() == 0 or (is_mixed and len(codes) > 10 * (codes.max() + 1)):
        return strata
    if strata is not None:
        codes = pd.Series(list(zip(codes, strata, strict=True))).factorize()[0]
    counts = pd.crosstab(codes, np.asarray(groups)).to_numpy().tolist()
    labelings = prod(factorial(sum(row)) // prod(map(factorial, row)) for row in counts)
    return codes if labelings >= 1000 else strata


def compute_denominator(h, e, g):
    """Returns the studentized denominator, before its lower bound is applied."""
    has_residual = np.diag(e) > 1e-9
    weights = np.diag(h)[has_residual] / np.diag(e)[has_residual]
    weights += np.diag(h)[~has_residual].sum() / np.trace(e)
    return weights @ np.diag(e @ g @ e)[has_residual]


class PermanovaPlan(EqualityPlan):
    """A resample permutes the design matrix's rows. Its score is the (studentized) F ratio."""

    def __init__(self, d, groups, given=None, strata=None, studentized=True, use_cells=True):
        n = len(d)
        eye, covariates = np.eye(n), [np.ones(n)]
        if given is not None:
            covariates.append(pd.get_dummies(pd.DataFrame(given)))
            strata = find_cells(groups, given, strata) if use_cells else strata
        p, q = (
            compute_projection(*covariates),
            compute_projection(*covariates, pd.get_dummies(groups)),
        )
        g = -(eye - 1 / n) @ d @ (eye - 1 / n) / 2
        self.h, self.e, self.residuals = q - p, eye - q, (eye - p) @ g @ (eye - p)
        self.df = round(np.trace(self.h)), round(np.trace(self.e))
        self.between, self.within = np.trace(self.h @ g), np.trace(self.e @ g)
        null_mean = self.df[0] * self.within / self.df[1]
        self.statistic = self.between / null_mean
        self.r_squared = self.between / np.trace(g)
        null_mean = compute_denominator(self.h, self.e, g) if studentized else null_mean
        self.corrected = (self.between - null_mean) / np.trace(g)
        self.observed, self.strata = np.arange(n), split_by_stratum(strata, n)
        self.studentized, self.tie_tolerance = studentized, 2.0**-36

    def score(self, perm):
        h, e = (m[np.ix_(perm, perm)] for m in (self.h, self.e))
        denominator = self.df[0] * (e * self.residuals).sum() / self.df[1]
        if self.studentized:
            denominator = max(compute_denominator(h, e, self.residuals), denominator / 4)
        return (h * self.residuals).sum() / denominator
