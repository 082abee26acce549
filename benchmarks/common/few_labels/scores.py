"""How right, and how well calibrated, a classifier is."""

import torch
from torch import Tensor

ACCURACY, CALIBRATION, NOISE = "accuracy", "calibration error", "calibration noise"
_BINS = 10


def scores(logits: Tensor, truth: Tensor) -> dict[str, float]:
    """In percent. The noise is the error that these confidences would show on so few rows even if they were true."""
    confidence = logits.float().softmax(1).amax(1)
    right = (logits.argmax(1) == truth).float()
    bins = (_BINS * confidence).long().clamp(max=_BINS - 1)

    def error(outcomes: Tensor) -> Tensor:
        return torch.zeros(len(outcomes), _BINS).index_add_(1, bins, outcomes - confidence).abs().sum(1) / len(truth)

    drawn = torch.bernoulli(confidence.expand(20, -1), generator=torch.Generator().manual_seed(0))
    found = {ACCURACY: right, CALIBRATION: error(right[None]), NOISE: error(drawn)}
    return {name: round(100 * float(values.mean()), 2) for name, values in found.items()}


def key(score: str, task: int | str, setting: str = "") -> str:
    return f"{score}, {task}" + f" at {setting}" * bool(setting)
