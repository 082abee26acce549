"""Which rows of a sample are alike, and which are copies. The rows come in random order."""

import torch
from torch import Tensor

from uniform_prior.features.rows import unit_length

_BLOCK = 256
_ANCHORS = 4096
_PROBES, _PROBE_RANK = 256, 5  # a row's fifth nearest of 256 lies where its nearest 2% end
_OF_SURROUNDINGS, _OF_ALL = 0.3, 0.02


def nearest_rows(rows: Tensor, count: int) -> Tensor:
    """The numbers of the nearest other rows by cosine, for the first few thousand rows."""
    directions, found = unit_length(rows), []
    for start in range(0, min(len(rows), _ANCHORS), _BLOCK):
        similarities = directions[start : start + _BLOCK] @ directions.T
        similarities.diagonal(start).fill_(-torch.inf)
        found.append(similarities.topk(min(count, len(rows) - 1), sorted=False).indices)
    return torch.cat(found)


def between_neighbours(rows: Tensor, count: int, *, searched: Tensor | None = None, evenly: bool = False) -> Tensor:
    """Half the covariance of the differences between neighbours, which may be `searched` for in another space.

    With `evenly`, they are first scaled to one length, their root mean square. The long ones tend to cross classes.
    """
    neighbours = nearest_rows(rows if searched is None else searched, count)
    covariance, squares = rows.new_zeros(rows.shape[1], rows.shape[1]), rows.new_zeros(())
    for others in neighbours.T:
        differences = rows[: len(others)] - rows[others]
        if evenly:
            squares, differences = squares + differences.square().sum(), unit_length(differences)
        covariance.addmm_(differences.T, differences)
    if evenly:
        covariance *= squares / neighbours.numel()
    return covariance.div_(2 * neighbours.numel())


def distinct_rows(points: Tensor) -> Tensor:
    """A mask, on the CPU, without the rows that nearly repeat an earlier one.

    Copies would be each other's neighbours, and would show only how copies differ. A copy lies much closer to its
    original than to the rows around it, or very close compared with all rows.
    """
    centred = points - points.mean(0)
    squares = centred.square().sum(1)

    def squared_distances(rows: slice, others: slice) -> Tensor:
        return torch.addmm(squares[others], centred[rows], centred[others].T, alpha=-2)  # less the row's own square

    around = squared_distances(slice(None), slice(_PROBES))
    around = around.topk(min(_PROBE_RANK, len(points)), largest=False).values[:, -1] + squares
    limits = (_OF_SURROUNDINGS * around).clamp(min=_OF_ALL * 2 * squares.mean() + 1e-10)
    later = torch.ones(_BLOCK, _BLOCK, dtype=torch.bool, device=points.device).triu()
    nearest = []
    for start in range(0, len(points), _BLOCK):
        distances = squared_distances(slice(start, start + _BLOCK), slice(start + _BLOCK))
        distances[:, start:].masked_fill_(later[: len(distances), : len(distances)], torch.inf)
        nearest.append(distances.amin(1))
    return (torch.cat(nearest) + squares > limits).cpu()
