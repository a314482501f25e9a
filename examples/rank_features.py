"""Which measurements of a wine depend on its alcohol content, beyond what its cultivar explains?"""

from pathlib import Path

import pandas as pd

from distkern import screen

wine = pd.read_csv(Path(__file__).parent.parent / "fixtures" / "wine.csv")
features = wine.drop(columns=["alcohol", "cultivar"])

overall = screen.columns(features, wine["alcohol"], rng=7).to_pandas()
# Cultivars differ in nearly everything. Permuting within them removes that as an explanation.
within = screen.columns(features, wine["alcohol"], strata=wine["cultivar"], rng=7)

ranking = overall.set_index("first")[["effect_corrected", "pvalue_adjusted"]]
ranking["within_cultivars"] = within.pvalue_adjusted
print(ranking.sort_values("effect_corrected", ascending=False).round(4))
