"""Walking over a large matrix in pieces, so that no measure copies it whole."""

from collections.abc import Iterator

import torch
from torch import Tensor

ELEMENTS = 2**20


def lines_per_block(length: int) -> int:
    return max(ELEMENTS // length, 1)


def precise(block: Tensor) -> Tensor:
    """On the CPU, since some accelerators have no float64 and others no memory to spare."""
    return block.detach().cpu().to(torch.float64)


def row_blocks(matrix: Tensor) -> Iterator[Tensor]:
    return map(precise, matrix.split(lines_per_block(matrix.shape[1])))


def all_finite(matrix: Tensor) -> bool:
    return all(block.isfinite().all() for block in row_blocks(matrix))
