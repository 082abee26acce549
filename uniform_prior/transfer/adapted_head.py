"""The module that `adapt_head` returns."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.functional import linear

from uniform_prior._migrations import signed_roots, upgrade_adapted_head
from uniform_prior._support.argument_types import Features
from uniform_prior._support.autocast import without_autocast
from uniform_prior.features.rows import precise, unit_length
from uniform_prior.transfer.classifier import FittedClassifier
from uniform_prior.transfer.confidence import familiarity
from uniform_prior.transfer.linear_map import per_class
from uniform_prior.transfer.placeholders import placeholder_keys, set_placeholders
from uniform_prior.transfer.plain_linear import fit_linear
from uniform_prior.transfer.report import WORDS, Accuracy, Outcome, Report
from uniform_prior.transfer.uniformizer import Uniformizer


class AdaptedHead(FittedClassifier):
    """The classifier head that `adapt_head` returns: a module from features to logits.

    Put it in place of your model's last layer. It treats each sample independently, so it can be exported with the
    model. Its `classes` are the old head's labels, or the numbers from 0 if it had none.

    Create one yourself only to load a saved state into it. That state (format 3) holds the old head, the correction and
    the report. It also holds placeholders under the old head's keys, so that loading it into the original model by
    mistake raises an error, even with `strict=False`.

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
        "compressed": ("flag",),  # not empty if the correction takes signed square roots, as in release 0.2
        "familiarity": ("mean",),  # on the target. Empty where it does not scale the logits
        "outcome": (),
        "shift": (),  # negative if it was not measured
        "counts": ("classes",),
        "changed": (),
        "labels": (),
        "right": ("heads",),  # of the labelled rows, by the old head and the new. Empty if that estimates nothing
    }
    origin: Tensor
    old_weight: Tensor
    old_bias: Tensor
    adapted: Tensor
    scale: Tensor
    correction: Tensor
    correction_bias: Tensor
    compressed: Tensor
    familiarity: Tensor
    outcome: Tensor
    shift: Tensor
    counts: Tensor
    changed: Tensor
    labels: Tensor
    right: Tensor
    front: Uniformizer | None  # the one with which a FewShotClassifier begins

    def __init__(self) -> None:
        super().__init__()
        self.register_module("front", None)

    def forward(self, features: Features) -> Tensor:
        """Returns as many logits as the original head does, in at least float32."""
        return self._logits(self._checked(features), by_familiarity=True)

    def _logits(self, rows: Tensor, *, by_familiarity: bool = False) -> Tensor:
        rows = precise(rows) if self.front is None else self.front(rows)
        with without_autocast(rows.device):
            logits = linear(rows - self.origin.to(rows), self.old_weight.to(rows), self.old_bias.to(rows))
            if not self.adapted.numel():
                return logits
            adapted = self.adapted.to(rows.device)
            old = logits.index_select(1, adapted)
            new = self.scale.to(rows) * old + self.correction_bias.to(rows)
            if self.correction.numel():
                inputs = signed_roots(unit_length(rows)) if self.compressed.numel() else rows
                new = new + linear(inputs, self.correction.to(rows))
            if by_familiarity and self.familiarity.numel():
                new = new * familiarity(per_class(old)) / self.familiarity.to(rows)
            if self.adapted.numel() == self.old_bias.numel():
                return new
            # The best adapted class takes the place of the best old one, so the other classes win as often as before.
            new = new - new.amax(1, keepdim=True) + old.amax(1, keepdim=True)
            return logits.scatter(1, adapted.expand_as(new), new)  # index_copy has no MPS kernel in torch 2.6

    def _scorer(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        return lambda block: per_class(self(block))

    @property
    def report(self) -> Report:
        """What `adapt_head` found and did. Print it, or read its fields, such as `action` and `new_accuracy`."""
        self._fitted_width()
        counts, shift = self.counts.tolist(), float(self.shift)
        rows = max(sum(counts), 1)
        shares = tuple(count / rows for count in counts)
        action, reason = WORDS[Outcome(int(self.outcome))]
        found = (shift if shift >= 0 else math.nan, shares, int(self.changed) / rows, int(self.labels))
        return Report(action, reason, *found, *(Accuracy.of(right, int(self.labels)) for right in self.right.tolist()))

    def to_linear(self, features: Features) -> nn.Linear:
        """Returns a plain `nn.Linear`, which the original model can load and fine-tune.

        It predicts the same classes as this head, but does not lower its confidence on unfamiliar inputs. A head is
        not linear if it began as a `FewShotClassifier`, has classes that were left alone, or comes from release 0.2.
        The layer is then a regression on its logits. Its `agreement` attribute estimates how often the two predict the
        same class, and you get a warning if that is below 90%.

        Args:
            features: Features like those that the layer will see, such as the target's. It is put on their device.
        """
        return fit_linear(self._logits, self._checked(features))

    def _replace_keys(self, keys: Iterable[str]) -> None:
        """`keys` are the old head's. A function or an estimator has none, and most likely stands for an `nn.Linear`."""
        set_placeholders(self, dict.fromkeys(["weight", *keys]), self.format_version.device)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        state_dict = upgrade_adapted_head(state_dict, prefix)
        if prefix + "format_version" in state_dict:
            self._replace_keys(placeholder_keys(state_dict, prefix))
            self.front = Uniformizer().to(self.origin.device) if prefix + "front.matrix" in state_dict else None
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
            self.register_module("front", None)
            self._replace_keys(())

    def _check_state(self, stored: Mapping[str, Any]) -> None:
        super()._check_state(stored)
        logits, width = stored["old_weight"].shape
        if not (
            stored["correction"].shape[1] in (0, width)
            and len(stored["class_ids"]) == logits + (logits == 1)
            and all(0 <= index < logits for index in stored["adapted"].tolist())
            and len(stored["familiarity"]) <= 1
            and len(stored["right"]) in (0, 2)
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
