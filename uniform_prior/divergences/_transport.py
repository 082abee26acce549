"""Optimal transport on a line, where it is sorting."""

import torch
import torch.nn.functional as F
from torch import Tensor

_RADIX_SORT_FROM = 2**15  # torch sorts a flat CPU tensor of this many integers by radix


def transport_cost(lines: Tensor, targets: Tensor) -> Tensor:
    """The mean squared gap between each sorted row of `lines` and the rising `targets`."""
    # The targets move to the points' order, so the backward pass has no sort to undo.
    order = stable_order(lines.detach().contiguous())
    placed = torch.empty_like(order, dtype=lines.dtype).scatter_(1, order, targets.expand_as(order))
    return F.mse_loss(lines, placed)


def stable_order(lines: Tensor) -> Tensor:
    """`argsort(stable=True)` of each row. On a CPU, one radix sort of all rows is about twice as fast."""
    if not lines.is_cpu or lines.dtype != torch.float32 or lines.numel() < _RADIX_SORT_FROM:
        return lines.argsort(stable=True)
    bits = (lines + 0.0).view(torch.int32)  # adding 0 turns -0 into 0
    rising = bits ^ ((bits >> 31) & 0x7FFFFFFF)  # a negative float falls as its bits rise
    rows = torch.arange(len(lines), device=lines.device)[:, None]
    keys = rising + ((rows << 32) + 2**31)
    return keys.flatten().argsort(stable=True).view_as(lines) - rows * lines.shape[1]
