"""The base of modules that are fitted to features instead of being trained."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from uniform_prior.features.columns import require_same_order
from uniform_prior.features.rows import as_rows


class FittedModule(nn.Module):
    """Keeps what it has fitted in buffers, which are empty at first and take their shapes from a fit or a state.

    A subclass lists its buffers in `SHAPES`, with a name for each axis. Axes of the same name must be equally long,
    and one must be called `"width"`. A fit on a data frame adds the buffer `column_keys`, which other states lack.
    """

    FORMAT_VERSION: ClassVar[int]
    SHAPES: ClassVar[Mapping[str, tuple[str, ...]]]
    WHEN_EMPTY: ClassVar = "has not been fitted. Call fit(), or load the state of one that has been"
    format_version: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("format_version", torch.tensor(self.FORMAT_VERSION, device="cpu"))
        for name, axes in self.SHAPES.items():
            self.register_buffer(name, torch.zeros([0] * len(axes), device="cpu"))

    def _fitted_width(self) -> int:
        owner = type(self)  # torch 2.6 can export these only if they are read from the class
        name, axes = next((name, axes) for name, axes in owner.SHAPES.items() if "width" in axes)
        if not (width := getattr(self, name).shape[axes.index("width")]):
            raise RuntimeError(f"This {owner.__name__} {owner.WHEN_EMPTY}.")
        return width

    def _store(self, device: torch.device, **tensors: Tensor) -> None:
        """Copies, as ordinary tensors, so that a fit under inference mode can serve a later backward pass."""
        with torch.inference_mode(False):
            for name, tensor in {"format_version": torch.tensor(self.FORMAT_VERSION, device="cpu"), **tensors}.items():
                setattr(self, name, tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format))

    def _store_columns(self, keys: Tensor | None) -> None:
        with torch.inference_mode(False):
            self.register_buffer(
                "column_keys", None if keys is None else keys.to(self.format_version.device, copy=True)
            )

    def _check_columns(self, features: Any, name: str = "features") -> None:
        keys = getattr(self, "column_keys", None)
        require_same_order(keys, features, name, f"the data frame that this {type(self).__name__} was fitted on")

    def _checked(self, features: Any) -> Tensor:
        """The features as a matrix of the fitted width."""
        name, width = type(self).__name__, self._fitted_width()
        rows = as_rows(features)
        if not torch.jit.is_tracing() and rows.shape[1] != width:
            raise ValueError(
                f"This {name} was fitted on features of width {width}, but these have width {rows.shape[1]}. "
                "Take them from the same model and layer, or fit again."
            )
        self._check_columns(features)
        return rows

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        names = ("format_version", *self.SHAPES)
        stored = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        if stored:  # with none of them, the host's strict= decides
            self._check_state(stored)
            self._store(self.format_version.device, **{name: stored[name] for name in self.SHAPES})
            self._store_columns(state_dict.get(prefix + "column_keys"))
            state_dict = {**state_dict, **{prefix + name: getattr(self, name) for name in stored}}
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def _check_state(self, stored: Mapping[str, Any]) -> None:
        owner, version = type(self).__name__, stored.get("format_version")
        if isinstance(version, Tensor) and version.numel() == 1 and version.item() > self.FORMAT_VERSION:
            raise ValueError(
                f"The {owner}'s state has format version {version.item()}, and this release reads up to "
                f"{self.FORMAT_VERSION}. Upgrade uniform-prior to load it, unless another class saved it."
            )
        lengths: dict[str, int] = {}
        for name, axes in {"format_version": (), **self.SHAPES}.items():
            tensor = stored.get(name)
            if not isinstance(tensor, Tensor):
                fault = "is missing"
            elif tensor.shape != tuple(map(lengths.setdefault, axes, tensor.shape)) or tensor.dim() != len(axes):
                fault = f"has the shape {tuple(tensor.shape)}, which does not fit the rest"
            elif not tensor.isfinite().all():
                fault = "is not finite"
            else:
                continue
            raise ValueError(f"In this {owner}'s state, {name!r} {fault}. Load what state_dict() returned, unchanged.")
