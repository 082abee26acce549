"""The scores of one draw, in percent."""

import math

import torch
from torch import Tensor

ACCURACY, FRESH, CALIBRATION, ERRORS, UNKNOWNS = "accuracy", "fresh", "ECE", "errors", "unknowns"
_BINS = 10


def measure(logits: Tensor, answers: Tensor) -> dict[str, float]:
    """An answer of -1 is a class that the head never saw. Those rows count only in the AUROC for unknown classes."""
    confidence, predicted = logits.detach().cpu().double().softmax(1).max(1)
    known = answers >= 0
    sure, right = confidence[known], (predicted == answers)[known]
    bins = (sure * _BINS).long().clamp(max=_BINS - 1)
    return {
        ACCURACY: 100 * float(right.double().mean()),
        CALIBRATION: 100 * float(bins.bincount(sure - right.double()).abs().sum()) / len(sure),
        ERRORS: _auroc(sure[right], sure[~right]),
        UNKNOWNS: _auroc(sure, confidence[~known]),
    }


def _auroc(high: Tensor, low: Tensor) -> float:
    """How often one of `high` is above one of `low`, with a tie as a half. NaN if either is empty."""
    if not len(high) or not len(low):
        return math.nan
    below, up_to = (torch.searchsorted(low.sort().values, high, right=right) for right in (False, True))
    return 50 * float((below + up_to).double().mean()) / len(low)
