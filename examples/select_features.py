"""A screen as the scoring function of scikit-learn's `SelectKBest`."""

import numpy as np
from sklearn.feature_selection import SelectKBest, f_regression

from distkern import screen


def score_dependence(table: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scores and p-values, one for each column. For class labels, pass `groups=target`."""
    result = screen.columns(table, target, rng=7)
    return result.effect_corrected, result.pvalue


def main() -> None:
    rng = np.random.default_rng(0)
    table = rng.standard_normal((400, 30))
    target = table[:, 3] ** 2 + 2 * np.cos(2 * table[:, 11]) + table[:, 20] + rng.normal(size=400)
    print("The target follows columns 3, 11 and 20, and only the last one linearly.")
    for name, score in {"distance correlation": score_dependence, "F test": f_regression}.items():
        selector = SelectKBest(score, k=3).fit(table, target)
        selected = selector.get_support(indices=True)
        summary = ", ".join(f"{k} (p = {selector.pvalues_[k]:.4f})" for k in selected)
        print(f"  {name:22} picks {summary}")


if __name__ == "__main__":
    main()
