"""Seeded calls of any test or screen, with extreme data and random keywords."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pandas as pd

from distkern import equality, independence, screen

from . import containers, oracles
from .containers import choose_option

PAIRED_NAMES = sorted({*independence.__all__} - {"distance_correlation"})
GROUPED_NAMES = sorted({*equality.__all__} - {"Reference"})
FORMS = {
    "blocks": PAIRED_NAMES,
    "target": PAIRED_NAMES,
    "pairs": PAIRED_NAMES,
    "pooled": GROUPED_NAMES,
    "samples": GROUPED_NAMES,
    "between": GROUPED_NAMES,
    "groups": GROUPED_NAMES,
    "reference": ["energy_distance", "mmd"],
}
SCREEN_FORMS = ("target", "pairs", "between", "groups")
LABEL_KEYWORDS = ("groups", "strata", "clusters")


def sample_column(rng, n):
    normal = rng.normal(size=n)
    ordinary = [normal, rng.standard_cauchy(n), rng.integers(3, size=n), rng.poisson(0.2, n)]
    extreme = [
        np.zeros(n),
        np.arange(n),
        normal * choose_option(rng, [1e-320, 1e-160, 1e160, 1e307]),
        normal + 1e15,
        np.where(np.arange(n) == n // 2, choose_option(rng, [2.0**40, -1.7e308]), normal.round()),
    ]
    return choose_option(rng, ordinary if rng.random() < 0.75 else extreme).astype(float)


class RandomCall:
    """`blocks` and `options` hold plain arrays, or dicts of arrays if a column has text."""

    def __init__(self, form, seed):
        self.form, self.rng = form, np.random.default_rng([seed, list(FORMS).index(form)])
        rng, self.seed = self.rng, seed
        self.name = name = choose_option(rng, FORMS[form])
        self.n = choose_option(rng, [2, 3, 5, 8, 17, 24, 33, 48, 61, 64, 97, 130])
        if self.sample_bernoulli(0.03):
            # From 500 rows, "auto" may select cycles.
            self.n = choose_option(rng, [500, 523])
        self.has_missing = self.sample_bernoulli(0.25)
        self.options = self._sample_calibration() | self._sample_measure() | self._sample_design()
        count = 1 + (form in ("blocks", "target"))
        count += form == "blocks" and name in ("dhsic", "distance_multivariance") and seed % 2
        self.blocks = [self._sample_block() for _ in range(count)]
        if count > 1 and self.sample_bernoulli(0.1):
            self.blocks[1] = self.blocks[0]
        if name in ("conditional_hsic", "partial_distance_covariance") or (
            name == "permanova" and self.sample_bernoulli(0.6)
        ):
            self.options["given"] = self._sample_given()

    def sample_bernoulli(self, probability):
        return self.rng.random() < probability

    def _sample_options(self, probability, **choices):
        return {
            key: choose_option(self.rng, values)
            for key, values in choices.items()
            if self.sample_bernoulli(probability)
        }

    def _sample_calibration(self):
        options = {"n_resamples": choose_option(self.rng, [1, 19, 70, 200]), "rng": 7}
        options["stop_after"] = choose_option(self.rng, [None, 1, 5])
        if self.form in SCREEN_FORMS and self.n < 50 and self.sample_bernoulli(0.1):
            # Without `n_resamples`, a screen resamples in rounds.
            options = {"rng": 7}
        methods = ["monte-carlo", "cycles", "approximate", "approximate", None, "exact", "shifts"]
        options |= self._sample_options(0.5, calibration=methods)
        options |= self._sample_options(
            0.12, confidence_level=[1e-9, 0.9, 1 - 1e-15], max_memory=[2**22]
        )
        return options | (
            {"nan_policy": "omit"} if self.has_missing and self.sample_bernoulli(0.9) else {}
        )

    def _sample_measure(self):
        if self.name == "conditional_hsic":
            return {}
        metrics = ["standardized", "standardized", "discrete", "cosine", "precomputed"]
        options = self._sample_options(
            0.5, metric=metrics[: 5 if self.form in ("blocks", "pooled") else 4]
        )
        if self.name in oracles.KERNEL_TESTS:
            bandwidths = ["adaptive", "adaptive", {0.5, 2.0}, {1e-300, 1, 1e300}, 1e-300, 1, 1e300]
            return options | self._sample_options(0.5, bandwidth=bandwidths, kernel=["laplacian"])
        if self.name == "ball_divergence":
            return options
        return options | self._sample_options(0.25, exponent=[1e-9, 0.5, 1, 1.999])

    def _sample_design(self):
        rng, n, options = self.rng, self.n, {}
        self.units = np.arange(n)
        if self.sample_bernoulli(0.05 if self.name == "conditional_hsic" else 0.3):
            self.units = choose_option(
                rng, [self.units // 2, rng.integers(n // 3 + 1, size=n), self.units]
            )
            options["clusters"] = self._insert_missing(self.units, -1)
        if self.sample_bernoulli(0.05 if self.name == "conditional_hsic" else 0.2):
            options["strata"] = self._insert_missing(rng.integers(3, size=n)[self.units], -1)
        if self.name in PAIRED_NAMES and self.sample_bernoulli(
            0.1 if options or self.has_missing else 0.4
        ):
            options |= {"serial": True} | self._sample_options(0.5, max_lag=[1, 2])
        if self.form in ("pooled", "between", "groups"):
            count = (
                2
                if self.name == "mmd" and self.form == "pooled"
                else choose_option(rng, [2, 2, 3, 5])
            )
            options["groups"] = self._insert_missing(rng.integers(count, size=n)[self.units], -1)
        if self.form in ("between", "groups"):
            options |= self._sample_options(0.5, control=[screen.REST, 0])
        if self.form in ("samples", "reference"):
            self.split_index = (
                self.units.searchsorted(self.units[n // 2]) if self.sample_bernoulli(0.8) else n - 1
            )
        return options

    def _insert_missing(self, values, missing):
        if not self.has_missing or self.sample_bernoulli(0.6):
            return values
        return np.where(
            self.rng.random(self.n) < choose_option(self.rng, [0.05, 0.5]), missing, values
        )

    def _sample_block(self, units=slice(None), takes_text=False):
        rng, metric = self.rng, self.options.get("metric")
        columns = [sample_column(rng, self.n)[units] for _ in range(choose_option(rng, [1, 2, 3]))]
        columns = [self._insert_missing(values, np.nan) for values in columns]
        takes_text |= metric in ("standardized", "discrete") or self.name == "conditional_hsic"
        if takes_text and self.sample_bernoulli(0.6):
            text = self._insert_missing(rng.choice(list("uvw"), self.n).astype(object)[units], None)
            return {f"c{k}": values for k, values in enumerate([*columns[1:], text])}
        if metric != "precomputed" or takes_text:
            return np.column_stack(columns)
        rows = np.tanh(np.column_stack(columns))
        return np.linalg.norm(rows[:, None] - rows, axis=2)

    def _sample_given(self):
        return self._sample_block(self.units, takes_text=self.name == "permanova")

    def get_arguments(self):
        """Positional arguments and keywords."""
        blocks = self.blocks
        if self.form in ("samples", "reference"):
            blocks = [
                take_rows(blocks[0], part)
                for part in (slice(self.split_index), slice(self.split_index, None))
            ]
        labels = {key: self.options[key] for key in LABEL_KEYWORDS if key in self.options}
        nullable = {key: np.where(codes < 0, np.nan, codes) for key, codes in labels.items()}
        return blocks, self.options | nullable

    def wrap_arguments(self):
        """Returns the same arguments in random containers."""
        (blocks, options), rng = self.get_arguments(), self.rng
        if options.get("metric") == "precomputed":
            wrap = choose_option(rng, [np.asfortranarray, np.ndarray.tolist, pd.DataFrame])
        else:
            wrap = partial(containers.wrap_block, rng)
        for key in LABEL_KEYWORDS:
            if key in options and not (key == "groups" and options.get("control") == 0):
                options[key] = containers.wrap_labels(rng, self.options[key])
        if self.name == "partial_distance_covariance":
            options["given"] = wrap(options["given"])
        elif "given" in options:
            options["given"] = containers.wrap_block(rng, options["given"], is_data=False)
        # A screen on three workers is also given an executor.
        return list(map(wrap, blocks)), options | {"workers": choose_option(rng, [1, 2, 3])}

    def run(self, blocks, options):
        if self.form in SCREEN_FORMS:
            run = {"pairs": screen.pairs, "groups": screen.groups}.get(self.form, screen.columns)
            with ThreadPoolExecutor(2) as pool:
                executor = pool if options.get("workers") == 3 else None
                return run(*blocks, test=self.name, executor=executor, **options)
        if self.form != "reference":
            return self.function(*blocks, **options)
        options = dict(options)
        keys = {"metric", "exponent", "kernel", "bandwidth"} & options.keys()
        measure = {key: options.pop(key) for key in keys}
        policy = options.get("nan_policy", "raise")
        reference = equality.Reference(blocks[0], self.name, nan_policy=policy, **measure)
        self.bandwidth = reference.bandwidth
        return reference.test(blocks[1], **options)

    @property
    def function(self):
        return getattr(independence if self.name in PAIRED_NAMES else equality, self.name)

    def run_equivalent_call(self, result, row):
        """The single call that a reference's test, or one row of a screen, should equal."""
        blocks, options = self.get_arguments()
        if self.form == "reference":
            bandwidth = {} if self.bandwidth is None else {"bandwidth": self.bandwidth}
            # A reference never selects cycles.
            return self.function(
                *blocks, **options | bandwidth | {"calibration": result.calibration}
            )
        first, second, control = result.first[row], result.second[row], options.pop("control", None)
        if self.form == "target":
            return self.function(_select_column(blocks[0], first), blocks[1], **options)
        if self.form == "pairs":
            return self.function(
                _select_column(blocks[0], first), _select_column(blocks[0], second), **options
            )
        block = blocks[0] if self.form == "groups" else _select_column(blocks[0], first)
        if self.form == "between":
            if control is None:
                return self.function(block, **options)
            first, second = second, control
        groups = options.pop("groups")
        others = (
            (groups != first) & ~np.isnan(groups) if second is screen.REST else groups == second
        )
        group_rows = np.flatnonzero(groups == first), np.flatnonzero(others)
        for key in {"given", *LABEL_KEYWORDS} & options.keys():
            options[key] = take_rows(options[key], np.concatenate(group_rows))
        return self.function(*(take_rows(block, rows) for rows in group_rows), **options)

    def __repr__(self):
        options = ", ".join(f"{key}={value!r:.24}" for key, value in self.options.items())
        return f"<{self.form} by {self.name}, seed {self.seed}: {self.n} rows, {options}>"


def take_rows(block, rows):
    return (
        {k: value[rows] for k, value in block.items()} if isinstance(block, dict) else block[rows]
    )


def _select_column(block, name):
    return {name: block[name]} if isinstance(block, dict) else block[:, name]
