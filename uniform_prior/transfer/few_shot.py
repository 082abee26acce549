"""A classifier for a frozen model's features, from a few labels and any unlabelled rows."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import linear, one_hot

from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.labels import ABOUT_MINUS_ONE, NO_LABEL, as_labels, warn_of_minus_ones
from uniform_prior.features.rows import as_rows, precise, require_finite
from uniform_prior.transfer.classifier import FittedClassifier, class_tensors
from uniform_prior.transfer.uniformizer import MIN_ROWS, Uniformizer


class FewShotClassifier(FittedClassifier):
    """A classifier for a frozen model's features, which learns from a few labels and from any unlabelled rows.

    It takes raw features and needs no tuning. `predict` gives your own labels. Calling it gives logits, one column for
    each of `classes`, and their softmax is calibrated. After `fit`, it maps each row by itself.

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

    def fit(self, features: Any, labels: Any, unlabelled: Any = None) -> "FewShotClassifier":
        """Learns the classes, and returns this module. It replaces any earlier fit, unless it fails.

        Args:
            features: (rows, width), as the model gives them.
            labels: One integer, boolean or string a row. A row with None, NaN or -1 counts as unlabelled.
            unlabelled: More rows of the same model. They may be unbalanced, and may hold other classes.
        """
        rows = as_rows(features).detach()
        given = as_labels(labels, len(rows))
        if len(given.classes) < 2:
            raise ValueError(
                f"A FewShotClassifier needs at least 2 classes, but got {len(given.classes)}. Add another. "
                + ABOUT_MINUS_ONE
            )
        warn_of_minus_ones(given.minus_ones)
        require_finite(rows)
        every = rows = precise(rows)
        if unlabelled is not None:
            every = torch.cat([rows, as_rows(unlabelled, "unlabelled").detach().to(rows)])
        uniformizer, width, known = Uniformizer(), rows.shape[1], given.numbers != NO_LABEL
        if len(every) >= MIN_ROWS:
            uniformizer.fit(every, across_ranks=False)
        else:
            uniformizer._store(
                rows.device, compression=torch.zeros(()), centre=torch.zeros(width), matrix=torch.eye(width)
            )
        with without_autocast("cpu"):
            points, targets = uniformizer(rows[known]).float().cpu(), one_hot(given.numbers[known]).float()
            weight = 15 * torch.linalg.solve(points.T @ points + torch.eye(width), points.T @ targets).T
        self.uniformizer = uniformizer
        self._store(rows.device, weight=weight, bias=torch.zeros(len(weight)), **class_tensors(given.classes))
        return self

    def forward(self, features: Any) -> Tensor:
        """Logits in at least float32, one column for each of `classes`."""
        points = self.uniformizer(self._checked(features))
        with without_autocast(points.device):
            return linear(points, self.weight.to(points), self.bias.to(points))

    def _scorer(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        return self.forward

    def extra_repr(self) -> str:
        return "classes={}, width={}".format(*self.weight.shape) if self.weight.numel() else "not fitted"
