"""A classifier that needs no training: each class is the mean of its examples."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from uniform_prior._support.argument_types import Features, LabelList
from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.labels import ABOUT_MINUS_ONE, NO_LABEL, as_labels, warn_of_minus_ones
from uniform_prior.features.columns import column_keys
from uniform_prior.features.rows import as_rows, closeness_to, in_blocks, precise, require_finite
from uniform_prior.transfer.classifier import FittedClassifier, class_tensors


class NearestMean(FittedClassifier):
    """A classifier that gives each sample the class whose mean is nearest, by Euclidean distance.

    One example per class is enough. `predict` returns your own labels, and calling the module returns logits, with one
    column for each of `classes`. Its state includes the labels, and loads into a new `NearestMean()`.

    Attributes:
        means: The mean of each class, with the shape (classes, width).

    Examples:
        >>> import torch
        >>> from uniform_prior import NearestMean
        >>> examples = torch.tensor([[0.0, 1.0], [0.2, 0.8], [1.0, 0.0]])
        >>> classifier = NearestMean().fit(examples, labels=["sky", "sky", "grass"])
        >>> classifier.predict(torch.tensor([[0.1, 0.7], [0.9, 0.3]])).tolist()
        ['sky', 'grass']
    """

    SHAPES: ClassVar = {**FittedClassifier.SHAPES, "means": ("classes", "width")}
    means: Tensor

    def fit(self, features: Features, labels: LabelList) -> "NearestMean":
        """Stores each class's mean, and returns this module. It replaces any earlier fit, unless it fails.

        Args:
            features: A matrix of shape (samples, width).
            labels: An integer, boolean or string for each sample. Samples marked None, NaN or -1 are left out.
        """
        rows = as_rows(features).detach()
        given = as_labels(labels, len(rows))
        if len(given.classes) < 2:
            raise ValueError(
                f"NearestMean needs at least 2 classes, but got {len(given.classes)}. Add another. {ABOUT_MINUS_ONE}"
            )
        warn_of_minus_ones(given.minus_ones)
        require_finite(rows)
        labelled = (given.numbers != NO_LABEL).nonzero()[:, 0]
        origin = precise(rows[labelled[0]])  # keeps the sums small where all rows lie far from zero
        sums = origin.new_zeros(len(given.classes), rows.shape[1])
        for chosen in labelled.split(len(in_blocks(rows)[0])):
            block = rows.index_select(0, chosen.to(rows.device))
            sums.index_add_(0, given.numbers[chosen].to(rows.device), precise(block) - origin)
        means = sums.div_(given.numbers[labelled].bincount().to(sums)[:, None]).add_(origin)
        self._store(rows.device, means=means, **class_tensors(given.classes))
        self._store_columns(column_keys(features))
        return self

    def forward(self, features: Features) -> Tensor:
        """Logits, linear in the features: minus half the squared distance to each mean, up to a constant per sample."""
        rows = precise(self._checked(features))
        means = self.means.to(rows)
        centre = means.mean(0)
        with without_autocast(rows.device):
            return (rows - centre) @ (means - centre).T - (means - centre).square().sum(1) / 2

    def _scorer(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        if self.means.dtype == torch.float16 and not self.means.isfinite().all():
            raise ValueError("The class means overflowed in the cast to float16. Fit again, and leave this in float32.")
        closeness = closeness_to(self.means.to(precise(like[:0])))
        return lambda block: closeness(precise(block))

    def extra_repr(self) -> str:
        return "classes={}, width={}".format(*self.means.shape) if self.means.numel() else "not fitted"
