"""Every test on Anderson's iris measurements."""

from pathlib import Path

import numpy as np

from distkern import equality, independence
from distkern.results import Result

IRIS = Path(__file__).parent.parent / "fixtures" / "iris.csv"


def print_result(name: str, result: Result) -> None:
    print(f"  {name:24} statistic = {result.statistic:<10.4g} p = {result.pvalue:.4f}")


def main() -> None:
    flowers = np.loadtxt(IRIS, delimiter=",", skiprows=1, usecols=range(4))
    species = np.loadtxt(IRIS, delimiter=",", skiprows=1, usecols=4, dtype=str)
    setosa = flowers[species == "setosa"]
    sepals, petals = setosa[:, :2], setosa[:, 2:]

    print("In Iris setosa, is the size of the sepals independent of that of the petals?")
    print_result("distance covariance", independence.distance_covariance(sepals, petals, rng=7))
    print_result("HSIC", independence.hsic(sepals, petals, rng=7))
    print(f"  dCor = {independence.distance_correlation(sepals, petals):.3f}")

    print("\nIs its sepal length independent of its petal length, given the sepal width?")
    length, width, petal = setosa.T[:3]
    print_result("conditional HSIC", independence.conditional_hsic(length, petal, given=width))
    partial = independence.partial_distance_covariance(length, petal, given=width, calibration=None)
    print(f"  partial dCor = {partial.pdcor:.3f}")

    print("\nAre its four measurements mutually independent?")
    print_result("dHSIC", independence.dhsic(*setosa.T, rng=7))
    print_result("distance multivariance", independence.distance_multivariance(*setosa.T, rng=7))

    print("\nDo the three species share one distribution?")
    print_result("energy distance", equality.energy_distance(flowers, groups=species, rng=7))
    print_result("ball divergence", equality.ball_divergence(flowers, groups=species, rng=7))
    print_result("PERMANOVA", equality.permanova(flowers, groups=species, rng=7))

    print("\nDo the first and the last 25 setosa flowers?")
    print_result("MMD", equality.mmd(setosa[:25], setosa[25:], rng=7))
    print("\nA small p-value says no. From 9,999 random permutations, the least is 0.0001.")


if __name__ == "__main__":
    main()
