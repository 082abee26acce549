"""Applying a fitted Uniformizer: `unit((compressed(unit(row)) - centre) @ matrix)`."""

import torch
from torch import Tensor
from torch.linalg import vector_norm

from uniform_prior.features.rows import precise, require_finite, unit_length

_SAFE_LENGTH = 1e15  # between it and its reciprocal, float32 holds a row's squares


def spread(rows: Tensor, compression: Tensor, centre: Tensor, matrix: Tensor) -> Tensor:
    return _rescaled((compressed(unit_length(precise(rows)), compression) - centre) @ matrix)


def compressed(directions: Tensor, compression: Tensor) -> Tensor:
    """`unit(x / √(1 + compression |x|))`. Large entries shrink as under a root, but the slope at zero is finite."""
    return _rescaled(directions * (compression * directions.abs()).add_(1).rsqrt_())


def spread_on_cpu(rows: Tensor, compression: Tensor, centre: Tensor, matrix: Tensor) -> Tensor:
    """`spread` without gradients, which also looks for NaN.

    The temporaries of `spread` overflow a core's cache, and then cost more than its product. This has one, and leaves
    out the rescalings that the last one undoes.
    """
    # A block stays in the cache, unless the matrix is too large for it anyway. Then more rows share each reading of it.
    size = 128 * max(512 // rows.shape[1], rows.shape[1] // 256)
    results, work = matrix.new_empty(len(rows), matrix.shape[1]), matrix.new_empty(min(size, len(rows)), rows.shape[1])
    strength = float(compression)
    with torch.inference_mode():
        lengths, scales = matrix.new_empty(2, len(rows), 1)
        parts = (part.split(size) for part in (rows, lengths, scales, results))
        for given, length, scale, result in zip(*parts, strict=True):
            block, work = precise(given), work if given.shape == work.shape else work[: len(given)]
            vector_norm(torch.abs(block, out=work), dim=1, keepdim=True, out=length)
            torch.div(block, torch.add(length, work, alpha=strength, out=work).sqrt_(), out=work)
            work.addcmul_(vector_norm(work, dim=1, keepdim=True, out=scale), centre, value=-1)
            torch.mm(work, matrix, out=result).mul_(vector_norm(result, dim=1, keepdim=True, out=scale).reciprocal_())

    sound = (lengths > 1 / _SAFE_LENGTH) & (lengths < _SAFE_LENGTH) & (scales < _SAFE_LENGTH)
    if not sound.all():
        require_finite(rows)
        for numbers in (~sound).nonzero()[:, 0].split(size):
            results[numbers] = spread(rows[numbers], compression, centre, matrix)
    return results


def _rescaled(rows: Tensor) -> Tensor:
    """A quicker `unit_length`, for rows that cannot overflow."""
    lengths = rows.norm(dim=1, keepdim=True)
    return rows * lengths.where(lengths > 0, 1).reciprocal()
