"""A classifier for a frozen model's features, from a few labels and any unlabelled samples."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from uniform_prior._support.argument_types import Features, LabelList
from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.labels import ABOUT_MINUS_ONE, NO_LABEL, as_labels, warn_of_minus_ones
from uniform_prior._support.randomness import generator_from, permutation
from uniform_prior.features.columns import column_keys, require_same_order
from uniform_prior.features.rows import as_rows, first_copies, in_blocks, precise, require_finite, unit_length
from uniform_prior.transfer.classifier import FittedClassifier, class_tensors
from uniform_prior.transfer.logistic import fit_logistic
from uniform_prior.transfer.screening import FEWEST_UNLABELLED, are_lopsided, without_near_copies
from uniform_prior.transfer.uniformizer import MIN_ROWS, SAMPLE_SIZE, Uniformizer

MAX_LABELS, MAX_CLASSES = 20_000, 2000
# Centring fully on a class that dominates would scatter it. Among more classes that costs little, and centring gains.
FEW_CLASSES, THEIR_CENTRING = 5, 0.5


class FewShotClassifier(FittedClassifier):
    """A classifier for a frozen model's features, which learns from a few labels and from unlabelled samples.

    It takes the features as the model gives them, and needs no tuning. `predict` returns your own labels. Calling the
    module returns logits, with one column for each of `classes`, and their softmax gives calibrated probabilities.
    Once fitted, it treats each sample independently of the rest of its batch. If the data shift later, you can pass it
    to `adapt_head` like any other head.

    Examples:
        >>> import torch
        >>> from uniform_prior import FewShotClassifier
        >>> centres = torch.randn(3, 32)
        >>> features = centres.repeat(100, 1) + 0.3 * torch.randn(300, 32)
        >>> classifier = FewShotClassifier().fit(features[:3], ["cat", "dog", "fox"], unlabelled=features[3:])
        >>> classifier.predict(centres).tolist()
        ['cat', 'dog', 'fox']
        >>> classifier(centres).softmax(1).shape
        torch.Size([3, 3])
    """

    SHAPES: ClassVar = {**FittedClassifier.SHAPES, "weight": ("classes", "width"), "bias": ("classes",)}
    weight: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.uniformizer = Uniformizer()

    def fit(self, features: Features, labels: LabelList, unlabelled: Features | None = None) -> "FewShotClassifier":
        """Learns the classes, and returns this module. It replaces any earlier fit, unless it fails.

        Exact copies of a sample count once. So do labelled near-copies, if at least 10 unlabelled samples show how far
        apart different samples lie. A class with more labels is taken to be more common, although a difference of ten
        labels counts for little. The `Uniformizer` is fitted on the features' device, the rest on the CPU.

        Args:
            features: A matrix of shape (samples, width), with a width of 2 to 16,384.
            labels: An integer, boolean or string for each sample. None, NaN or -1 marks a sample as unlabelled. There
                may be up to 20,000 labels of 2,000 classes.
            unlabelled: More features from the same model, of which at most 8,192 are used. They may be imbalanced and
                may contain other classes. With up to five classes, an uneven mix serves only to fit the `Uniformizer`.
        """
        rows = as_rows(features).detach()
        given = as_labels(labels, len(rows))
        if len(given.classes) < 2:
            raise ValueError(
                f"A FewShotClassifier needs at least 2 classes, but got {len(given.classes)}. Add another. "
                + ABOUT_MINUS_ONE
            )
        known = given.numbers != NO_LABEL
        if known.sum() > MAX_LABELS or len(given.classes) > MAX_CLASSES:
            raise ValueError(
                f"A FewShotClassifier takes up to {MAX_LABELS:,} labels of {MAX_CLASSES:,} classes, but got "
                f"{int(known.sum()):,} of {len(given.classes):,}. Pass fewer, or train a linear layer or a NearestMean "
                "on a Uniformizer's output."
            )
        uniformizer, width = Uniformizer(), rows.shape[1]
        uniformizer._check_width(width)
        others = rows[:0] if unlabelled is None else as_rows(unlabelled, "unlabelled").detach()
        if others.shape[1] != width:
            raise ValueError(
                f"The features have width {width}, but the unlabelled samples have width {others.shape[1]}. "
                "Take both from the same model and layer."
            )
        require_same_order(column_keys(features), unlabelled, "unlabelled", "features")
        require_finite(rows)
        require_finite(others, "unlabelled")
        warn_of_minus_ones(given.minus_ones)

        with torch.no_grad(), torch.device("cpu"), without_autocast("cpu"):
            directions, classes = without_near_copies(*_distinct_directions(rows, given.numbers, others))
            one_may_dominate = len(given.classes) <= FEW_CLASSES and len(directions) - len(classes) >= FEWEST_UNLABELLED
            taught = len(classes) if one_may_dominate and are_lopsided(directions, classes) else len(directions)
            directions = directions.to(rows.device)
            if directions.any(1).sum() >= MIN_ROWS:
                uniformizer.fit(directions, across_ranks=False).centre.mul_(THEIR_CENTRING if one_may_dominate else 1)
            else:
                plain = {"compression": torch.zeros(()), "centre": torch.zeros(width), "matrix": torch.eye(width)}
                uniformizer._store(rows.device, **plain)
            weight, bias = fit_logistic(uniformizer(directions[:taught]).cpu(), classes)
        self.uniformizer = uniformizer
        self._store(rows.device, weight=weight, bias=bias, **class_tensors(given.classes))
        self._store_columns(column_keys(features))
        return self

    def forward(self, features: Features) -> Tensor:
        """Returns logits in at least float32, with one column for each of `classes`."""
        points = self.uniformizer(self._checked(features))
        with without_autocast(points.device):
            return linear(points, self.weight.to(points), self.bias.to(points))

    def _scorer(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        return self.forward

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if isinstance(weight := state_dict.get(prefix + "weight"), Tensor):  # or a bad state would replace half a fit
            inner = prefix + "uniformizer."
            stored = {name.removeprefix(inner): value for name, value in state_dict.items() if name.startswith(inner)}
            self.uniformizer._check_state(stored)
            if stored["matrix"].shape != 2 * weight.shape[1:]:
                raise ValueError(
                    "This state's weight does not fit the rest. Load what state_dict() returned, unchanged."
                )
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        return "classes={}, width={}".format(*self.weight.shape) if self.weight.numel() else "not fitted"


def _distinct_directions(rows: Tensor, numbers: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """On the CPU: the labelled rows and then a sample of the rest, at unit length, and the classes of the former.

    Copies are left out, since a copy of a labelled row would pass for evidence that its class is easy to recognise.
    """
    spare = (numbers == NO_LABEL).nonzero()[:, 0]
    chosen = permutation(len(spare) + len(others), generator_from("unlabelled"))[:SAMPLE_SIZE].sort().values
    own, classes = chosen < len(spare), numbers[numbers != NO_LABEL]
    parts = rows[numbers != NO_LABEL], rows[spare[chosen[own]]], others[chosen[~own] - len(spare)]
    directions = torch.cat([unit_length(precise(part.cpu())).float() for part in parts])
    first = first_copies(in_blocks(directions))
    kept = (first == torch.arange(len(first))) & directions.any(1)
    # A row that was given two labels counts for both.
    kept[: len(classes)] = first_copies([torch.stack([first[: len(classes)], classes], 1).float()]) == torch.arange(
        len(classes)
    )
    return directions[kept], classes[kept[: len(classes)]]
