"""What becomes of the tasks along a run: how alike they grow, and how many the search rejects."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from common.divergent.settings import WAYS
from uniform_prior.tasks import Rejection, Request, Strategy, Task


def likeness(images: Tensor, labels: Tensor) -> float:
    """The mean squared cosine between the centred mean images of one task's classes and the next task's."""
    members = one_hot(labels, WAYS).to(images)
    means = (members / members.sum(1, keepdim=True).clamp(min=1)).mT @ images.flatten(2)
    directions = normalize(means - means.mean(1, keepdim=True), dim=2)
    return float((directions[1:] @ directions[:-1].mT).square().mean())


class Counted(Strategy):
    """Another strategy, with a count of its attempts."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy, self.reads_model, self.attempts = strategy, strategy.reads_model, strategy.attempts
        self.rejected: list[bool] = []

    def propose(self, request: Request, generator: torch.Generator) -> Task | Rejection:
        return self.propose_batch(request, [generator])[0]

    def propose_batch(self, request: Request, generators: Sequence[torch.Generator]) -> Sequence[Task | Rejection]:
        outcomes = self.strategy.propose_batch(request, generators)
        self.rejected += [isinstance(outcome, Rejection) for outcome in outcomes]
        return outcomes
