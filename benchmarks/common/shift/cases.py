"""The class mixes of a target, and which of its rows are adapted on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from common.shift.settings import LONG_TAIL, MIXES, ONE_CLASS, QUARTER, SAME, UNKNOWN

_TAIL_RATIO, _ADAPTED_SHARE, _UNKNOWN_SHARE = 20, 3 / 4, 0.3


@dataclass(frozen=True)
class Draw:
    """Rows of the target, in random order. Both parts have the same class mix."""

    adapted: Tensor
    fresh: Tensor


def draw(labels: Tensor, mix: str, *, seed: int, pair: str, first: int = 0) -> Draw:
    """The seed and the pair's name decide which classes are common. The rows before `first` trained the model."""
    random = np.random.default_rng([seed, MIXES.index(mix), *pair.encode()])
    count = int(labels.max()) + 1
    kept = {
        SAME: np.ones(count),
        LONG_TAIL: np.geomspace(1, 1 / _TAIL_RATIO, count),
        QUARTER: np.arange(count) < max(2, (count + 2) // 4),
        ONE_CLASS: np.arange(count) < 1,
        UNKNOWN: np.ones(count),
    }[mix]
    adapted, fresh = [], []
    for label, share in zip(random.permutation(count), kept, strict=True):
        rows = random.permutation(first + np.flatnonzero(labels[first:].numpy() == label))
        rows = rows[: round(float(share) * len(rows))]
        cut = round(_ADAPTED_SHARE * len(rows))
        adapted.append(rows[:cut])
        fresh.append(rows[cut:])
    return Draw(*(torch.from_numpy(random.permutation(np.concatenate(rows))) for rows in (adapted, fresh)))


def hide_classes(count: int, *, seed: int, source: str) -> Tensor:
    """Each class's new label: -1 for those that the head of the unknown mix never sees, and from 0 for the others."""
    known = np.random.default_rng([seed, *source.encode()]).permutation(count) >= round(_UNKNOWN_SHARE * count)
    return torch.from_numpy(np.where(known, known.cumsum() - 1, -1))
