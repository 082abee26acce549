"""The sliced Wasserstein distance (Rabin et al., 2011)."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from uniform_prior._checks import is_count, require
from uniform_prior.divergences._transport import transport_cost
from uniform_prior.divergences.base import BatchDivergence, Measurement
from uniform_prior.prior import PriorSampler
from uniform_prior.state import derive_seed


@dataclass(frozen=True, kw_only=True)
class SlicedWasserstein(BatchDivergence):
    """Features and prior samples are compared along random directions. It needs no discriminator.

    Args:
        directions: How many unit directions each call draws.
        across_ranks: With several processes, measure all their batches as one.
    """

    directions: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        require(is_count(self.directions), "directions", self.directions, "a positive integer, such as 128")

    def measure(self, features: Tensor, prior: PriorSampler, state: dict[str, Tensor], step: int) -> Measurement:
        generator = torch.Generator(features.device).manual_seed(derive_seed(prior.seed, "directions"))
        directions = F.normalize(features.new_empty(self.directions, features.shape[1]).normal_(generator=generator))
        targets = (directions @ prior.sample_like(features).T).sort().values
        return Measurement(transport_cost(directions @ features.T, targets), state, {})
