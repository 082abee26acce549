"""Adds the regularizer to a loss of pytorch-metric-learning."""

from typing import Any

import torch
from torch import Tensor, nn

from uniform_prior._support.extras import import_extra
from uniform_prior.regularizer import UniformityRegularizer

__all__ = ["RegularizedLoss"]


class RegularizedLoss(nn.Module):
    """A loss of pytorch-metric-learning plus the regularizer's term, called just as that loss is.

    Make this the outermost wrapper, around `CrossBatchMemory` and `DistributedLossWrapper`: the latter multiplies
    all that it wraps by the number of ranks. With `DoNothingReducer`, the returned dict gains `uniformity_loss`.

    Args:
        loss: The loss to wrap.
        regularizer: One with a layer acts on that layer's features, as in the paper. One without acts on the
            embeddings: on both views, if the call has two.

    Examples:
        >>> import torch
        >>> from pytorch_metric_learning.losses import ContrastiveLoss
        >>> from uniform_prior import FeatureL2, UniformityRegularizer
        >>> from uniform_prior.adapters.metric_learning import RegularizedLoss
        >>> plain = ContrastiveLoss()
        >>> criterion = RegularizedLoss(plain, UniformityRegularizer(divergence=FeatureL2(), weight=0.1))
        >>> embeddings, labels = torch.eye(4, requires_grad=True), torch.tensor([0, 0, 1, 1])
        >>> round((criterion(embeddings, labels) - plain(embeddings, labels)).item(), 3)  # 0.1 * their mean square
        0.025
    """

    regularizer: UniformityRegularizer

    def __init__(self, loss: nn.Module, regularizer: UniformityRegularizer) -> None:
        super().__init__()
        base_loss = import_extra("pytorch_metric_learning.losses", extra="metric-learning").BaseMetricLossFunction
        if not isinstance(regularizer, UniformityRegularizer):
            raise TypeError(
                f"The second argument must be a UniformityRegularizer, not {type(regularizer).__name__}. "
                "For a backbone's features: RegularizedLoss(loss, UniformityRegularizer(backbone))."
            )
        parts = list(loss.modules()) if isinstance(loss, nn.Module) else []
        if any(isinstance(part, RegularizedLoss) and part.regularizer is regularizer for part in parts):
            raise ValueError("This regularizer is already inside the loss, so it would count twice. Wrap only once.")
        if any(isinstance(part, base_loss) and part.embedding_regularizer is regularizer for part in parts):
            raise ValueError(
                "This regularizer is already the loss's embedding_regularizer, so it would count twice. "
                "Drop that argument, or make a second regularizer."
            )
        self.loss = loss
        self.regularizer = regularizer

    def forward(self, embeddings: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            loss = self.loss(embeddings, *args, **kwargs)
        except BaseException:
            self.regularizer.discard()
            raise
        _check_result(loss)
        if not self.regularizer.has_layer:
            term = self.regularizer(_all_views(embeddings, [*args, *kwargs.values()]))
        else:
            term = self.regularizer()
        if not isinstance(loss, dict):
            return loss + term
        # DoNothingReducer's form, which MultipleReducers can reduce later.
        if "uniformity_loss" in loss:
            term = term + loss["uniformity_loss"]["losses"]
        return loss | {"uniformity_loss": {"losses": term, "indices": None, "reduction_type": "already_reduced"}}


def _all_views(embeddings: Tensor, others: list[object]) -> Tensor:
    """The embeddings and `ref_emb`, under whichever name. A memory bank or a teacher's view gets no gradient."""
    if not isinstance(embeddings, Tensor):
        return embeddings
    alike = [
        view
        for view in (embeddings, *others)
        if isinstance(view, Tensor) and view.requires_grad and view.shape[1:] == embeddings.shape[1:]
    ]
    distinct = list({id(view): view for view in alike}.values())
    views = [view for view in distinct if not any(_is_part_of(view, other) for other in distinct)] or [embeddings]
    return views[0] if len(views) == 1 else torch.cat(views)


def _is_part_of(rows: Tensor, whole: Tensor) -> bool:
    """As `embeddings[:4]` is of `embeddings`."""
    start = rows.data_ptr() - whole.data_ptr()
    return len(rows) < len(whole) and whole.is_contiguous() and 0 <= start < whole.numel() * whole.element_size()


def _check_result(loss: object) -> None:
    if isinstance(loss, dict):
        fits = all(isinstance(part, dict) and "losses" in part for part in loss.values())
    else:
        fits = loss.numel() == 1 if isinstance(loss, Tensor) else isinstance(loss, int | float)
    if not fits:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise TypeError(
            f"The loss returned {found}, and the term can only be added to one number or to DoNothingReducer's dict. "
            "Reduce the loss yourself and add reg() to it, without RegularizedLoss."
        )
