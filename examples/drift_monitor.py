"""Has the stream of embeddings drifted from those on which a model was validated?

The embeddings are simulated: points around a few topics, with a new topic from day 5 on.
"""

import numpy as np

from distkern import equality

DAYS, WIDTH, ALPHA = 7, 96, 0.05
rng = np.random.default_rng(0)
topics = rng.standard_normal((9, WIDTH))


def simulate_embeddings(row_count: int, novel_count: int = 0) -> np.ndarray:
    """The last `novel_count` rows are about a topic that the reference has never seen."""
    topic_indices = np.r_[rng.integers(8, size=row_count - novel_count), np.full(novel_count, 8)]
    return np.asarray(topics[topic_indices] + rng.standard_normal((row_count, WIDTH)))


validation_rows = simulate_embeddings(4_000)
reference = equality.Reference(validation_rows, metric="cosine")

for day in range(1, DAYS + 1):
    batch = simulate_embeddings(100, novel_count=20 if day >= 5 else 0)
    result = reference.test(batch, n_resamples=999, stop_after=20, rng=day)
    line = f"day {day}: p = {result.pvalue:.3f}, effect = {result.effect_corrected:+.4f}"
    # Each day is a separate test, so alpha is Bonferroni-corrected.
    if result.pvalue <= ALPHA / DAYS and result.witness is not None:
        # The batch's rows follow the reference's. The most negative are least like the reference.
        outlier_rows = np.argsort(result.witness[len(validation_rows) :])[:5]
        line += f"; drift, most of all in rows {sorted(outlier_rows.tolist())}"
    print(line)
