"""What `adapt_head` found and did, in numbers and in words."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

MIN_TARGET_ROWS, MIN_UNLABELLED_ROWS, MIN_CLASS_ROWS, MIN_LABELS = 32, 100, 3, 10
_RARE = 0.1  # of an even share
_Z = 1.96


class Outcome(IntEnum):
    """Stored by number, so add to the end only."""

    FEW_TARGET_ROWS = 0
    FEW_SOURCE_ROWS = 1
    NO_SHIFT = 2
    NEW_MIX = 3
    WRONG_SHARES = 4
    SHIFT = 5
    ONE_CLASS = 6
    BETTER_WITH_LABELS = 7
    LABELS_MISSING = 8
    WORSE_WITH_LABELS = 9
    RECALIBRATED = 10
    MIX_OR_SHIFT = 11


UNDECIDED = (Outcome.FEW_TARGET_ROWS, Outcome.FEW_SOURCE_ROWS, Outcome.ONE_CLASS, Outcome.LABELS_MISSING)
WORDS = {
    Outcome.FEW_TARGET_ROWS: (
        "unchanged",
        f"The target has too few distinct samples. Give at least {MIN_TARGET_ROWS}, and more than there are classes. "
        f"Adapting to a shift takes {MIN_UNLABELLED_ROWS}, unless you pass {MIN_LABELS} labels or class_shares.",
    ),
    Outcome.FEW_SOURCE_ROWS: (
        "unchanged",
        f"The source's samples miss classes that the head predicts. Give at least {MIN_CLASS_ROWS} of each class.",
    ),
    Outcome.NO_SHIFT: ("unchanged", "Neither the domain nor the class proportions have clearly changed."),
    Outcome.NEW_MIX: ("reweighted", "The domain has not clearly shifted, but the class proportions have changed."),
    Outcome.WRONG_SHARES: (
        "reweighted",
        "The domain has not clearly shifted, and the samples contradict class_shares, so the proportions were "
        "estimated instead. Check class_shares, or pass None.",
    ),
    Outcome.MIX_OR_SHIFT: (
        "unchanged",
        "The head predicts some classes more often than in the source, but the features cannot tell whether those are "
        "more frequent or the domain has shifted towards them. More labels can.",
    ),
    Outcome.SHIFT: ("adapted", "The domain has shifted."),
    Outcome.ONE_CLASS: (
        "unchanged",
        "The domain has shifted, but the head takes the target for mostly one class, or a few, and only you can tell "
        "whether it is right. Pass the labels of twenty samples that rows_to_label picks, or pass class_shares.",
    ),
    Outcome.BETTER_WITH_LABELS: ("adapted", "The domain has not clearly shifted, but the labels improve on the head."),
    Outcome.RECALIBRATED: ("reweighted", "The labels contradict its confidence, so its logits were scaled."),
    Outcome.WORSE_WITH_LABELS: ("unchanged", "The target differs, but a new head did worse on your labels."),
    Outcome.LABELS_MISSING: (
        "unchanged",
        "It has learnt from more labels than you gave, and would forget them for no clear gain. Pass the earlier "
        "samples and labels along with the new ones, or adapt the original head.",
    ),
}


class Accuracy(NamedTuple):
    """An estimate from labelled rows, with its 95% interval."""

    estimate: float
    low: float
    high: float

    @classmethod
    def of(cls, right: int, rows: int) -> "Accuracy":
        """Wilson's interval, with the correction for continuity."""

        def end(side: int) -> float:
            count = min(max(right + side / 2, 0), rows)
            return (count + _Z**2 / 2 + side * _Z * math.sqrt(count * (1 - count / rows) + _Z**2 / 4)) / (rows + _Z**2)

        return cls(right / rows, max(end(-1), 0), min(end(1), 1))

    def __str__(self) -> str:
        return f"{self.estimate:.0%} ({self.low:.0%} to {self.high:.0%})"


@dataclass(frozen=True)
class Report:
    """What `adapt_head` found and did.

    Attributes:
        action: `"unchanged"`, `"reweighted"` if only the biases or the temperature changed, or `"adapted"`.
        reason: Why, in a sentence.
        shift: How far the target has moved, relative to the distance between a source sample and its class mean.
            New class proportions do not count. It is NaN if there were too few samples to measure it.
        class_shares: The fraction of the target that the new head assigns to each class.
        changed: The fraction of the target whose prediction changed.
        labels: How many labels were used.
        old_accuracy: The old head's accuracy on the labelled samples, as `(estimate, low, high)` with a 95% interval.
            It is None if there are fewer than 10 labels, or if their samples are unlike the rest of the target.
        new_accuracy: The same for the new head, estimated by cross-validation.
    """

    action: str
    reason: str
    shift: float
    class_shares: tuple[float, ...]
    changed: float
    labels: int = 0
    old_accuracy: Accuracy | None = None
    new_accuracy: Accuracy | None = None

    def __str__(self) -> str:
        shares = sorted(self.class_shares)
        if len(shares) <= 12:
            mix = " ".join(f"{share:.0%}" for share in self.class_shares)
        else:
            mix = f"{shares[0]:.1%} to {shares[-1]:.1%}, over {len(shares):,} classes"
        shift = "not measured" if math.isnan(self.shift) else f"{self.shift:.2f}"
        return (
            f"The head is {self.action}. {self.reason}\n"
            f"Shift: {shift}\nClass proportions: {mix}\nPredictions changed: {self.changed:.1%}"
            f"{self._accuracies()}{self._advice()}"
        )

    def _accuracies(self) -> str:
        if self.old_accuracy is not None:
            return f"\nAccuracy, from {self.labels:,} labels: {self.old_accuracy} before, {self.new_accuracy} after"
        unlike = "\nAccuracy: unknown. The labelled samples are too few or unlike the rest, so they count less."
        return unlike if self.labels else ""

    def _advice(self) -> str:
        classes = len(self.class_shares)
        rare = sum(share * classes < _RARE for share in self.class_shares)
        if self.action != "adapted" or self.labels or rare < max(1, classes / 5):
            return ""
        return (
            f"\nClasses almost never predicted: {rare:,} of {classes:,}. If they do occur, the head misreads them and "
            "may be no better than the old one. Pass labels, or class_shares if you know the proportions."
        )
