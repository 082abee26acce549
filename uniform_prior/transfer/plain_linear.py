"""The plain `nn.Linear` that comes closest to a head that is not one.

With x the rows less their mean, v their variance a feature, and y the head's logits, it minimises

    sum of |y - x W - b|² + PRIOR_ROWS v |W - S|²,

where S holds the head's slopes at the mean. So a linear head comes back as it is, and in directions in which no row
varies the layer still follows the head.
"""

import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from uniform_prior._support.autocast import without_autocast
from uniform_prior.features.rows import first_copies, in_blocks, precise, require_finite
from uniform_prior.transfer.linear_map import per_class

PRIOR_ROWS = 100  # the slopes weigh as much as this many rows
SLOPE_STEP = 4  # in standard deviations. Over a shorter step, a square root of a feature near zero is too steep
LONGEST_ROW = 10  # times the median length. One longer row could outweigh all others
POOR_AGREEMENT = 0.9


@torch.no_grad()
def fit_linear(head: Callable[[Tensor], Tensor], rows: Tensor) -> nn.Linear:
    require_finite(rows)
    distinct = first_copies(in_blocks(rows)).unique()  # a copy would vouch for the row that is left out
    if len(distinct) < 2:
        raise ValueError(f"to_linear needs at least 2 distinct samples, but got {len(distinct)}. Pass the target's.")
    lengths = torch.cat([block.cpu().double().norm(dim=1) for block in in_blocks(rows)])[distinct]
    distinct = distinct[lengths <= -LONGEST_ROW * (-lengths).median()]  # of two middle ones, the longer
    like, width, logits = precise(rows[:0]), rows.shape[1], head(rows[:1]).shape[1]
    size = max(2**20 // max(width, logits), 1)

    def logits_of(block: Tensor) -> Tensor:
        return head(block.to(like)).cpu().double()

    def blocks() -> Iterator[Tensor]:
        return (rows[chosen].cpu().double() for chosen in distinct.split(size))

    with without_autocast("cpu"):
        mean = torch.stack([block.sum(0) for block in blocks()]).sum(0) / len(distinct)
        scatter, products, total = mean.new_zeros(width, width), mean.new_zeros(width, logits), mean.new_zeros(logits)
        for block in blocks():
            wanted, centred = logits_of(block), block - mean
            scatter.addmm_(centred.T, centred)
            products.addmm_(centred.T, wanted)
            total += wanted.sum(0)
        variance = float(scatter.trace()) / (len(distinct) * width)
        step = SLOPE_STEP * variance**0.5
        for axes in torch.arange(width, device="cpu").split(size):
            steps = mean.new_zeros(len(axes), width).scatter_(1, axes[:, None], step)
            slopes = (logits_of(mean + steps) - logits_of(mean - steps)) / (2 * step)
            products[axes] += PRIOR_ROWS * variance * slopes
        scatter.diagonal().add_(PRIOR_ROWS * variance)
        factor = torch.linalg.cholesky(scatter)
        weight = torch.cholesky_solve(products, factor).T
        bias = total / len(distinct) - weight @ mean

        agreeing = 0
        for block in blocks():  # leaving a row out of a ridge regression divides its residual by 1 - its leverage
            wanted, whitened = logits_of(block), torch.linalg.solve_triangular(factor, (block - mean).T, upper=False)
            leverage = whitened.square().sum(0)[:, None] + 1 / len(distinct)
            left_out = wanted - (wanted - block @ weight.T - bias) / (1 - leverage)
            agreeing += int((per_class(left_out).argmax(1) == per_class(wanted).argmax(1)).sum())
    return _layer(weight.to(like), bias.to(like), agreeing / len(distinct))


def _layer(weight: Tensor, bias: Tensor, agreement: float) -> nn.Linear:
    with torch.inference_mode(False):
        layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")  # which draws no random numbers
        layer.weight, layer.bias = (nn.Parameter(part.detach().contiguous().clone()) for part in (weight, bias))
    vars(layer)["agreement"] = agreement
    if agreement < POOR_AGREEMENT:
        warnings.warn(
            f"The plain layer agrees with the adapted head on only {agreement:.0%} of samples. Give more samples, or "
            "serve the AdaptedHead itself.",
            stacklevel=5,
        )
    return layer
