"""The four losses of Table 3, with the settings of Roth et al. (2020)."""

from collections.abc import Callable

import torch
from pytorch_metric_learning import losses, miners, reducers
from torch import Tensor, nn
from torch.nn.functional import normalize


class DistanceWeightedMiner(nn.Module):
    """One triplet an anchor, its negative drawn against the density of distances on the sphere (Wu et al., 2017).

    As in the authors' code, far negatives are not cut off. pytorch-metric-learning's miner scales the weights by the
    whole batch's largest. Those of other anchors then underflow, and it drops them: most of the batch, if it is wide.
    """

    NEAR, OPPOSITE = 0.5, 1.999  # the density is zero at 0 and at 2

    @torch.no_grad()
    def forward(self, embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        unit, width = normalize(embeddings.nan_to_num()), embeddings.shape[1]
        distances = torch.cdist(unit, unit).clamp(self.NEAR, self.OPPOSITE)
        log_density = (width - 2) * distances.log() + (width - 3) / 2 * (1 - distances.square() / 4).log()
        same_class = labels[:, None] == labels
        weights = (-log_density).masked_fill(same_class, -torch.inf).softmax(1)
        positives = same_class.fill_diagonal_(False).float()
        return torch.arange(len(labels)), positives.multinomial(1)[:, 0], weights.multinomial(1)[:, 0]


class Objective(nn.Module):
    """A loss with its miner. `lr` is the rate of its own parameters: class boundaries or proxies."""

    def __init__(self, loss: nn.Module, miner: nn.Module | None = None, *, lr: float = 0.0) -> None:
        super().__init__()
        self.loss, self.miner, self.lr = loss, miner, lr

    def forward(self, embeddings: Tensor, labels: Tensor) -> Tensor:
        return self.loss(embeddings, labels, None if self.miner is None else self.miner(embeddings, labels))


def contrastive(classes: int, width: int) -> Objective:
    loss = losses.ContrastiveLoss(pos_margin=0, neg_margin=1, reducer=reducers.MeanReducer())
    return Objective(loss, DistanceWeightedMiner())


def margin(classes: int, width: int) -> Objective:
    # The authors divide by the active triplets. The default divides by the active pairs, which nearly halves the loss.
    reducer = reducers.AvgNonZeroReducer()
    loss = losses.MarginLoss(margin=0.2, beta=1.2, learn_beta=True, num_classes=classes, reducer=reducer)
    return Objective(loss, DistanceWeightedMiner(), lr=5e-4)


def normalised_softmax(classes: int, width: int) -> Objective:
    # Adam's steps ignore scale, so a proxy's length sets how fast it turns: start at a linear layer's.
    bound = width**-0.5
    loss = losses.NormalizedSoftmaxLoss(
        classes, width, temperature=0.05, weight_init_func=lambda proxies: nn.init.uniform_(proxies, -bound, bound)
    )
    return Objective(loss, lr=1e-5)


def multi_similarity(classes: int, width: int) -> Objective:
    # The mean leaves out anchors for which nothing was mined.
    loss = losses.MultiSimilarityLoss(alpha=2, beta=40, base=0.5, reducer=reducers.AvgNonZeroReducer())
    return Objective(loss, miners.MultiSimilarityMiner(epsilon=0.1))


OBJECTIVES: dict[str, Callable[[int, int], Objective]] = {
    "contrastive": contrastive,
    "margin": margin,
    "normalised softmax": normalised_softmax,
    "multi-similarity": multi_similarity,
}
