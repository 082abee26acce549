"""Singular values of a large matrix, from the Gram matrix of its shorter side."""

import torch
from torch import Tensor

from uniform_prior.diagnostics.blocks import row_blocks

FLOOR = 1e-6  # of the largest singular value; below lies the rounding of float32 features
LONGEST_SHORT_SIDE = 8192  # a Gram matrix of 512 MiB
_BAND = 256


def require_small_enough(rows: int, width: int) -> None:
    if min(rows, width) > LONGEST_SHORT_SIDE:
        raise ValueError(
            f"The singular values of {rows:,} × {width:,} features would take too long. "
            f"Pass at most {LONGEST_SHORT_SIDE:,} samples, or pool to at most that width."
        )


def centred_spectrum(features: Tensor) -> Tensor:
    # Measured from the first row, a constant unit has a mean of exactly zero.
    origin = next(row_blocks(features[:1]))[0]
    offset = sum((block - origin).sum(0) for block in row_blocks(features)) / len(features)
    values = _singular_values(features, origin + offset, origin.new_ones(len(features)))
    # Rows that differ only by rounding would seem to use every direction.
    rounding = FLOOR * (origin + offset).abs().max() * max(features.shape) ** 0.5
    return values if values[0] > rounding else 0 * values


def unit_length_spectrum(features: Tensor) -> Tensor:
    lengths = torch.cat([block.norm(dim=1) for block in row_blocks(features)])
    return _singular_values(features, lengths.new_zeros(features.shape[1]), lengths.where(lengths > 0, 1))


def _singular_values(features: Tensor, centre: Tensor, lengths: Tensor) -> Tensor:
    """Of (features - centre) / lengths, the largest first."""
    matrices = [features, centre.expand(features.shape), lengths[:, None].expand(features.shape)]
    if len(features) < features.shape[1]:
        matrices = [matrix.T for matrix in matrices]
    side = min(features.shape)
    gram = centre.new_zeros(side, side)
    for values, shift, scale in zip(*map(row_blocks, matrices), strict=True):
        block = (values - shift).div_(scale)
        for start in range(0, side, _BAND):  # eigvalsh reads only the lower triangle, which halves the work
            end = start + _BAND
            gram[start:end, :end].addmm_(block[:, start:end].T, block[:, :end])
    return torch.linalg.eigvalsh(gram).clamp(min=0).sqrt().flip(0)
