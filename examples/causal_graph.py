"""Find a causal graph with causal-learn's PC algorithm, on `conditional_hsic`.

Needs `pip install causal-learn`.
"""

import numpy as np
from causallearn.search.ConstraintBased.PC import pc
from causallearn.utils.cit import CIT_Base, register_ci_test

from distkern.independence import conditional_hsic


class ConditionalHsic(CIT_Base):
    method = "conditional_hsic"

    def __call__(self, x: int, y: int, given: tuple[int, ...] = ()) -> float:
        data = self.data
        try:
            return conditional_hsic(data[:, x], data[:, y], given=data[:, list(given)]).pvalue
        except ValueError as error:
            if "sampled too sparsely" not in str(error):
                raise
            # Without a valid p-value there is no evidence of independence, so the edge stays.
            return 0.0


register_ci_test("conditional_hsic", ConditionalHsic)

if __name__ == "__main__":
    a, b, e, f = np.random.default_rng(0).standard_normal((4, 1000))
    c = a**2 + np.sin(2 * b) + e / 2
    d = np.cos(c) + f / 2
    table, names = np.column_stack([a, b, c, d]), list("abcd")
    graph = pc(table, 0.01, "conditional_hsic", node_names=names, show_progress=False)
    print("At the level 0.01:", *graph.G.get_graph_edges(), sep="\n")
