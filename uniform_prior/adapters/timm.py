"""Regularizes the penultimate features of a timm model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from uniform_prior._extras import import_extra
from uniform_prior.adapters._models import refuse_placement, unwrap
from uniform_prior.regularizer import UniformityRegularizer

__all__ = ["attach"]


def attach(model: nn.Module, **options: Any) -> UniformityRegularizer:
    """Return a regularizer on what `model.forward_head(..., pre_logits=True)` gives.

    The features are taken as they enter the classifier, which gradient checkpointing never skips. So call this
    after `reset_classifier`, which replaces that layer. A `features_only` model gives its last map instead.
    `options` are those of `UniformityRegularizer`, but for `source`.
    """
    feature_info = import_extra("timm.models", extra="timm").FeatureInfo
    refuse_placement(options)
    network: Any = unwrap(model)
    if not hasattr(network, "get_classifier"):
        if not isinstance(getattr(network, "feature_info", None), feature_info):
            raise TypeError(
                f"{type(network).__name__} is not a timm model: it has no get_classifier(). Pass the timm model "
                "inside it, or use uniform_prior.adapters.generic.attach."
            )
        options.setdefault("pool", _Average(width=network.feature_info.channels()[-1], network=network))
        return UniformityRegularizer(network, **options)

    width = getattr(network, "head_hidden_size", network.num_features)
    options.setdefault("pool", _Average(width=width, network=network))
    classifier = network.get_classifier()
    if not isinstance(classifier, tuple | nn.ModuleList):
        return UniformityRegularizer(_with_its_norm(classifier, network), source="input", **options)
    if network.num_classes == 0:
        # Models with several classifiers may skip them all when headless, and return the features themselves.
        return UniformityRegularizer(network, **options)
    return _JoinedRegularizer(_Join(classifier), **options)


def _with_its_norm(classifier: nn.Module, network: nn.Module) -> nn.Module:
    """LeViT's descendants count a batch norm as part of the classifier, but `get_classifier` leaves it out."""
    head = getattr(network, "head", None)
    if isinstance(head, nn.Sequential) and isinstance(head[0], nn.BatchNorm1d):
        return head
    return classifier


class _Average:
    """Averages what the model left unpooled, in the layout that the model declares."""

    def __init__(self, *, width: int, network: nn.Module) -> None:
        self.width = width
        self.prefix_tokens = getattr(network, "num_prefix_tokens", 0)
        self.channels_last = getattr(network, "output_fmt", None) == "NHWC"

    def __call__(self, features: Any) -> Tensor:
        if isinstance(features, dict):
            features = list(features.values())
        if isinstance(features, list | tuple):
            features = features[-1]
        if features.ndim == 2:
            return features
        if features.ndim == 3 and features.shape[-1] == self.width:
            return features[:, self.prefix_tokens :].mean(dim=1)
        if features.shape[-1] == self.width and (self.channels_last or features.shape[1] != self.width):
            return features.flatten(1, -2).mean(dim=1)
        return features.flatten(2).mean(dim=2)


class _Join(nn.Module):
    """A layer outside the model that puts the inputs of several classifiers together as `pre_logits` does.

    Distilled models average their two tokens; models with a classifier for each branch concatenate the branches.
    """

    def __init__(self, classifier: Any) -> None:
        super().__init__()
        if isinstance(classifier, tuple) and isinstance(classifier[0], nn.ModuleList):
            classifier = classifier[0]  # distilled branches: both lists read the same features
        heads = [head for head in classifier if head is not None]
        self.concatenate = isinstance(classifier, nn.ModuleList)
        self.count = len(heads)
        # Keyed by device too, since DataParallel runs its replicas at the same time.
        self.parts: dict[tuple[torch.device, int], Tensor] = {}
        self.handles = [head.register_forward_pre_hook(partial(self.collect, i)) for i, head in enumerate(heads)]

    def collect(self, index: int, head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        device = inputs[0].device
        self.parts[device, index] = inputs[0]
        if index == self.count - 1:
            self.training = head.training
            self([self.parts.pop((device, i)) for i in range(self.count)])

    def forward(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1) if self.concatenate else torch.stack(parts).mean(dim=0)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "parts": {}}


class _JoinedRegularizer(UniformityRegularizer):
    """A regularizer whose `remove` also takes the join's hooks off the classifiers."""

    def __init__(self, join: _Join, **options: Any) -> None:
        super().__init__(join, **options)
        self._classifier_hooks = join.handles

    def remove(self) -> None:
        super().remove()
        for handle in self._classifier_hooks:
            handle.remove()
