"""Keeping the term's gradient at a layer shorter than the task's, so that a small task loss is not drowned out."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

CAP = 0.5  # of the length of the task's gradient. At 1, the term could cancel it and stall the training


def _joined(task: Tensor, term: Tensor) -> Tensor:
    """Their sum, with `term` capped. If the task sends nothing, `term` stays whole."""
    precise = torch.promote_types(task.dtype, torch.float32)
    pull, length = (torch.linalg.vector_norm(each.detach(), dtype=precise) for each in (task, term))
    cap = CAP * pull
    return task + torch.where((cap > 0) & (cap < length), cap / length, 1) * term


def can_cap(features: object) -> bool:
    if not isinstance(features, Tensor) or features.is_nested or features.layout != torch.strided:
        return False
    return features.requires_grad and features.is_floating_point()


def capped(features: Tensor) -> Tensor:
    """A view for the term, whose gradient waits at `features` until the task's has arrived."""
    if not can_cap(features) or features.is_leaf:  # a leaf outlives the step, and would collect a hook in each
        return features
    waiting: list[Tensor] = []

    def hold(term: Tensor | None) -> Tensor | None:
        if term is None:
            return None
        waiting[:] = [term]
        return term.new_zeros(()).expand_as(term)

    view = features.view_as(features)
    view.register_hook(hold)
    features.register_hook(unserializable_hook(lambda task: _joined(task, waiting.pop()) if waiting else None))
    return view


class Fork(torch.autograd.Function):
    """One copy for the model and one for the term. It stands in for `capped` in compiled code, which has no hooks."""

    @staticmethod
    def forward(context: Any, features: Tensor) -> tuple[Tensor, Tensor]:
        return features.clone(), features.clone()

    @staticmethod
    def backward(context: Any, task: Tensor, term: Tensor) -> Tensor:
        return _joined(task, term)
