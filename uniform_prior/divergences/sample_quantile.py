"""Matching the quantiles of each sample's coordinates to the prior's."""

from dataclasses import dataclass

from torch import Tensor

from uniform_prior.divergences.base import Divergence, DivergenceContext
from uniform_prior.divergences.transport import transport_cost


@dataclass(frozen=True)
class SampleQuantile(Divergence):
    """A divergence that spreads the values within each feature vector like the prior.

    It sorts each sample's coordinates and takes their mean squared gap to the prior's quantiles. It needs no
    discriminator, and no sample's loss depends on the others in its batch. It needs a larger weight than the default:
    pass `weight="recommended"`, which is 1. It does not push samples apart, so only your task loss keeps them distinct.

    Examples:
        >>> import torch
        >>> from uniform_prior import SampleQuantile, UniformityRegularizer
        >>> reg = UniformityRegularizer(divergence=SampleQuantile(), weight="recommended")
        >>> reg(torch.tensor([[0.75, -0.25, 0.25, -0.75]], requires_grad=True)).item()  # even over (-1, 1)
        0.0
        >>> reg(torch.zeros(1, 4, requires_grad=True)).item()  # bunched
        0.3125
    """

    recommended_weight = 1.0

    def measure(self, features: Tensor, context: DivergenceContext) -> Tensor:
        return transport_cost(features, context.prior_quantiles(features.shape[1]))
