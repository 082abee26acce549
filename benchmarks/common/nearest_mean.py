"""Five-way few-shot accuracy of fixed features, in which no query sees another."""

import torch
from torch import Tensor

from common.meta.episodes import class_members

WAYS, QUERIES = 5, 15
_TASKS_AT_ONCE = 200


def nearest_mean_accuracy(features: Tensor, labels: Tensor, *, shots: int, tasks: int, seed: int) -> float:
    """In percent, by Euclidean distance. The tasks depend on the labels and the seed alone."""
    if not features.isfinite().all():
        return torch.nan
    features, members = features.cpu(), class_members(labels.cpu())
    queries = min(QUERIES, int((members >= 0).sum(1).min()) - shots)
    if len(members) < WAYS or queries < 1:
        raise ValueError(f"A {shots}-shot task needs {WAYS} classes, each with more than {shots} images.")
    generator, correct = torch.Generator().manual_seed(seed), 0
    for part in torch.arange(tasks).split(_TASKS_AT_ONCE):
        classes = members[torch.rand(len(part), len(members), generator=generator).topk(WAYS).indices]
        lots = torch.rand(classes.shape, generator=generator).masked_fill_(classes < 0, -1)
        drawn = features[classes.gather(2, lots.topk(shots + queries).indices)]
        guesses = torch.cdist(drawn[:, :, shots:].flatten(1, 2), drawn[:, :, :shots].mean(2)).argmin(2)
        correct += int((guesses == torch.arange(WAYS).repeat_interleave(queries)).sum())
    return 100 * correct / (tasks * WAYS * queries)
