"""The default divergence, which is ours and not the paper's: a floor under the entropy of a batch's features.

On a bounded space the paper's Eq. 3, the divergence from the uniform prior, is a constant less the entropy. Here the
coding rate, as Yu et al. (2020) use it, stands in for the entropy, and is raised only as far as a floor.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from uniform_prior._support.checks import is_number, require
from uniform_prior.divergences.base import Divergence, DivergenceContext

GROUP = 64  # rows that are measured together, so that neither the floor nor the cost a row grows with the batch
RESOLUTION = 0.1  # the variance below which a direction hardly counts, where all the rows' directions would have 1
SMALL_MEAN_SQUARE = 0.03  # features are shrunk no further, since a loss that ignores their scale would not resist


def in_groups(features: Tensor) -> Tensor:
    """(groups, rows, width). The last group is filled up with rows of the first."""
    if len(features) <= GROUP:
        return features[None]
    # Steps of the golden ratio mix a batch that is sorted by class, or that holds one view after the other.
    order = (torch.arange(len(features), device=features.device) * 0.618034).frac().argsort(stable=True)
    order = torch.cat([order, order[: -len(order) % GROUP]])
    return features.index_select(0, order).unflatten(0, (-1, GROUP))


def entropy(gram: Tensor) -> Tensor:
    """log det(I + G / ε) / n, averaged over Gram matrices G whose diagonal has a mean of 1."""
    matrix = gram / RESOLUTION + torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    if matrix.is_mps and torch.__version__ < "2.8":  # 2.6 lacks the kernel
        matrix = matrix.cpu()
    factor = torch.linalg.cholesky_ex(matrix).L  # the plain call would wait for a GPU, to check for errors
    return 2 * factor.diagonal(dim1=1, dim2=2).log().mean().to(gram.device)


def entropy_at_rank(rank: float, rows: int) -> float:
    """Of rows that are spread evenly over `rank` directions."""
    return rank / rows * math.log1p(rows / rank / RESOLUTION)


@dataclass(frozen=True, kw_only=True)
class EntropyFloor(Divergence):
    """The default divergence. It is zero until the features collapse, and then pushes them back to a floor.

    While the entropy of a batch is below the floor, the loss is the shortfall plus a penalty on large features. Batches
    of more than 64 samples are measured in groups of 64. Where the centred features are shorter than 1, the gradient is
    scaled down by their length so that it stays bounded. `stats()` reports `entropy`, `entropy_floor` and `acting`.

    When one `backward()` also brings your task's gradient to the regularized features, the term's gradient is capped at
    half its length, so that a small loss is not drowned out. Under `torch.compile`, this needs a layer that returns a
    plain tensor.

    Args:
        share: Sets the floor, which is the entropy of features that spread evenly over this fraction of the available
            directions. Their number is the smallest of the batch size, the width and 64.
        shrinkage: The factor on the penalty, which is the logarithm of the features' mean square.

    Examples:
        >>> import torch
        >>> from uniform_prior import EntropyFloor, UniformityRegularizer
        >>> reg = UniformityRegularizer(divergence=EntropyFloor())
        >>> spread = torch.eye(64, requires_grad=True)
        >>> reg(spread).item(), reg(spread[torch.arange(64) % 4]).item() > 0
        (0.0, True)
    """

    share: float = 0.35
    shrinkage: float = 1.0

    recommended_weight = 0.1
    _reads_the_prior = False
    _caps_gradient = True

    def __post_init__(self) -> None:
        require(is_number(self.share) and 0 < self.share < 1, "share", self.share, "a number between 0 and 1")
        valid = is_number(self.shrinkage) and self.shrinkage >= 0
        require(valid, "shrinkage", self.shrinkage, "a finite number of at least 0, such as 1.0")

    def measure(self, features: Tensor, context: DivergenceContext) -> Tensor:
        groups = in_groups(features)
        rows, width = groups.shape[1:]
        centred = groups - groups.mean(1, keepdim=True)
        gram = centred @ centred.mT
        variance = gram.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-12)
        spread = entropy(gram / variance)
        floor = entropy_at_rank(self.share * min(rows, width), rows) if rows > 1 else 0.0
        acting = spread < floor
        context.stats |= {"entropy": spread, "entropy_floor": torch.tensor(floor, device="cpu"), "acting": acting}

        size = (features.square().mean() / SMALL_MEAN_SQUARE).clamp(min=1).log()
        loss = acting * (floor - spread + self.shrinkage * size) + 0.0  # which turns -0 into 0
        # The entropy ignores scale, so its gradient on tiny features would be huge, and could throw SGD off.
        return torch.lerp(loss.detach(), loss, variance.detach().sqrt().clamp(max=1))
