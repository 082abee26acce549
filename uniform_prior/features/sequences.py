"""Which tokens belong to which text, in batches that are padded, packed or lengthened by a prompt."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniform_prior._support.peft import prompt_length, without_peft
from uniform_prior.features.hosts.transformers import frame_counter

_DECODER_INPUTS = ("decoder_attention_mask", "decoder_input_ids", "decoder_inputs_embeds", "labels")


class MaskError(ValueError):
    """The mask is at fault, and the features are sound."""


class Sequences(NamedTuple):
    """What a batch says about its tokens, in the terms of Transformers. With nothing set, each row is one text."""

    mask: Any = None  # (batch, tokens), 1 for real tokens
    positions: Tensor | None = None  # (batch, tokens), starting again with each packed text
    text_numbers: Tensor | None = None  # (batch, tokens)
    text_starts: Tensor | None = None  # offsets into one packed row, and its length
    cached: bool = False  # the mask also covers earlier tokens, which the layer does not return
    virtual_tokens: int = 0  # a learned prompt that the model may put in front
    count_frames: Callable[[Any], Any] | None = (
        None  # the mask is over audio samples, which the model makes into frames
    )

    @classmethod
    def read(cls, batch: Mapping[str, Any], mask_name: str = "attention_mask") -> "Sequences | None":
        """From a collated batch or a module's keyword arguments. It copies, since hosts change masks in place."""
        if mask_name == "decoder_attention_mask" and all(batch.get(name) is None for name in _DECODER_INPUTS):
            mask_name = "attention_mask"  # BART and its kin then decode the input itself
        prefix = mask_name.removesuffix("attention_mask") if mask_name.startswith("decoder_") else ""
        mask = _copied(batch.get(mask_name))
        positions = _copied(batch.get(prefix + "position_ids"))
        numbers, starts = _copied(batch.get(prefix + "seq_idx")), _copied(batch.get(prefix + "cu_seq_lens_q"))
        if mask is None and positions is None and numbers is None and starts is None:
            return None
        cached = batch.get("past_key_values") is not None or batch.get("cache") is not None  # its name from 5.24 on
        return cls(mask, positions, numbers, starts, cached)

    @classmethod
    def for_model(cls, batch: Mapping[str, Any], model: nn.Module, mask_name: str = "attention_mask") -> "Sequences":
        """From a collated batch, as that model will lay it out."""
        sequences = cls.read(batch, mask_name) or cls()
        mask, ids = sequences.mask, batch.get("input_ids")
        if mask is not None and mask.dim() == 3 and ids is not None and mask.shape == ids.shape:
            mask = mask.flatten(0, 1)  # multiple choice: the model runs each choice as a text
        prompt = prompt_length(model)
        if prompt and mask is None and ids is not None and not mask_name.startswith("decoder_"):
            mask = torch.ones_like(ids)
        return sequences._replace(mask=mask, virtual_tokens=prompt, count_frames=frame_counter(without_peft(model)))

    @property
    def shape(self) -> tuple[int, ...] | None:
        """(batch, tokens), where the batch shows it."""
        fields = (self.mask, self.text_numbers, self.positions)
        shapes = [tuple(field.shape) for field in fields if isinstance(field, Tensor) and field.dim() == 2]
        if not shapes and self.text_starts is not None:
            return 1, int(self.text_starts[-1])
        return shapes[0] if shapes else None

    def split(self, rows: list[int]) -> "list[Sequences]":
        """One for each part of the batch."""
        parts = [
            field.split(rows) if isinstance(field, Tensor) and field.shape[:1] == (sum(rows),) else [field] * len(rows)
            for field in (self.mask, self.positions, self.text_numbers)
        ]
        return [Sequences(*part, *self[3:]) for part in zip(*parts, strict=True)]  # type: ignore[call-arg]

    def fitted_to(self, tokens: Tensor) -> "Sequences":
        """With a mask for the tokens that the layer returns, if the two differ in a known way."""
        if not isinstance(self.mask, Tensor) or self.mask.dim() != 2:
            return self
        added = tokens.shape[1] - self.mask.shape[1]
        if (added > 0 and added == self.virtual_tokens) or (added < 0 and self.cached):
            return self._replace(mask=F.pad(self.mask, (added, 0)))
        if added < 0 and self.count_frames is not None and self.count_frames(self.mask.shape[1]) == tokens.shape[1]:
            frames = self.count_frames((self.mask != 0).sum(1, keepdim=True))
            return self._replace(mask=torch.arange(tokens.shape[1], device=frames.device) < frames)
        return self

    def packed_starts(self, shape: tuple[int, ...]) -> Tensor | None:
        """(batch, tokens): where a text starts. None unless some row holds several."""
        real = self.mask != 0 if _has_shape(self.mask, shape) else None
        # Multimodal rotary models put the positions within the text first of four.
        positions = self.positions[0] if _has_shape(self.positions, (4, *shape)) else self.positions  # type: ignore[index]
        if self.text_starts is not None and shape[0] == 1:
            starts = torch.isin(torch.arange(shape[1], device=self.text_starts.device), self.text_starts)[None]
        elif self.text_numbers is not None and self.text_numbers.shape == shape:
            starts = self.text_numbers.diff(prepend=self.text_numbers[:, :1] - 1) != 0
        elif positions is not None and positions.shape in (shape, (1, shape[1])):
            positions = positions.expand(shape)
            first = positions[:, :1] if real is None else positions.gather(1, real.int().argmax(1, keepdim=True))
            starts = positions == first
        else:
            return None
        starts = starts if real is None else starts & real
        return starts if (starts.sum(1) > 1).any() else None

    def pooled(self, tokens: Tensor, first_only: bool) -> Tensor:
        """One row a text: the mean of its real tokens, or the first of them."""
        real, empty_rows = (None, False) if self.mask is None else _real_tokens(self.mask, tokens)
        if empty_rows:
            warnings.warn(
                "Some sequences of the mask are all padding, and are left out. The mask must be 1 for real tokens: "
                "invert one that marks the padding, as src_key_padding_mask does.",
                stacklevel=2,
            )
        starts = self.packed_starts(tuple(tokens.shape[:2]))
        if starts is not None:
            starts = starts.to(tokens.device)
            return tokens[starts] if first_only else _packed_means(tokens, starts, real)
        if real is None:
            return tokens[:, 0] if first_only else tokens.mean(1)
        if first_only:
            real = real & (real.cumsum(1) == 1)  # the first real token, wherever the padding is
        counts = real.sum(1, keepdim=True)
        means = torch.where(real[..., None], tokens, 0).sum(1) / counts.clamp(min=1)
        return means[counts[:, 0] > 0] if empty_rows else means


