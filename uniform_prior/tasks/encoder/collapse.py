"""Noticing that features no longer tell images apart."""

import warnings

import torch.nn.functional as F
from torch import Tensor

_LEAST_SPREAD = 1e-3  # the root mean square distance of unit rows from their mean
_FEWEST_DIRECTIONS = 1.5


def warn_of_collapse(features: Tensor) -> None:
    """`features` are those of distinct images, as (rows, width)."""
    directions = F.normalize(features.cpu().double())
    deviations = directions - directions.mean(0)
    likeness = deviations @ deviations.T / len(deviations)
    if likeness.trace().sqrt() < _LEAST_SPREAD:
        symptom = "all images get nearly the same features"
    elif likeness.trace().square() / likeness.square().sum() < _FEWEST_DIRECTIONS:  # the participation ratio
        symptom = "the features vary along hardly more than one direction"
    else:
        return
    warnings.warn(
        f"The encoder has collapsed: {symptom}. Lower lr or the regularizer's weight, end the encoder without a ReLU, "
        "softmax or classifier, and check with show_views that the views still resemble their images.",
        stacklevel=4,
    )
