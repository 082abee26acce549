"""Telling an encoder that has learned something from a new one, and the rate at which it keeps what it knows."""

from itertools import dropwhile
from statistics import median

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The rate times the steps, as a share of a typical weight. Five times as much cost ResNet-18 seven points on birds.
_TRAVEL = 0.002
_FEWEST_STEPS = 25  # a shorter run gets the rate of one this long, since a few large steps are mostly noise
_STANDARD_ERRORS = 8
_MOST_UNITS = 256  # of a layer, that are looked at


def is_pretrained(network: nn.Module) -> bool:
    """Whether most weights lie in layers that have been trained. No library records this for all models."""
    layers = _layers(network)
    return 2 * sum(layer.numel() for layer in layers if _is_trained(layer)) > sum(map(Tensor.numel, layers))


def gentle_rate(network: nn.Module, steps: int) -> float:
    """Adam moves a weight by about the rate in each step, so a run of any length stays equally near its start.

    The rate is relative because the weights of published models differ in size by a factor of ten and more.
    """
    sizes = [float(_units(layer).square().mean().sqrt()) for layer in _layers(network) if layer.any()]
    return _TRAVEL * median(sizes or [1.0]) / max(steps, _FEWEST_STEPS)


def _layers(network: nn.Module) -> list[Tensor]:
    """The weight matrices that training can disturb. A frozen backbone in front of a new head is not among them."""
    reached = dropwhile(lambda weights: not weights.requires_grad, network.parameters())
    return [weights for weights in reached if weights.dim() > 1 and len(weights) > 1]


def _is_trained(layer: Tensor) -> bool:
    """Initialisation draws each unit by itself, and training makes units alike.

    For n independent units of d weights, with a correlation r between two of them, (d - 1) r² has a mean of 1. Its
    average over all pairs has a standard error of about 2 / n.
    """
    units = _units(layer)
    directions, (n, d) = F.normalize(units - units.mean(1, keepdim=True)), units.shape
    likeness = (d - 1) * (directions @ directions.T).fill_diagonal_(0).square().sum() / (n * (n - 1))
    return bool(likeness > 1 + _STANDARD_ERRORS * 2 / n)


def _units(layer: Tensor) -> Tensor:
    return layer.detach()[:_MOST_UNITS].flatten(1).cpu().to(torch.float64)
