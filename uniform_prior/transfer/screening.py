"""Finding the samples that would mislead a FewShotClassifier."""

import torch
from torch import Tensor

# Chosen on the tuning cases of benchmarks/few_labels.py.
NEAR_COPY = 0.5  # of the usual squared distance from an unlabelled row to its nearest neighbour

FEWEST_UNLABELLED, _BLOCK = 10, 256


def without_near_copies(points: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """They would pass for independent evidence, and inflate the confidence.

    The points have unit length. The first have these classes, and the rest are unlabelled, also in the result.
    """
    labelled, unlabelled = points[: len(classes)], points[len(classes) :]
    if len(unlabelled) < FEWEST_UNLABELLED:
        return points, classes
    # In a tight class, unlabelled rows lie as close as classmates do, so those are no copies.
    nearest = 1 - torch.cat([(block @ unlabelled.T).amax(1) for block in labelled.split(_BLOCK)])
    limits = nearest.clamp(max=NEAR_COPY * _usual_gap(unlabelled, points))
    originals = _gaps_to_earlier_classmates(labelled, classes) >= limits
    return torch.cat([labelled[originals], unlabelled]), classes[originals]


def are_lopsided(points: Tensor, classes: Tensor) -> bool:
    """Whether the unlabelled rows' mean lies further from the middle of the classes than an even mix's usually does."""
    labelled, unlabelled, counts = points[: len(classes)], points[len(classes) :], classes.bincount()
    weights = 1 / (len(counts) * counts[classes].to(labelled))
    by_chance = unlabelled.var(0).sum() * (weights.square().sum() + 1 / len(unlabelled))
    return bool((weights @ labelled - unlabelled.mean(0)).square().sum() > by_chance)


def _gaps_to_earlier_classmates(labelled: Tensor, classes: Tensor) -> Tensor:
    """Half the squared distance from each row to the nearest of them, or infinity for a class's first row."""
    gaps = labelled.new_empty(len(labelled))
    for start in range(0, len(labelled), _BLOCK):
        block, so_far = slice(start, start + _BLOCK), slice(start + _BLOCK)
        earlier = (classes[block, None] == classes[so_far]).tril(start - 1)
        gaps[block] = (1 - labelled[block] @ labelled[so_far].T).where(earlier, torch.inf).amin(1)
    return gaps


def _usual_gap(unlabelled: Tensor, points: Tensor) -> Tensor:
    """Likewise, from an unlabelled row to the nearest point other than itself."""
    return 1 - (unlabelled[:: 1 + len(unlabelled) // _BLOCK] @ points.T).topk(2).values[:, 1].median()
