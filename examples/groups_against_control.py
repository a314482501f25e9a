"""How far is each iris species from a control, and does a second half of the control differ?"""

from pathlib import Path

import pandas as pd

from distkern import screen

iris = pd.read_csv(Path(__file__).parent.parent / "fixtures" / "iris.csv")
labels = iris.pop("species")
# Every other versicolor is the control; the rest are a group that should not stand out.
labels[(labels == "versicolor") & (labels.index % 2 == 0)] = "control"

print(screen.groups(iris, labels, control="control", adjust="holm", rng=7))
