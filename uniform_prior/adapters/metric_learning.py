"""Adds the regularizer to a loss of pytorch-metric-learning."""

from typing import Any

from torch import Tensor, nn

from uniform_prior._extras import import_extra
from uniform_prior.regularizer import UniformityRegularizer

__all__ = ["RegularizedLoss"]


class RegularizedLoss(nn.Module):
    """`loss` plus `regularizer`, called just as `loss` is.

    A regularizer with a layer acts on that layer's features, as in the paper; one without acts on the embeddings.
    Make this the outermost wrapper, around `CrossBatchMemory` and `DistributedLossWrapper`: the latter multiplies
    all that it wraps by the number of ranks.
    """

    def __init__(self, loss: nn.Module, regularizer: UniformityRegularizer) -> None:
        super().__init__()
        base_loss = import_extra("pytorch_metric_learning.losses", extra="metric-learning").BaseMetricLossFunction
        if not isinstance(regularizer, UniformityRegularizer):
            raise TypeError(
                f"The second argument must be a UniformityRegularizer, not {type(regularizer).__name__}. "
                "For a backbone's features: RegularizedLoss(loss, UniformityRegularizer(backbone))."
            )
        parts = loss.modules() if isinstance(loss, nn.Module) else ()
        if any(isinstance(part, base_loss) and part.embedding_regularizer is regularizer for part in parts):
            raise ValueError(
                "This regularizer is already the loss's embedding_regularizer, so it would count twice. "
                "Drop that argument, or make a second regularizer."
            )
        self.loss = loss
        self.regularizer = regularizer

    def forward(self, embeddings: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        loss = self.loss(embeddings, *args, **kwargs)
        return loss + (self.regularizer(embeddings) if self.regularizer._capture is None else self.regularizer())
