"""Turning a layer's output into (batch, width)."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uniform_prior.layout import Layout

Pool = str | Callable[[Any], Tensor]
NAMES = ("auto", "mean", "flatten", "cls", "channels_last")


class MaskError(ValueError):
    """The mask is at fault, and the features are sound."""


class NoTokensError(MaskError):
    """There are no tokens to mask."""


def _main_tensor(output: object) -> object:
    """The one tensor that a container stands for, or else the container."""
    if isinstance(output, Mapping) and "last_hidden_state" in output:
        return output["last_hidden_state"]
    if isinstance(output, (Mapping, tuple, list)):
        values = output.values() if isinstance(output, Mapping) else output
        present = [value for value in values if value is not None]
        if len(present) == 1:
            return present[0]
    return output


def _precise(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _mean_over_space(maps: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Unlike that of `mean`, the backward pass divides before it expands, and so skips a pass over the maps."""
    positions = math.prod([maps.shape[axis] for axis in axes])
    if positions == 1:
        return maps.flatten(1).to(_precise(maps), copy=True)
    return maps.sum(axes, dtype=_precise(maps)) / positions


def _real_tokens(mask: object, tokens: Tensor) -> tuple[Tensor, bool]:
    """Where the tokens are real, on the mask's device, and whether some row has none."""
    expected = tuple(tokens.shape[:2])
    if not isinstance(mask, Tensor) or mask.shape != expected:
        received = f"has shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
        raise MaskError(
            f"mask must be a tensor of shape (batch, tokens) = {expected}, but {received}. "
            "Where passes differ, give a list with one mask a pass."
        )
    real = mask == 1
    # Read together: for a mask on a GPU, this is the one time that the host waits.
    valid, all_rows = torch.stack([(real | (mask == 0)).all() & real.any(), real.any(1).all()]).tolist()
    if not valid:
        raise MaskError("mask must hold 1 for real tokens, at least one, and 0 for padding. Pass the attention_mask.")
    return real, not all_rows


@dataclass(frozen=True)
class Pooling:
    """Pools in two stages, because the mask arrives after the forward pass."""

    pool: Pool
    layout: Layout

    def __post_init__(self) -> None:
        if not callable(self.pool) and self.pool not in NAMES:
            raise ValueError(f"pool must be a callable or one of {NAMES}, but is {self.pool!r}.")

    def reduce(self, output: object) -> Tensor | str:
        """All that can be done in the forward pass, into a tensor that later in-place operations cannot reach.

        It leaves what it cannot pool for `finish` to report, so that the host's forward pass never fails here.
        In place of something that is no tensor it returns the type's name.
        """
        if callable(self.pool):
            # The callable may save its input for backward, which an in-place ReLU would then spoil.
            output = self.pool(output.clone() if isinstance(output, Tensor) else output)
        else:
            output = _main_tensor(output)
        if not isinstance(output, Tensor):
            return type(output).__name__
        sound_maps = output.dim() >= 4 and output.is_floating_point() and output.numel() > 0
        if sound_maps and self.pool in ("auto", "mean", "channels_last"):
            axis = self.layout.map_axis(output) if self.pool == "auto" else (1 if self.pool == "mean" else -1)
            if axis is not None:
                space = range(2, output.dim()) if axis == 1 else range(1, output.dim() - 1)
                return _mean_over_space(output, tuple(space))
        return output.clone()

    def finish(self, reduced: Tensor | str, mask: object = None) -> Tensor:
        """(batch, width) in at least float32, or an error."""
        features = self._checked(reduced)
        if features.dim() == 3 and self.pool != "flatten" and (mask is not None or not callable(self.pool)):
            return self._pool_tokens(self._as_tokens(features), mask)
        if self.pool == "flatten":
            features = features.flatten(1)
        if features.dim() != 2:
            raise ValueError(self._cannot_pool(features))
        if mask is not None:
            raise NoTokensError(
                "mask needs tokens of shape (batch, tokens, width), but these features are already pooled to "
                f"{tuple(features.shape)}. Leave out the mask, or choose a layer and a pool= that keep the tokens."
            )
        return features.to(_precise(features))

    def _checked(self, reduced: Tensor | str) -> Tensor:
        if isinstance(reduced, str):
            raise TypeError(
                f"Expected a tensor of features, but got a {reduced}. "
                "Pass a callable that returns the tensor, such as pool=lambda output: output[0].mean(1)."
            )
        if not reduced.is_floating_point():
            raise TypeError(
                f"Features must be floating point, but are {reduced.dtype}. "
                "Regularize a layer's activations, not labels, token ids or raw pixels."
            )
        if reduced.dim() < 2:
            raise ValueError(
                f"Features need the shape (batch, width, ...), but have {tuple(reduced.shape)}. "
                "Keep the batch axis, or add the missing axis with a pool= callable."
            )
        if reduced.numel() == 0:
            raise ValueError(f"Features are empty, with shape {tuple(reduced.shape)}. Skip reg() on empty batches.")
        return reduced

    def _as_tokens(self, sequences: Tensor) -> Tensor:
        if self.layout.sequence_first and self.pool in ("auto", "mean", "cls"):
            raise ValueError(
                f"The layer has batch_first=False, so {tuple(sequences.shape)} may be (tokens, batch, width). "
                "Pass a callable that knows, such as pool=lambda tokens: tokens.mean(0)."
            )
        if self.pool not in ("auto", "mean"):
            return sequences
        axis = self.layout.sequence_axis(sequences)
        if axis is None:
            raise ValueError(self._cannot_pool(sequences))
        return sequences.transpose(1, 2) if axis == 1 else sequences

    def _pool_tokens(self, tokens: Tensor, mask: object) -> Tensor:
        tokens = tokens.to(_precise(tokens))
        if mask is None:
            return tokens[:, 0] if self.pool == "cls" else tokens.mean(1)
        real, empty_rows = _real_tokens(mask, tokens)
        # From pageable memory the copy is safe without waiting; `real` is never pinned.
        real = real.to(tokens.device, non_blocking=real.is_cpu and tokens.is_cuda)
        if self.pool == "cls":
            real = real & (real.cumsum(1) == 1)  # the first real token, wherever the padding is
        counts = real.sum(1, keepdim=True)
        means = torch.where(real[..., None], tokens, 0).sum(1) / counts.clamp(min=1)
        if empty_rows:
            warnings.warn(
                "Some rows of the mask are all padding, and are left out. The mask must be 1 for real tokens: "
                "invert one that marks the padding, as src_key_padding_mask does.",
                stacklevel=2,
            )
            return means[counts[:, 0] > 0]
        return means

    def _cannot_pool(self, features: Tensor) -> str:
        shape = tuple(features.shape)
        if callable(self.pool):
            return f"The pool= callable must return (batch, width), or tokens if reg() gets a mask, but gave {shape}."
        if self.pool == "cls":
            return f'pool="cls" needs (batch, tokens, width), but got {shape}. For maps pass pool="mean".'
        first = '"mean"' if features.dim() > 3 else "lambda maps: maps.mean(2)"
        return (
            f"Cannot tell which axis of {shape} holds the features. Pass pool={first} if it is the second, "
            'pool="channels_last" if it is the last, pool="flatten", or a callable.'
        )
