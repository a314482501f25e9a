"""Fixture files and seeded data sets."""

import csv
import json
from pathlib import Path

import numpy as np
import pandas as pd

FIXTURES = Path(__file__).parents[2] / "fixtures"
KINDS = ("normal", "cauchy", "tied")
X = np.array([0, 1, 3, 7, 8, 12])
Y = np.array([2, 0, 5, 4, 11, 9])


def load_cases(name):
    return json.loads((FIXTURES / name).read_text())


def format_case_id(case):
    return "-".join(map(str, [case["test"], case["data"], *case.get("rows", [])]))


def load_arguments(case, *, as_integers=False):
    """Returns the arrays and keywords of a fixture case. `as_integers` multiplies by 100."""
    with (FIXTURES / case["data"]).open(newline="") as file:
        rows = list(csv.DictReader(file))[slice(*case.get("rows", [None]))]

    def read_block(names):
        values = np.array([[float(row[name]) for name in names] for row in rows])
        return np.rint(100 * values) if as_integers else values

    if "blocks" in case:
        return [read_block(names) for names in case["blocks"]], {}
    return [read_block(case["columns"])], {"groups": [row[case["groups"]] for row in rows]}


def load_iris_pair():
    """Returns the versicolor and virginica rows, in centimeters."""
    table = np.loadtxt(FIXTURES / "iris.csv", delimiter=",", skiprows=1, usecols=range(4))
    return table[50:100], table[100:]


def sample_rows(rng, n, width=2, kind="normal"):
    """Returns `n` random rows, of which at least two differ."""
    for _ in range(1000):
        x = {
            "normal": rng.standard_normal,
            "cauchy": rng.standard_cauchy,
            "tied": lambda shape: rng.integers(0, 3, shape).astype(float),
            "integers": lambda shape: rng.integers(1, 100, shape).astype(float),
            "binary": lambda shape: rng.integers(0, 2, shape).astype(float),
        }[kind]((n, width))
        if (x != x[0]).any():
            return x
    raise ValueError(f"cannot sample distinct rows with n={n}, width={width}")


def create_polygon(n, angle=0.0, step=1):
    angles = angle + 2 * np.pi * (step * np.arange(n) % n) / n
    return np.column_stack([np.cos(angles), np.sin(angles)])


def rotate_randomly(x, rng):
    """Applies a random orthogonal matrix. Unlike a BLAS product, it keeps equal rows equal."""
    q, _ = np.linalg.qr(rng.standard_normal((x.shape[1],) * 2))
    return (x[:, :, None] * q).sum(axis=1)


def create_covariate_data(n, group_count=3, seed=0):
    """Returns rows, group labels, and covariates that are correlated with both."""
    rng = np.random.default_rng([seed, n])
    labels = rng.permutation(np.minimum(np.arange(n) % (group_count + 1), group_count - 1))
    given = pd.DataFrame({"age": rng.normal(labels, 2), "site": rng.choice(list("abc"), n)})
    shift = given.age + (given.site == "a")
    return rng.exponential(size=(n, 4)) + shift.to_numpy()[:, None], labels, given


def create_mixed_frame(n, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({
        "income": rng.lognormal(10, 1, n),
        "age": rng.integers(18, 90, n),
        "country": rng.choice(["fr", "de", "it", "pt"], n, p=[0.6, 0.2, 0.15, 0.05]),
        "member": rng.random(n) < 0.3,
        "plan": pd.Categorical(rng.integers(0, 5, n)),
        "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D"),
        "currency": "EUR",
        "rate": 0.2,
    })  # fmt: skip
