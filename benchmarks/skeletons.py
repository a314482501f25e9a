"""Recover the skeletons of random nonlinear graphs with PC, on `conditional_hsic` and on KCI."""

import argparse
import time

import numpy as np
from causallearn.search.ConstraintBased.PC import pc

import examples.causal_graph  # noqa: F401 - registers the test
from benchmarks import machine
from benchmarks.distributions import Array
from benchmarks.markdown import Table, format_duration

GRAPH_COUNT = 20
ROWS = 300
ALPHA = 0.05
LINK_FUNCTIONS = (
    lambda v: v,
    lambda v: 1.5 * np.tanh(2 * v),
    lambda v: 1.5 * np.sin(2 * v),
    lambda v: 0.7 * v * v,
    lambda v: 1.5 * np.abs(v),
)


def simulate_graph(index: int) -> tuple[Array, Array]:
    """The data and the edges of a graph of 6 to 10 nodes, with a mean degree of 2.5."""
    rng = np.random.default_rng([14, index])
    nodes = 6 + index % 5
    edges = np.triu(rng.random((nodes, nodes)) < 2.5 / (nodes - 1), 1)
    data = rng.normal(size=(ROWS, nodes))
    for node in range(nodes):
        for parent in np.flatnonzero(edges[:, node]):
            size = rng.choice([-1, 1]) * rng.uniform(0.7, 1.4)
            data[:, node] += size * LINK_FUNCTIONS[rng.integers(len(LINK_FUNCTIONS))](
                data[:, parent]
            )
        data[:, node] = (data[:, node] - data[:, node].mean()) / data[:, node].std()
    return data, edges


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tests", nargs="*", default=["conditional_hsic", "kci"])
    parser.add_argument("--first", type=int, default=0, help="the number of the first graph")
    args = parser.parse_args()
    caption = (
        f"{machine.describe_hardware()}; {GRAPH_COUNT} graphs, {ROWS} rows each, level {ALPHA}."
    )
    table = Table(caption, "Test", "True edges found", "Missed", "False edges", "F1", "Time")
    for test in args.tests:
        true_positives = false_negatives = false_positives = 0
        # Processor time, which counts every thread.
        start = time.process_time()
        for data, edges in map(simulate_graph, range(args.first, args.first + GRAPH_COUNT)):
            estimated_edges = np.triu(pc(data, ALPHA, test, show_progress=False).G.graph != 0, 1)
            true_positives += (estimated_edges & edges).sum()
            false_negatives += (edges & ~estimated_edges).sum()
            false_positives += (estimated_edges & ~edges).sum()
        f1 = 2 * true_positives / (2 * true_positives + false_negatives + false_positives)
        seconds = time.process_time() - start
        table.add_row(
            test,
            str(true_positives),
            str(false_negatives),
            str(false_positives),
            f"{f1:.3f}",
            format_duration(seconds),
        )


if __name__ == "__main__":
    main()
