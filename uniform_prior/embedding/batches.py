"""One batch: its inputs, its labels, and how a model is called with it."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from uniform_prior._support.labels import held_labels
from uniform_prior._support.peft import without_peft
from uniform_prior.features.hosts import transformers
from uniform_prior.features.hosts.sentence_transformers import is_sentence_model, text_column
from uniform_prior.features.sequences import Sequences
from uniform_prior.images.decoding import is_pil_image

IMAGE_KEYS = ("pixel_values", "image", "images", "img")
LABEL_KEYS = ("labels", "label", "label_ids", "target", "targets")


def inputs_and_labels(entry: Any, *, single: bool = False) -> tuple[Any, Any]:
    """Of a batch, or of a `single` input."""
    inputs, labels = entry, None
    if isinstance(entry, tuple | list) and entry and (single or not isinstance(entry[0], str)):
        inputs, labels = (*entry, None)[:2]
        shape = getattr(inputs, "shape", ())
        if len(entry) > 2 or (len(shape) > (not single) and getattr(labels, "shape", None) == shape):
            found = f"has {len(entry)} parts" if len(entry) > 2 else "has two parts of the same shape"
            raise ValueError(
                f"A batch {found}, so it is not clear which are the inputs, their mask and the labels. Give pairs, as "
                'in ((b[0], b[1]) for b in loader), or dicts, as in {"input_ids": ids, "attention_mask": mask, '
                '"labels": y}.'
            )
    if isinstance(inputs, Mapping):
        if labels is None:
            labels = next((inputs[key] for key in LABEL_KEYS if key in inputs), None)
        raw = IMAGE_KEYS[1:] if "pixel_values" in inputs else ()  # a processor adds its result beside the image
        inputs = {key: value for key, value in inputs.items() if key not in (*LABEL_KEYS, *raw)}
    return inputs, labels


@dataclass(frozen=True)
class Batch:
    inputs: Any  # a tensor, a dict, or a list of what a SentenceTransformer encodes
    labels: Any = None
    texts_a_pass: int = 1

    @classmethod
    def read(cls, inputs: Any, labels: Any, model: nn.Module) -> "Batch":
        if is_sentence_model(model):
            inputs = text_column(inputs) if isinstance(inputs, dict) else inputs
            inputs = inputs if isinstance(inputs, dict) else list(inputs)
        if isinstance(inputs, dict) and transformers.are_token_labels(labels, inputs, without_peft(model)):
            labels = None
        batch = cls(inputs, None if labels is None else held_labels(labels))  # a copy: a loader may reuse its buffer
        if is_sentence_model(model) and batch.has_texts:
            if others := [text for text in inputs if not isinstance(text, str) and not is_pil_image(text)]:
                raise TypeError(f"Texts must be strings, but one is {others[0]!r:.60}. Leave out the missing ones.")
        elif not batch._tensors:
            raise TypeError(
                f"This model needs tensors, but a batch holds {inputs!r:.60}. Open image files with ImageFiles(paths), "
                'and tokenize texts with return_tensors="pt": only a SentenceTransformer takes them as they are. In a '
                'loader, a Hugging Face dataset needs with_format("torch").'
            )
        return batch

    @property
    def has_texts(self) -> bool:
        return isinstance(self.inputs, list)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.has_texts else self._tensors[0].device

    @property
    def sizes(self) -> list[int]:
        """How many inputs it may hold: a packed row has several, and there may be more images than texts."""
        sequences = Sequences.read(self.inputs) if isinstance(self.inputs, dict) else None
        starts = sequences.packed_starts(sequences.shape) if sequences and sequences.shape else None
        if starts is not None:
            return [int(starts.sum())]
        return [len(self.inputs)] if self.has_texts else [len(tensor) for tensor in self._tensors]

    @property
    def _tensors(self) -> list[Tensor]:
        values = self.inputs.values() if isinstance(self.inputs, dict) else [self.inputs]
        return [value for value in values if isinstance(value, Tensor) and value.dim()]

    def sequences(self, model: nn.Module, mask_name: str) -> Sequences | None:
        """None where the batch says nothing about its tokens."""
        named = self.inputs if isinstance(self.inputs, dict) else {"input_ids": self.inputs}
        sequences = Sequences.for_model(named, model, mask_name)
        return None if sequences.shape is None and sequences.mask is None else sequences

    def run(self, model: nn.Module, layer: nn.Module | None) -> Any:
        """The output of the model, or of the half that the batch is for, on inputs in its device and precision."""
        like = next((tensor for tensor in model.parameters() if tensor.is_floating_point()), None)
        inputs, inner = _beside(self.inputs, like), without_peft(model)
        if transformers.is_transformers_model(inner):
            return transformers.run(model, _with_named_images(inputs), layer)
        if isinstance(inputs, Tensor) or is_sentence_model(model):
            return model(inputs)
        parameters = inspect.signature(inner.forward).parameters
        first = next(iter(parameters.values()))
        if first.name in inputs or first.default is not first.empty or first.kind is not first.POSITIONAL_OR_KEYWORD:
            return model(**transformers.arguments_for(inner.forward, inputs))
        candidates = _unnamed_inputs(inputs)
        if len(candidates) == 1 and (first.name != "batch" or len(self._tensors) == 1):
            return model(candidates[0])
        try:
            return model(inputs)
        except (TypeError, AttributeError) as error:
            raise TypeError(
                f"A batch holds {list(inputs)}, but not the model's argument {first.name!r}, and the model failed on "
                f"the whole dict. Name the input {first.name!r}, or pass (inputs, labels) pairs."
            ) from error


def _unnamed_inputs(inputs: dict[str, Any]) -> list[Tensor]:
    """What could be a model's one input: the images, or else what has more than a number a row, unlike an index."""
    tensors = {key: value for key, value in inputs.items() if isinstance(value, Tensor)}
    images = [tensors[key] for key in IMAGE_KEYS if key in tensors]
    return images[:1] or [tensor for tensor in tensors.values() if tensor.dim() > 1] or list(tensors.values())


def _with_named_images(inputs: Any) -> Any:
    """Transformers calls them `pixel_values`."""
    if isinstance(inputs, Tensor):
        return {"pixel_values": inputs} if inputs.dim() == 4 else inputs
    key = next((key for key in IMAGE_KEYS if isinstance(inputs.get(key), Tensor)), None)
    return {"pixel_values" if name == key else name: value for name, value in inputs.items()}


def _beside(value: Any, like: Tensor | None) -> Any:
    if isinstance(value, dict):
        return {key: _beside(part, like) for key, part in value.items()}
    if like is None or not isinstance(value, Tensor):
        return value
    return value.to(like.device, like.dtype if value.is_floating_point() else value.dtype)
