"""Reference implementations of clusters and circular shifts, as in docs/designs.md."""

from fractions import Fraction
from itertools import product
from math import factorial, prod

import numpy as np
from scipy import stats

from . import oracles, replay
from .replay import PermanovaPlan


def have_different_sizes(sizes, groups):
    for group in set(groups):
        inside, outside = sizes[groups == group], sizes[groups != group]
        distance = stats.ks_2samp(inside, outside, method="asymp").statistic
        if distance * np.sqrt(len(inside) * len(outside) / len(sizes)) > 0.95:
            return True
    return False


def limit_sizes(sizes, groups):
    min_count = np.bincount(groups).min()
    median = min(np.quantile(sizes[groups == g], 0.5, method="higher") for g in set(groups))
    return sizes if min_count >= 10 else np.minimum(sizes, median * max(min_count - 1, 2) // 2)


def match_sizes(sizes, groups, strata, seeds):
    kept = sizes.copy()
    for rows in replay.split_by_stratum(strata, len(sizes)):
        ranked = [
            sorted(rows[groups[rows] == g], key=lambda c: (sizes[c], seeds[c]))
            for g in set(groups[rows])
        ]
        for group in ranked:
            for j, c in enumerate(group):
                q = Fraction(2 * j + 1, 2 * len(group))
                kept[c] = min(sizes[other[int(q * len(other))]] for other in ranked)
    return kept


def find_size_classes(sizes, strata):
    all_classes = []
    for rows in replay.split_by_stratum(strata, len(sizes)):
        rows = rows[10 * sizes[rows] >= np.quantile(sizes[rows], 0.25, method="lower")]
        first, *others = sorted(rows, key=lambda c: -sizes[c])
        classes = [[first]]
        for index, c in enumerate(others):
            last = sizes[classes[-1]]
            if len(others) - index >= 4:
                is_new = len(last) >= 4 and 1.5 * sizes[c] < last[0] and sizes[c] != last[-1]
            else:
                is_new = 2 * sizes[c] < last[-1] and prod(map(factorial, map(len, classes))) >= 100
            classes += [[]] * int(is_new)
            classes[-1].append(c)
        all_classes += classes
    return all_classes


def hash_splitmix64(value):
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def shuffle_clusters(x, codes, metric):
    """Returns each cluster's rows in subsampling order, and each cluster's seed."""
    sums = oracles.compute_matrix("energy_distance", x, metric=metric).sum(axis=1)
    ascending = np.sort(sums)
    is_distinct = np.diff(ascending) > 1e-11 * ascending[1:]
    ranks = np.r_[0, np.cumsum(is_distinct)][np.searchsorted(ascending, sums)]
    members = [np.flatnonzero(codes == c) for c in range(codes.max() + 1)]
    rank_sums = [int(ranks[rows].sum()) for rows in members]
    seeds = [hash_splitmix64(total + sum(map(hash_splitmix64, rank_sums))) for total in rank_sums]
    ranked = [sorted(rows, key=lambda row: (ranks[row], *x[row])) for rows in members]
    pairs = zip(seeds, ranked, strict=True)
    return [np.random.default_rng(seed).permutation(rows) for seed, rows in pairs], seeds


def compute_cluster_matrix(name, m, codes):
    means = oracles.compute_mean_distances(m, codes)
    means = (means + means.T) / 2
    within = np.diag(means)
    return means if name in oracles.KERNEL_TESTS else means - (within[:, None] + within[None]) / 2


class ClusterDesign:
    """The subsampled rows, and the matrices and labels of the clusters."""

    def __init__(self, test, arrays, clusters, groups=None, strata=None, **geometry):
        codes = oracles.encode_labels(clusters)
        sizes, first_rows = np.bincount(codes), np.unique(codes, return_index=True)[1]
        self.test, self.strata = test, None if strata is None else np.asarray(strata)[first_rows]
        self.is_aggregated = sizes.max() > 1
        metric = geometry.get("metric", "euclidean")
        if test.is_paired:
            classes, self.strata = find_size_classes(sizes, self.strata), np.full(len(sizes), -1)
            for k, members in enumerate(classes):
                sizes[members], self.strata[members] = sizes[members].min(), k
            used = self.strata >= 0
            arrays = [x[used[codes]] for x in arrays]
            codes = oracles.encode_labels(codes[used[codes]])
            sizes, self.strata = sizes[used], self.strata[used]
        shuffled = [shuffle_clusters(x.reshape(len(x), -1), codes, metric) for x in arrays]
        if not test.is_paired:
            self.groups = oracles.encode_labels(groups)[first_rows]
            if not have_different_sizes(sizes, self.groups):
                pass
            elif test.name == "ball_divergence":
                sizes = match_sizes(sizes, self.groups, self.strata, shuffled[0][1])
            else:
                sizes = limit_sizes(sizes, self.groups)
        kept = [
            np.concatenate([cluster_rows[c][:k] for c, k in enumerate(sizes)])
            for cluster_rows, _ in shuffled
        ]
        self.rows = kept[0]
        self.subsamples = [x[rows] for x, rows in zip(arrays, kept, strict=True)]
        matrices = oracles.compute_matrices(test.name, self.subsamples, **geometry)
        self.matrices = [compute_cluster_matrix(test.name, m, codes[self.rows]) for m in matrices]

    def create_plan(self, result):
        # With `kernel="precomputed"`, the oracles use distance and Gram matrices unchanged.
        options = {"strata": self.strata, "kernel": "precomputed"}
        if self.test.is_paired:
            order = result.row_order, result.block_order
            return replay.IndependencePlan(self.test.name, self.matrices, *order, **options)
        plan = replay.EqualityPlan(self.test.name, self.matrices, self.groups, **options)
        if self.is_aggregated and self.test.name != "ball_divergence":
            studentize_plan(plan, self.test.name, self.matrices[0])
        return plan


def studentize_plan(plan, name, matrix):
    """Makes `plan` score labelings by the studentized ratio, on the scale of its statistic.

    Returns the function from labels to the ratio's z-score, or None for groups of one size.
    """
    counts = np.bincount(plan.observed)
    if counts.min() == counts.max():
        return None
    slope = len(counts)
    if name == "mmd":
        matrix = (np.diag(matrix)[:, None] + np.diag(matrix)) / 2 - matrix
        slope = 2 * counts.sum() / counts.prod()

    def compute_equivalent_squares(labels):
        fit = PermanovaPlan(matrix, labels)
        ratio = fit.score(fit.observed)
        return (fit.between + fit.within) * ratio / (max(ratio, 0) + fit.df[1] / fit.df[0])

    offset = plan.score(plan.observed) - slope * compute_equivalent_squares(plan.observed)
    plan.score = lambda labels: offset + slope * compute_equivalent_squares(labels)
    plan.tie_tolerance = 2.0**-40
    fit = PermanovaPlan(matrix, plan.observed)
    mean, sd = oracles.compute_permutation_moments(fit.h, fit.residuals)
    return lambda labels: (compute_equivalent_squares(labels) - mean) / sd


def score_shifts(name, blocks, shifts, **geometry):
    """Returns the statistic for each tuple of circular shifts of the blocks after the first."""
    plan = replay.IndependencePlan(name, blocks, **geometry)
    rows = np.arange(len(blocks[0]))
    return np.array([plan.score([np.roll(rows, s) for s in offsets]) for offsets in shifts])


def list_shifts(n, blocks):
    return list(product(range(n), repeat=blocks - 1))


def count_exceedances(statistic, null):
    return int(np.sum(null >= statistic - 1e-11 * abs(statistic)))
