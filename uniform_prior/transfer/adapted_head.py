"""The module that `adapt_head` returns, and its report."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.functional import linear

from uniform_prior._migrations import upgrade_adapted_head
from uniform_prior._support.autocast import without_autocast
from uniform_prior.features.rows import precise
from uniform_prior.transfer.classifier import FittedClassifier
from uniform_prior.transfer.domains import compressed
from uniform_prior.transfer.linear_map import per_class
from uniform_prior.transfer.placeholders import placeholder_keys, set_placeholders
from uniform_prior.transfer.plain_linear import fit_linear

MIN_TARGET_ROWS, MIN_CLASS_ROWS = 32, 3
_RARE = 0.1  # of an even share


class Outcome(IntEnum):
    """Stored by number, so add to the end only."""

    FEW_TARGET_ROWS = 0
    FEW_SOURCE_ROWS = 1
    NO_SHIFT = 2
    NEW_MIX = 3
    WRONG_SHARES = 4
    SHIFT = 5


_WORDS = {
    Outcome.FEW_TARGET_ROWS: (
        "unchanged",
        f"The target has too few distinct rows to go by. Give at least {MIN_TARGET_ROWS}, and more than the classes.",
    ),
    Outcome.FEW_SOURCE_ROWS: (
        "unchanged",
        f"The source's rows do not cover the classes that the head finds. Give at least {MIN_CLASS_ROWS} of each.",
    ),
    Outcome.NO_SHIFT: ("unchanged", "Neither the domain nor the class mix differs clearly from the source's."),
    Outcome.NEW_MIX: ("reweighted", "The domain has not clearly shifted, but the class mix has."),
    Outcome.WRONG_SHARES: (
        "reweighted",
        "The domain has not clearly shifted, and the rows contradict class_shares, so the mix was estimated instead. "
        "Check class_shares, or pass None.",
    ),
    Outcome.SHIFT: ("adapted", "The domain has shifted."),
}


@dataclass(frozen=True)
class Report:
    """What `adapt_head` found and did.

    Attributes:
        action: `"unchanged"`, `"reweighted"` for a new bias a class, or `"adapted"`.
        reason: Why, in words.
        shift: How far the target has moved, as a share of the distance between a source row and its class's mean.
            A change of the class mix does not count. It is NaN if there were too few rows to measure it.
        class_shares: The share of the target's rows that the new head gives to each class.
        changed: The share of the target's rows whose prediction changed.
    """

    action: str
    reason: str
    shift: float
    class_shares: tuple[float, ...]
    changed: float

    def __str__(self) -> str:
        shares = sorted(self.class_shares)
        if len(shares) <= 12:
            mix = " ".join(f"{share:.0%}" for share in self.class_shares)
        else:
            mix = f"{shares[0]:.1%} to {shares[-1]:.1%}, over {len(shares):,} classes"
        shift = "not measured" if math.isnan(self.shift) else f"{self.shift:.2f}"
        return (
            f"The head is {self.action}. {self.reason}\n"
            f"Shift: {shift}\nClass shares: {mix}\nPredictions changed: {self.changed:.1%}{self._advice()}"
        )

    def _advice(self) -> str:
        classes = len(self.class_shares)
        rare = sum(share * classes < _RARE for share in self.class_shares)
        if self.action != "adapted" or rare < max(1, classes / 5):
            return ""
        return (
            f"\nClasses almost never predicted: {rare:,} of {classes:,}. If they do occur, the head misreads them and "
            "may be no better than the old one. Pass class_shares if you know the mix."
        )


class AdaptedHead(FittedClassifier):
    """The classifier head that `adapt_head` returns: a module from features to logits.

    Put it in the place of your model's last layer. It maps each row by itself. Create one yourself only to load a saved
    state into it. Its `classes` are the old head's labels if it had any, or else the numbers from 0.

    Examples:
        >>> import torch
        >>> from uniform_prior import AdaptedHead, adapt_head
        >>> source = torch.randn(500, 8)
        >>> head = adapt_head(torch.nn.Linear(8, 3), source, target_features=source + 2)
        >>> torch.save(head.state_dict(), "head.pt")
        >>> restored = AdaptedHead()
        >>> restored.load_state_dict(torch.load("head.pt"))
        <All keys matched successfully>
        >>> restored.report.action, restored(source[:5] + 2).shape
        ('adapted', torch.Size([5, 3]))
    """

    FORMAT_VERSION = 3
    WHEN_EMPTY: ClassVar = "is empty. Call adapt_head(), or load the state of a head from it"
    SHAPES: ClassVar = {
        **FittedClassifier.SHAPES,
        "origin": ("width",),
        "old_weight": ("logits", "width"),
        "old_bias": ("logits",),
        "adapted": ("adapted",),  # the logits that are corrected
        "scale": (),
        "correction": ("adapted", "corrected width"),  # of no width where only the bias changes
        "correction_bias": ("adapted",),
        "outcome": (),
        "shift": (),  # negative if it was not measured
        "counts": ("classes",),
        "changed": (),
    }
    origin: Tensor
    old_weight: Tensor
    old_bias: Tensor
    adapted: Tensor
    scale: Tensor
    correction: Tensor
    correction_bias: Tensor
    outcome: Tensor
    shift: Tensor
    counts: Tensor
    changed: Tensor

    def forward(self, features: Any) -> Tensor:
        """Logits in at least float32, as many as the original head gives."""
        rows = precise(self._checked(features))
        with without_autocast(rows.device):
            logits = linear(rows - self.origin.to(rows), self.old_weight.to(rows), self.old_bias.to(rows))
            if not self.adapted.numel():
                return logits
            adapted = self.adapted.to(rows.device)
            old = logits.index_select(1, adapted)
            new = self.scale.to(rows) * old + self.correction_bias.to(rows)
            if self.correction.numel():
                new = new + linear(compressed(rows), self.correction.to(rows))
            if self.adapted.numel() == self.old_bias.numel():
                return new
            # The best adapted class takes the place of the best old one, so the other classes win as often as before.
            new = new - new.amax(1, keepdim=True) + old.amax(1, keepdim=True)
            return logits.scatter(1, adapted.expand_as(new), new)  # index_copy has no MPS kernel in torch 2.6

    def _scorer(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda block: per_class(self(block))

    @property
    def report(self) -> Report:
        """What `adapt_head` found and did. Print it, or read `action`, `reason`, `shift`, `class_shares`, `changed`."""
        self._fitted_width()
        counts, shift = self.counts.tolist(), float(self.shift)
        rows = max(sum(counts), 1)
        shares = tuple(count / rows for count in counts)
        action, reason = _WORDS[Outcome(int(self.outcome))]
        return Report(action, reason, shift if shift >= 0 else math.nan, shares, int(self.changed) / rows)

    def to_linear(self, features: Any) -> nn.Linear:
        """A plain `nn.Linear` that imitates this head, so that the original model can load it and be fine-tuned.

        Its attribute `agreement` is the share of rows on which it predicts this head's class, each row being left out
        of the fit in its turn.

        Args:
            features: Rows like those that it will serve, such as the target's. The layer lies on their device.
        """
        return fit_linear(self, self._checked(features))

    def _replace_keys(self, keys: Iterable[str]) -> None:
        """`keys` are the old head's. A function or an estimator has none, and most likely stands for an `nn.Linear`."""
        set_placeholders(self, dict.fromkeys(["weight", *keys]), self.format_version.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state_dict = upgrade_adapted_head(state_dict, prefix)
        if prefix + "format_version" in state_dict:
            self._replace_keys(placeholder_keys(state_dict, prefix))
            state_dict = {prefix + "weight": self.weight} | state_dict
        elif foreign := [key for key in state_dict if key.startswith(prefix)]:
            raise ValueError(
                f"This state holds {foreign[0]!r} but no {prefix + 'format_version'!r}, so it is of another head than "
                "an AdaptedHead. Load it into the original model, before you replace the head."
            )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_buffers": upgrade_adapted_head(state["_buffers"])})
        if "weight" not in self._buffers:
            self._replace_keys(())

    def _check_state(self, stored: Mapping[str, Any]) -> None:
        super()._check_state(stored)
        logits, width = stored["old_weight"].shape
        if not (
            stored["correction"].shape[1] in (0, width)
            and len(stored["class_ids"]) == logits + (logits == 1)
            and all(0 <= index < logits for index in stored["adapted"].tolist())
            and 0 <= stored["outcome"] < len(Outcome)
        ):
            raise ValueError(
                "This AdaptedHead's state does not fit together. Load what state_dict() returned, unchanged."
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.extra_repr()})"  # without the placeholders

    def extra_repr(self) -> str:
        if not self.old_weight.numel():
            return "empty"
        return "logits={}, width={}, {}".format(*self.old_weight.shape, self.report.action)
