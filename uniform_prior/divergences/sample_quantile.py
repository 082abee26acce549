"""Matching the quantiles of each sample's coordinates to the prior's."""

from dataclasses import dataclass

from torch import Tensor

from uniform_prior.divergences._transport import transport_cost
from uniform_prior.divergences.base import Divergence, DivergenceContext


@dataclass(frozen=True)
class SampleQuantile(Divergence):
    """Each sample's sorted coordinates are pulled to the prior's quantiles, as those of a wide draw from it would lie.

    It needs no discriminator, and no sample's loss depends on the others in its batch. It needs a larger weight than
    the default: pass `weight="recommended"`.
    """

    recommended_weight = 1.0

    def measure(self, features: Tensor, context: DivergenceContext) -> Tensor:
        return transport_cost(features, context.prior_quantiles(features.shape[1]))
