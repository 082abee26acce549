"""What to watch along a run: how alike the tasks grow, how many are rejected, and how much position matters."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize, one_hot

from common.divergent.settings import WAYS
from uniform_prior.tasks import Rejection, Request, Strategy, Task


def likeness(images: Tensor, labels: Tensor) -> float:
    """The mean squared cosine between the centred mean images of one task's classes and the next task's."""
    members = one_hot(labels, WAYS).to(images)
    means = (members / members.sum(1, keepdim=True).clamp(min=1)).mT @ images.flatten(2)
    directions = normalize(means - means.mean(1, keepdim=True), dim=2)
    return float((directions[1:] @ directions[:-1].mT).square().mean())


@torch.no_grad()
def stability(encoder: nn.Module, images: Tensor) -> float:
    """The mean cosine between the centred features of an image and of that image one pixel further down and right."""
    plain, moved = (encoder(each) for each in (images, images.roll((1, 1), (2, 3))))
    return float(cosine_similarity(plain - plain.mean(0), moved - moved.mean(0)).mean())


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
