"""Repeated measures: the investment of 11 US firms in each of 20 years (Grunfeld's data).

Size is a property of a firm, not of a year, so there are 11 independent units.
"""

from pathlib import Path

import numpy as np

from distkern import equality

FIRMS = Path(__file__).parent.parent / "fixtures" / "firms.csv"


def main() -> None:
    table = np.genfromtxt(FIRMS, delimiter=",", names=True, dtype=None, encoding="utf-8")
    firm = table["firm"]
    rate = np.log(table["invest"] / table["value"])
    first_year = table[table["year"] == 1935]
    large_firms = first_year["firm"][first_year["value"] > np.median(first_year["value"])]
    is_large = np.isin(firm, large_firms)
    units = {"years as the units": None, "firms as the units": firm}

    print("Do the five largest firms invest another fraction of their market value?")
    for name, clusters in units.items():
        result = equality.energy_distance(rate, groups=is_large, clusters=clusters, rng=7)
        print(f"  {name:22}p = {result.pvalue:.4f}")

    print("\nA check: split the firms at random, 200 times. How often is p <= 0.05?")
    rng = np.random.default_rng(0)
    splits = [np.isin(firm, rng.choice(np.unique(firm), 5, replace=False)) for _ in range(200)]
    for name, clusters in units.items():
        results = (
            equality.energy_distance(rate, groups=half, clusters=clusters, n_resamples=999, rng=7)
            for half in splits
        )
        print(f"  {name:22}{np.mean([result.pvalue <= 0.05 for result in results]):.3f}")


if __name__ == "__main__":
    main()
