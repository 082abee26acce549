"""Turning a layer's output into (batch, width)."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uniform_prior._support.torch_private import map_tensors
from uniform_prior.features.gradient_cap import capped
from uniform_prior.features.hosts.transformers import EMBEDDING_KEYS
from uniform_prior.features.layout import Layout
from uniform_prior.features.sequences import MaskError, Sequences, combined

__all__ = ["MaskError", "Pool", "Pooling", "Reduced", "tensor_of"]

Pool = str | Callable[[Any], Tensor]
NAMES = ("auto", "mean", "flatten", "cls", "channels_last")
# Of Transformers, and of sentence-transformers, whose modules each add to one dict.
_FEATURE_KEYS = ("last_hidden_state", "sentence_embedding", "token_embeddings")


class _Tokens(NamedTuple):
    """Tokens, with what the layer was told about them."""

    tensor: Tensor
    sequences: Sequences


Reduced = Tensor | _Tokens | str


def tensor_of(reduced: Reduced | None) -> Tensor | None:
    if isinstance(reduced, _Tokens):
        return reduced.tensor
    return reduced if isinstance(reduced, Tensor) else None


def _main_tensor(output: object, own_key: str | None, pool: Pool) -> object:
    """The one tensor that a container stands for, or else the container."""
    if isinstance(output, Mapping):
        projected = [key for key in EMBEDDING_KEYS if key in output and getattr(output[key], "ndim", 0) == 2]
        for key in (own_key, *(projected if pool == "auto" and len(projected) == 1 else ()), *_FEATURE_KEYS):
            if key is not None and key in output:
                return output[key]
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


def _refuse_pooled_packs(features: Tensor, sequences: Sequences) -> None:
    shape = sequences.shape
    starts = sequences.packed_starts(shape) if shape and len(features) == shape[0] else None
    if starts is not None:
        raise MaskError(
            f"The batch packs {int(starts.sum())} texts into {len(features)} sequences, and these features are "
            "already pooled over each. Choose a layer and a pool= that keep the tokens."
        )


@dataclass(frozen=True)
class Pooling:
    """Pools in two stages, because the mask arrives after the forward pass."""

    pool: Pool
    layout: Layout
    caps_gradient: bool = False

    def __post_init__(self) -> None:
        if not callable(self.pool) and self.pool not in NAMES:
            raise ValueError(f"pool must be a callable or one of {NAMES}, but is {self.pool!r}.")

    def reduce(self, output: object, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None) -> Reduced:
        """All that can be done in the forward pass, into tensors that later in-place operations cannot reach.

        It leaves what it cannot pool for `finish` to report, so that the host's forward pass never fails here.
        In place of something that is no tensor it returns the type's name. `args` and `kwargs` are the layer's.
        """
        features = self._reduced_tensor(output)
        if isinstance(features, Tensor) and features.dim() == 3:
            sequences = self._sequences(output, args, kwargs)
            if sequences is not None:
                return _Tokens(features, sequences)
        return features

    def _sequences(self, output: object, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None) -> Sequences | None:
        if isinstance(output, Mapping) and ("attention_mask" in output or "token_embeddings" in output):
            return Sequences.read(output)
        name, position = self.layout.mask_name, self.layout.mask_position
        if name is None or kwargs is None:
            return None
        return Sequences.read({**kwargs, name: args[position]} if 0 <= position < len(args) else kwargs, name)

    def _reduced_tensor(self, output: object) -> Tensor | str:
        if not callable(self.pool):
            output = _main_tensor(output, self.layout.output_key, self.pool)
        if self.caps_gradient and not torch.compiler.is_compiling():
            output = map_tensors(capped, output)
        if callable(self.pool):
            # The callable may save its input for backward, which an in-place ReLU would then spoil.
            output = self.pool(output.clone() if isinstance(output, Tensor) else output)
        if not isinstance(output, Tensor):
            return type(output).__name__
        sound_maps = output.dim() >= 4 and output.is_floating_point() and output.numel() > 0
        if sound_maps and self.pool in ("auto", "mean", "channels_last"):
            axis = self.layout.map_axis(output) if self.pool == "auto" else (1 if self.pool == "mean" else -1)
            if axis is not None:
                space = range(2, output.dim()) if axis == 1 else range(1, output.dim() - 1)
                return _mean_over_space(output, tuple(space))
        return output.clone()

    def finish(self, reduced: Reduced, mask: object = None) -> Tensor:
        """(batch, width) in at least float32, or an error.

        `mask` is a user's mask, which must find tokens, or a batch's `Sequences`, which pooled features may ignore.
        """
        features, own = reduced if isinstance(reduced, _Tokens) else (reduced, None)
        own = None if own is None else own._replace(count_frames=self.layout.count_frames)
        mask = None if isinstance(mask, Sequences) and self.layout.of_images else mask  # it is that of the texts
        features = self._checked(features)
        features = self._unflattened(features, mask) if isinstance(mask, Sequences) else features
        described = mask is not None or own is not None
        if features.dim() == 3 and self.pool != "flatten" and (described or not callable(self.pool)):
            tokens = self._as_tokens(features)
            return combined(mask, own, tokens).pooled(tokens.to(_precise(tokens)), first_only=self.pool == "cls")
        if self.pool == "flatten":
            features = features.flatten(1)
        if features.dim() != 2:
            raise ValueError(self._cannot_pool(features))
        if isinstance(mask, Sequences):
            _refuse_pooled_packs(features, mask)
        elif mask is not None:
            raise MaskError(
                "mask needs tokens of shape (batch, tokens, width), but these features are already pooled to "
                f"{tuple(features.shape)}. Leave out the mask, or choose a layer and a pool= that keep the tokens."
            )
        return features.to(_precise(features))

    def _unflattened(self, features: Tensor, sequences: Sequences) -> Tensor:
        """Some layers, such as OPT's, see a batch as (batch * tokens, width). A pool= callable may mean just that."""
        shape = sequences.shape
        if shape is None or features.shape[:-1] != (math.prod(shape),) or shape[1] == 1 or callable(self.pool):
            return features
        return features.unflatten(0, shape)

    def _checked(self, reduced: Tensor | str) -> Tensor:
        if isinstance(reduced, str):
            raise TypeError(
                f"Expected a tensor of features, but got a {reduced}. "
                "Choose a layer that returns one, or pass a callable that does, such as "
                "pool=lambda output: output[0].mean(1)."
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
