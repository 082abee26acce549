"""The benchmarks' five-way few-shot score."""

import math

from torch import Tensor

from uniform_prior.evaluation import few_shot

WAYS, QUERIES = 5, 15


def queries_for(labels: Tensor, shots: int) -> int:
    """Fewer than usual where the smallest class demands it."""
    return max(1, min(QUERIES, int(labels.unique(return_counts=True)[1].min()) - shots))


def nearest_mean_accuracy(
    features: Tensor, labels: Tensor, *, shots: int, tasks: int, seed: int, ways: int = WAYS
) -> float:
    """In percent. A model that diverged scores NaN."""
    if not features.isfinite().all():
        return math.nan
    queries = queries_for(labels, shots)
    return 100 * few_shot(features, labels, ways=ways, shots=shots, queries=queries, tasks=tasks, seed=seed)["accuracy"]
