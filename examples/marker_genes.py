"""Which genes mark each cell type, and which respond to a treatment, donor by donor?"""

from types import SimpleNamespace

import numpy as np
import pandas as pd
from scipy import sparse

from distkern import screen


def simulate_cells() -> SimpleNamespace:
    """Stands in for an AnnData: `X` has a row for each cell, and `obs` describes the cells."""
    rng = np.random.default_rng(0)
    donor, cell_type = np.repeat(np.arange(24), 40), rng.integers(3, size=960)
    # Every gene varies between donors. Genes 0 to 2 mark a type each, and gene 3 responds.
    rates = 0.4 * rng.lognormal(0, 0.4, (24, 40))[donor]
    rates[np.arange(960), cell_type] *= 6
    rates[donor >= 12, 3] *= 6
    obs = pd.DataFrame(
        {"type": np.array(["B", "T", "NK"])[cell_type], "donor": donor, "treated": donor >= 12}
    )
    return SimpleNamespace(X=sparse.csr_matrix(np.log1p(rng.poisson(rates), dtype="f4")), obs=obs)


cells = simulate_cells()

# Each type against all other cells. Cells are permuted within their donor, so that donor effects
# are not mistaken for markers of the types that a donor has most of.
markers = screen.columns(
    cells.X, groups=cells.obs["type"], control=screen.REST, strata=cells.obs["donor"], rng=7
).to_pandas()
markers = markers.rename(columns={"first": "gene", "second": "type"})
significant = markers.query("pvalue_adjusted <= 0.05").sort_values(
    "effect_corrected", ascending=False
)
print(significant.groupby("type").head(1)[["type", "gene", "effect_corrected", "pvalue_adjusted"]])

# Donors were treated, not cells, so donors are the units. Testing cells finds donor effects too.
by_cell = screen.columns(cells.X, groups=cells.obs["treated"], rng=7)
by_donor = screen.columns(cells.X, groups=cells.obs["treated"], clusters=cells.obs["donor"], rng=7)
for unit, result in {"cells": by_cell, "donors": by_donor}.items():
    print(f"Respond, with {unit} as units:", np.flatnonzero(result.pvalue_adjusted <= 0.05))
