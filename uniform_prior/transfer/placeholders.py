"""Tensors that fit no layer, kept under the keys of a head that was replaced.

With `strict=False`, torch passes over missing and unknown keys, but never over a wrong shape. So a state that holds
these cannot load into the original model in silence.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_SHAPE = (1, 1, 1)


class Placeholders(nn.Module):
    """Stands for a part of the replaced head, so that each key of the state names a real buffer."""


def placeholder_keys(state: Mapping[str, Any], prefix: str = "") -> list[str]:
    held = (key for key, value in state.items() if isinstance(value, Tensor) and value.shape == _SHAPE)
    return [key.removeprefix(prefix) for key in held if key.startswith(prefix)]


def set_placeholders(module: nn.Module, keys: Iterable[str], device: torch.device) -> None:
    """In place of any earlier ones. Names that the module needs for itself are passed over."""
    for name in {key.partition(".")[0] for key in placeholder_keys(dict(module.named_buffers()))}:
        delattr(module, name)
    for key in [key for key in keys if not hasattr(module, key.partition(".")[0])]:
        *path, name = key.split(".")
        owner = module
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, Placeholders())
            owner = owner.get_submodule(part)
        with torch.inference_mode(False):
            owner.register_buffer(name, torch.zeros(_SHAPE, device=device))
