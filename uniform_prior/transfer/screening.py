"""Leaving out the rows that would mislead a FewShotClassifier."""

import torch
from torch import Tensor

from uniform_prior.transfer.logistic import FEW_CLASSES

# Chosen on the tuning cases of benchmarks/few_labels.py.
NEAR_COPY = 0.5  # of the usual squared distance from an unlabelled row to its nearest neighbour
LOPSIDED = 1.25  # of the squared distance that chance puts between the labelled and the unlabelled rows' means

_FEWEST_UNLABELLED, _BLOCK = 10, 256


def screened(points: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The points have unit length. The first have these classes, and the rest are unlabelled, also in the result."""
    labelled, unlabelled = points[: len(classes)], points[len(classes) :]
    if len(unlabelled) < _FEWEST_UNLABELLED:
        return points, classes
    # Near-copies would pass for independent evidence, and inflate the confidence.
    originals = _gaps_to_earlier_classmates(labelled, classes) >= NEAR_COPY * _usual_gap(unlabelled, points)
    labelled, classes = labelled[originals], classes[originals]
    # The Uniformizer would centre on a class that dominates, and scatter it. Among many classes, that costs little.
    if classes.max() < FEW_CLASSES and _are_lopsided(unlabelled, labelled, classes):
        return labelled, classes
    return torch.cat([labelled, unlabelled]), classes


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


def _are_lopsided(unlabelled: Tensor, labelled: Tensor, classes: Tensor) -> bool:
    """Whether the unlabelled rows lie too far from the middle of the classes to be an even mix of them."""
    counts = classes.bincount()
    weights = 1 / (len(counts) * counts[classes].to(labelled))
    by_chance = unlabelled.var(0).sum() * (weights.square().sum() + 1 / len(unlabelled))
    return bool((weights @ labelled - unlabelled.mean(0)).square().sum() > LOPSIDED * by_chance)
