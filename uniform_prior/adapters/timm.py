"""Regularizes the penultimate features of a timm model."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from uniform_prior._support.copying import copyable_handles
from uniform_prior._support.extras import import_extra
from uniform_prior.adapters._models import refuse_placement, unwrap
from uniform_prior.regularizer import UniformityRegularizer
from uniform_prior.regularizer.recorder import discarding_failed_calls

__all__ = ["attach"]

_STATE_KEY = "uniformity_regularizer"


def attach(model: nn.Module, *, optimizer: Optimizer | None = None, **options: Any) -> UniformityRegularizer:
    """Returns a regularizer on the features that enter a timm model's classifier.

    They are what `model.forward_head(..., pre_logits=True)` gives. They are taken as they enter the classifier, which
    gradient checkpointing never skips. So call this after `reset_classifier`, which replaces that layer.

    A distilled model gives the mean of both classifiers' inputs, and a branched one its branches side by side. Head
    dropout is part of the features. To leave it out of a ResNet's, use `UniformityRegularizer(model.global_pool)`.

    Args:
        model: A timm model. A `features_only` model gives its last map instead.
        optimizer: If given, the regularizer's state is saved and loaded as part of that optimizer's. So timm's
            checkpoints resume it, and still load into a plain model.
        **options: Those of `UniformityRegularizer`, but for `layer` and `source`.

    Examples:
        >>> import timm
        >>> import torch
        >>> from uniform_prior.adapters.timm import attach
        >>> model = timm.create_model("resnet10t", num_classes=10)
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> reg = attach(model, optimizer=optimizer)
        >>> loss = torch.nn.functional.cross_entropy(model(torch.rand(4, 3, 32, 32)), torch.arange(4)) + reg()
        >>> "entropy" in reg.stats(), "uniformity_regularizer" in optimizer.state_dict()
        (True, True)
    """
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer or None, but is a {type(optimizer).__name__}.")
    regularizer = discarding_failed_calls(model, _on_pre_logits(model, options))
    if optimizer is not None:
        _keep_state_in(optimizer, regularizer)
    return regularizer


def _keep_state_in(optimizer: Optimizer, regularizer: UniformityRegularizer) -> None:
    # timm's Lookahead and Accelerate's wrapper leave saving to the optimizer inside.
    for name in ("optimizer", "_base_optimizer"):
        optimizer = getattr(optimizer, name, optimizer)
    if any(optimizer.state.values()) and not isinstance(optimizer, torch.optim.Adagrad):  # which starts with a state
        warnings.warn(
            "The optimizer has already been used or resumed, and the regularizer starts afresh. To resume it, call "
            "attach() before the checkpoint is loaded.",
            stacklevel=3,
        )
    # A second regularizer, on another model of the same optimizer, needs an entry of its own.
    taken = optimizer.state_dict()
    key = next(
        key for key in (_STATE_KEY, *(f"{_STATE_KEY}_{n}" for n in range(2, len(taken) + 2))) if key not in taken
    )

    def save(_: Optimizer, state: dict[str, Any]) -> None:
        state[key] = regularizer.state_dict()

    def load(_: Optimizer, state: dict[str, Any]) -> None:
        if key in state:
            regularizer.load_state_dict(state[key])
        else:
            warnings.warn(
                "The regularizer starts afresh: the checkpoint was saved without attach(model, optimizer=...).",
                stacklevel=2,
            )

    optimizer.register_state_dict_post_hook(save)
    optimizer.register_load_state_dict_pre_hook(load)


def _on_pre_logits(model: nn.Module, options: dict[str, Any]) -> UniformityRegularizer:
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
        return {**super().__getstate__(), "parts": {}, "handles": []}


class _JoinedRegularizer(UniformityRegularizer):
    """A regularizer whose `remove` also takes the join's hooks off the classifiers."""

    def __init__(self, join: _Join, **options: Any) -> None:
        super().__init__(join, **options)
        self._classifier_hooks = join.handles

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_classifier_hooks": copyable_handles(self._classifier_hooks)}

    def remove(self) -> None:
        super().remove()
        for handle in self._classifier_hooks:
            handle.remove()
