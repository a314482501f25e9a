"""Whether a frame of numbers and labels has drifted, in which columns, and in which rows."""

import numpy as np
import pandas as pd

from distkern import equality, screen


def simulate_customers(row_count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Simulated records."""
    return pd.DataFrame(
        {
            "income": rng.lognormal(10.5, 0.4, row_count),
            "age": rng.integers(18, 80, row_count),
            "country": rng.choice(["FR", "DE", "IT", "PT"], row_count, p=[0.4, 0.3, 0.2, 0.1]),
            "member": rng.random(row_count) < 0.3,
        }
    )


def main() -> None:
    rng = np.random.default_rng(0)
    before, after = simulate_customers(600, rng), simulate_customers(300, rng)
    # Simulates a faulty data source: forty records with one country and tripled incomes.
    after.loc[:39, "country"] = "PT"
    after.loc[:39, "income"] *= 3

    result = equality.mmd(before, after, metric="standardized", bandwidth="adaptive", rng=7)
    print(f"Drift: p = {result.pvalue:.4f}")

    pooled = pd.concat({"before": before, "after": after})
    period = pooled.index.get_level_values(0)
    columns = screen.columns(pooled, groups=period, metric="standardized", rng=7).to_pandas()
    print("\nBy column:")
    print(columns[["first", "effect_corrected", "pvalue_adjusted"]].to_string(index=False))

    # The witness is negative where a row is more typical of the second sample.
    drifted_rows = after.assign(witness=result.witness[len(before) :]).nsmallest(30, "witness")
    faulty_count = np.sum(drifted_rows.index < 40)
    print(f"\nOf the 30 most drifted rows, {faulty_count} came from the faulty source:")
    print(drifted_rows.head().to_string())


if __name__ == "__main__":
    main()
