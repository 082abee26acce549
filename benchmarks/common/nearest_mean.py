"""Five-way few-shot accuracy of fixed features, in which no query sees another."""

import torch
from torch import Tensor

from common.data import ImageSet
from common.meta.episodes import Episodes, Shape

WAYS, QUERIES = 5, 15
_TASKS_AT_ONCE = 200


def nearest_mean_accuracy(features: Tensor, labels: Tensor, *, shots: int, tasks: int, seed: int) -> float:
    """In percent, by Euclidean distance. The tasks depend on the labels and the seed alone."""
    if not features.isfinite().all():
        return torch.nan
    queries = max(1, min(QUERIES, int(labels.bincount().min()) - shots))
    shape, cpu = Shape(WAYS, shots, queries), torch.device("cpu")
    episodes = Episodes(ImageSet(features, labels.cpu(), ()), shape, cpu)
    generator, correct = torch.Generator().manual_seed(seed), 0
    for part in torch.arange(tasks).split(_TASKS_AT_ONCE):
        support, query = shape.split(episodes.images[episodes.draw(len(part), generator)])
        guesses = torch.cdist(query, support.unflatten(1, (shots, WAYS)).mean(1)).argmin(2)
        correct += int((guesses == shape.split(shape.labels(1, cpu))[1]).sum())
    return 100 * correct / (tasks * WAYS * queries)
