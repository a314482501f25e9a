"""Time series: by how many quarters does US consumption lead investment (1959 to 2009)?"""

from pathlib import Path

import numpy as np

from distkern import independence

ECONOMY = Path(__file__).parent.parent / "fixtures" / "us_economy.csv"


def main() -> None:
    levels = np.loadtxt(ECONOMY, delimiter=",", skiprows=1, usecols=(2, 3)).T
    for name, series in (("levels", levels), ("differences", np.diff(levels))):
        try:
            independence.distance_covariance(*series, serial=True)
        except ValueError as error:
            print(f"The {name} raise an error: {error}.\n")

    growth_rates = np.diff(np.log(levels))
    result = independence.distance_covariance(*growth_rates, serial=True, max_lag=3)
    print(f"The growth of investment follows that of consumption at lag {result.lag}:")
    print(f"  dCor = {result.dcor:.2f}, and p = {result.pvalue:.3f}; its minimum is 7 / 202\n")
    for lag, statistic in enumerate(result.by_lag, -3):
        print(f"  lag {lag:2}  {statistic:.5f}")


if __name__ == "__main__":
    main()
