"""The plain control: keeping the features small."""

from dataclasses import dataclass

from torch import Tensor

from uniform_prior.divergences.base import Divergence, DivergenceContext


@dataclass(frozen=True)
class FeatureL2(Divergence):
    """The mean square of the features. It ignores the prior, and shows how much of a gain needs none."""

    recommended_weight = 0.1

    def measure(self, features: Tensor, context: DivergenceContext) -> Tensor:
        return features.square().mean()

    def _aims_at_the_prior(self) -> bool:
        return False
