"""The expected result of a complete call, with any combination of keywords."""

from types import SimpleNamespace

import numpy as np

from . import designs, oracles, replay
from .replay import PartialPlan, PermanovaPlan

PARTIAL = "partial_distance_covariance"


class CallOracle:
    """`arrays` are blocks, with partial dCov's `given` last, or the pooled rows of two groups.

    `order` is the rows' and blocks' canonical order, which a result reports. A median bandwidth
    comes from the `fixed` rows alone, if there are any.
    """

    def __init__(self, name, arrays, order=(None, None), fixed=None, **options):
        self.name, self.options, self.order = name, options, order
        self.is_paired = name in (*oracles.INDEPENDENCE, PARTIAL)
        complete = np.flatnonzero(~np.isnan(np.hstack(arrays)).any(axis=1))
        arrays = [x[complete] for x in arrays]
        self.groups, self.given, self.strata, clusters = (
            options[key][complete] if key in options else None
            for key in ("groups", "given", "strata", "clusters")
        )
        kept = units = np.arange(len(complete))
        metric = "standardized" if options.get("metric") == "standardized" else "euclidean"
        if clusters is not None:
            design = designs.ClusterDesign(
                self, arrays, clusters, self.groups, self.strata, metric=metric
            )
            arrays = design.subsamples
            units = oracles.encode_labels(clusters)
            first_rows, kept = np.unique(units, return_index=True)[1], design.rows
            self.strata, self.groups = design.strata, getattr(design, "groups", None)
            self.given = None if self.given is None else self.given[first_rows]
        self.rows, self.units = complete[kept], units[kept]
        geometry = {"exponent": 2 if name == "permanova" else 1, "metric": metric}
        scaled = arrays if fixed is None else [fixed[~np.isnan(fixed).any(axis=1)]]
        distances = (oracles.compute_distances(x, metric) for x in scaled)
        self.grid = self._create_bandwidth_grid(
            np.array(list(map(oracles.compute_median_bandwidth, distances)))
        )
        self.matrices = [
            [
                m if clusters is None else designs.compute_cluster_matrix(name, m, self.units)
                for m in oracles.compute_matrices(
                    name, arrays, bandwidth=tuple(bandwidths), **geometry
                )
            ]
            for bandwidths in self.grid
        ]

    def _create_bandwidth_grid(self, medians):
        if self.options.get("bandwidth") != "adaptive":
            return [medians]
        if self.is_paired:
            return medians / [(1, 1), (2, 2), (4, 4), (8, 1), (1, 8)]
        return [medians * 2.0**k for k in range(-5, 2)]

    def _create_plan(self, matrices):
        if self.name == PARTIAL:
            return PartialPlan(*matrices, self.strata)
        if self.name == "permanova":
            return PermanovaPlan(*matrices, self.groups, self.given, self.strata)
        # With `kernel="precomputed"`, the oracles use distance and Gram matrices unchanged.
        options = {"strata": self.strata, "kernel": "precomputed"}
        if self.is_paired:
            return replay.IndependencePlan(self.name, matrices, *self.order, **options)
        return replay.EqualityPlan(self.name, matrices, self.groups, **options)

    def _compute_factors(self, plan, matrices):
        """Two matrices whose products sum to the statistic, apart from a positive factor."""
        if self.name == "permanova":
            return plan.h, plan.residuals
        if self.is_paired:
            return oracles.double_center(plan.first) / len(plan.first) ** 2, oracles.double_center(
                plan.rest[0]
            )
        sizes, same = np.bincount(plan.observed)[plan.observed], np.equal.outer(*[self.groups] * 2)
        if self.name == "energy_distance":
            return np.where(same, -1, 1) / np.outer(sizes, sizes), matrices[0]
        weights = np.where(same, 1, -1) / (sizes[:, None] * (sizes - same))
        return weights - np.diag(np.diag(weights)), matrices[0]

    def compute_fields(self, calibration, **resampling):
        """Returns the expected fields, for the `calibration` that the result reports."""
        plans = list(map(self._create_plan, self.matrices))
        zscores = [None]
        if "clusters" in self.options and self.name in ("energy_distance", "mmd"):
            pairs = zip(plans, self.matrices, strict=True)
            zscores = [
                designs.studentize_plan(plan, self.name, *matrices) for plan, matrices in pairs
            ]
        plan, scores = plans[0], [candidate.score for candidate in plans]
        if len(plans) > 1 and zscores[0]:
            scores = zscores
            plan.score = lambda permutation: max(score(permutation) for score in scores)
        elif len(plans) > 1:
            moments = [
                oracles.compute_permutation_moments(*factors)
                for factors in map(self._compute_factors, plans, self.matrices)
            ]
            scores = [
                lambda permutation, score=score, mean=mean, sd=sd: (score(permutation) - mean) / sd
                for score, (mean, sd) in zip(scores, moments, strict=True)
            ]
            plan.score = lambda permutation: max(score(permutation) for score in scores)
        if self.options.get("serial"):
            resampled, lag = _replay_shifts(plan, self.options.get("max_lag", 0), resampling)
            observed = [np.roll(rows, -lag) for rows in plan.observed]
        elif calibration == "exact":
            resampled, lag, observed = replay.run_exact(plan), 0, plan.observed
        else:
            run_replay = replay.run_cycles if calibration == "cycles" else replay.run_monte_carlo
            resampled, lag, observed = run_replay(plan, **resampling), 0, plan.observed
        best = np.argmax([score(observed) for score in scores])
        fields = SimpleNamespace(
            resampled=resampled, n=len(self.rows), lag=lag, bandwidths=self.grid[best]
        )
        fields.statistic = getattr(plan, "statistic", resampled.statistic)
        fields.effect_corrected = self._compute_effect(
            plans[best], self.matrices[best], observed, resampled
        )
        fields.zscore = (
            resampled.statistic if len(plans) > 1 else self._compute_zscore(plan, resampled)
        )
        if zscores[0] and len(plans) == len(plan.strata) == 1:
            fields.zscore = zscores[0](observed)
        if self.name in ("energy_distance", "mmd"):
            similarities = self.matrices[best][0] * (1 if self.name == "mmd" else -1)
            fields.witness = oracles.compute_witness(similarities, plan.observed)[self.units]
        return fields

    def _compute_effect(self, plan, matrices, observed, resampled):
        if self.name == "permanova":
            return plan.corrected
        if self.name == "ball_divergence":
            return resampled.statistic - resampled.null.mean()
        if self.name == "mmd":
            return oracles.mmd(*matrices, observed)
        if self.name == "energy_distance":
            between = matrices[0][np.ix_(observed == 0, observed == 1)].mean()
            return oracles.compute_unbiased_energy(*matrices, observed, 0, 1) / (2 * between)
        if len(plan.rest) > 1:
            return np.nan
        pair = plan.first, plan.rest[0][np.ix_(*observed * 2)]
        return oracles.compute_cosine(*(oracles.u_center(m - np.diag(np.diag(m))) for m in pair))

    def _compute_zscore(self, plan, resampled):
        is_free = len(plan.strata) == 1 and not self.options.get("serial")
        if is_free and self.name != "ball_divergence" and len(getattr(plan, "rest", ())) < 2:
            a, b = self._compute_factors(plan, self.matrices[0])
            mean, sd = oracles.compute_permutation_moments(a, b)
            return (np.sum(a * b) - mean) / sd
        return (resampled.statistic - resampled.null.mean()) / resampled.null.std()


def _replay_shifts(plan, max_lag, resampling):
    """Returns the replay of a serial test, and the lag with the largest statistic."""
    rows = plan.observed[0]
    n = len(rows)
    if len(plan.rest) > 1:
        plan.sample_permutation = lambda rng: [
            np.roll(rows, s) for s in rng.integers(n, size=len(plan.rest))
        ]
        return replay.run_monte_carlo(plan, **resampling), 0
    scores = np.array([plan.score([np.roll(rows, s)]) for s in range(n)])
    lags = np.arange(-max_lag, max_lag + 1)
    statistic, *null = (scores[(s - lags) % n].max() for s in range(n))
    b = designs.count_exceedances(abs(statistic), np.array(null) - statistic + abs(statistic))
    return replay.Replay(statistic, np.array(null), b, (b + 1) / n), lags[scores[-lags].argmax()]