def combined(given: object, own: Sequences | None, tokens: Tensor) -> Sequences:
    """What the caller gave, a mask or `Sequences`, together with what the layer itself was told."""
    if isinstance(given, Sequences):
        if given.shape and given.shape != tokens.shape[:2] and given.packed_starts(given.shape) is not None:
            raise MaskError(
                f"The batch packs its texts into {given.shape} tokens, but the layer returns "
                f"{tuple(tokens.shape[:2])}, so they cannot be told apart. Pad the texts instead of packing them."
            )
        return given.fitted_to(tokens)
    if own is None:
        return Sequences(given)
    own = own.fitted_to(tokens)
    fits = _has_shape(own.mask, tokens.shape[:2])
    if given is None:
        if not fits and own.mask is not None and (own.mask.dim() > 2 or not own.mask.all()):
            warnings.warn(
                f"Padding counts: the layer's attention_mask has shape {tuple(own.mask.shape)}, which does not "
                f"describe its {tuple(tokens.shape[:2])} tokens. Pass a mask of that shape as mask=.",
                stacklevel=2,
            )
        return own if fits else own._replace(mask=None)
    if fits and isinstance(given, Tensor) and given.dim() == 2 and len(given) == len(tokens):
        added = tokens.shape[1] - given.shape[1]
        if added > 0 and torch.equal(own.mask != 0, F.pad(given.to(own.mask.device) != 0, (added, 0), value=True)):
            given = F.pad(given, (added, 0))  # the model has put a prompt in front
    return own._replace(mask=given, cached=False).fitted_to(tokens)


def _copied(value: object) -> Tensor | None:
    return value.clone() if isinstance(value, Tensor) else None


def _has_shape(value: object, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.shape == shape


def _real_tokens(mask: object, tokens: Tensor) -> tuple[Tensor, bool]:
    """Where the tokens are real, and whether some row has none."""
    expected = tuple(tokens.shape[:2])
    if not isinstance(mask, Tensor) or mask.shape != expected:
        received = f"has shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
        raise MaskError(
            f"mask must be a tensor of shape (batch, tokens) = {expected}, but {received}. "
            "Where passes differ, give a list with one mask a pass. Where the model adds tokens, such as a learned "
            "prompt, give a mask with 0 in their places."
        )
    real = mask == 1
    # Read together: for a mask on a GPU, this is the one time that the host waits.
    valid, all_rows = torch.stack([(real | (mask == 0)).all() & real.any(), real.any(1).all()]).tolist()
    if not valid:
        raise MaskError("mask must hold 1 for real tokens, at least one, and 0 for padding. Pass the attention_mask.")
    # From pageable memory the copy is safe without waiting; `real` is never pinned.
    return real.to(tokens.device, non_blocking=real.is_cpu and tokens.is_cuda), not all_rows


def _packed_means(tokens: Tensor, starts: Tensor, real: Tensor | None) -> Tensor:
    inside = starts.cumsum(1) > 0
    inside = inside if real is None else inside & real
    texts = (starts.flatten().cumsum(0) - 1)[inside.flatten()]
    counts = texts.bincount()
    return tokens.new_zeros(len(counts), tokens.shape[2]).index_add(0, texts, tokens[inside]) / counts[:, None]
