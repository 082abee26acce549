"""How `adapt_head` turns features of any scale into rows that can be compared."""

import torch
from torch import Tensor

from uniform_prior.features.rows import in_blocks, unit_length
from uniform_prior.transfer.domains import Sample
from uniform_prior.transfer.heads import LinearHead

_FEW_ANSWERS, _SMALL_VARIANCE = 0.03, 0.25  # a network's features stay well clear of both


class Sampling:
    """Scales rows to unit length, which helps a network's features, unless the head shows that they are a table.

    A table's columns have their own units, so the head relies on ones that vary little, and they are standardised.
    Or a row's length tells the classes apart, so the head's answers change when all lengths are made equal.
    """

    def __init__(self, head: LinearHead, classes: Tensor, source: Tensor) -> None:
        self._head, self._classes, self.units = head, classes, torch.ones_like(head.origin)
        rows = self._without_outliers(source)
        spreads, weights = rows.std(0), unit_length(head.weight.norm(dim=0))
        has_units = (weights * unit_length(spreads)).square().sum() * len(spreads) < _SMALL_VARIANCE
        if has_units:
            self.units = spreads.reciprocal().where(spreads > 0, 0)
            rows = self._without_outliers(source)  # now in these units
        lengths = _lengths(rows)
        answers_if_even = self._scores(rows * (lengths.median() / lengths).nan_to_num(0, 0)).argmax(1)
        scores = self._scores(rows)
        self._keeps_lengths = bool(has_units or (answers_if_even != scores.argmax(1)).float().mean() > _FEW_ANSWERS)
        self.source = self._scaled(rows, scores)

    def sample(self, features: Tensor) -> Sample:
        rows = self._without_outliers(features)
        return self._scaled(rows, self._scores(rows))

    def _scaled(self, rows: Tensor, scores: Tensor) -> Sample:
        lengths = torch.ones_like(rows[:, :1]) if self._keeps_lengths else _lengths(rows)
        rows.mul_(self.units).div_(lengths.where(lengths > 0, 1))
        return Sample(rows, lengths, scores.sub_(scores.mean(1, keepdim=True)))

    def _without_outliers(self, features: Tensor) -> Tensor:
        """No row lies more than thrice as far out as the median one, or it could outweigh all others."""
        rows = self._head.rows(features)
        if not len(rows):
            return rows
        middle = rows[:: len(rows) // 512 + 1].median(0).values
        distances = _lengths((rows - middle) * self.units)
        limit = 3 * distances[distances > 0].median().nan_to_num()
        return middle.lerp(rows, (limit / distances).nan_to_num(1).clamp(max=1))

    def _scores(self, rows: Tensor) -> Tensor:
        scores = rows.new_empty(len(rows), len(self._classes))
        size = len(in_blocks(rows, result_width=len(self._head.classes))[0])
        for block, result in zip(rows.split(size), scores.split(size), strict=True):
            result.copy_(self._head.scores(block)[:, self._classes])
        return scores


def _lengths(rows: Tensor) -> Tensor:
    return (rows * unit_length(rows)).sum(1, keepdim=True)  # without overflow
