"""Turning whatever holds a user's inputs into batches, whether it yields them one by one or already batched."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from functools import cache
from itertools import chain, groupby, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate

from uniform_prior._support.labels import joined_labels
from uniform_prior._support.progress import with_progress
from uniform_prior.embedding.batches import IMAGE_KEYS, LABEL_KEYS, Batch, inputs_and_labels
from uniform_prior.features.hosts.sentence_transformers import is_sentence_model
from uniform_prior.features.hosts.transformers import DIMENSIONS_OF_ONE_INPUT
from uniform_prior.images.decoding import is_pil_image
from uniform_prior.images.preparation import Preparation, with_files_changed

_INPUTS_A_BATCH = 32
_TEXTS_SORTED_TOGETHER = 8192


def batches_of(data: Any, model: nn.Module, progress: bool) -> Iterator[Batch]:
    preparation = cache(lambda: Preparation.of(model))  # only when it is needed, since it may load a processor
    data = with_files_changed(data, lambda files: preparation().inputs_from(files))

    def prepared(value: Any) -> Any:
        if is_pil_image(value):
            return value if is_sentence_model(model) else preparation().from_pil(value)
        value = _as_tensor(value)
        is_image = isinstance(value, Tensor) and value.dtype == torch.uint8 and value.shape[-3:-2] in ((1,), (3,))
        return preparation().normalised(value / 255) if is_image and preparation().normalise else value

    entries, singly = _entries(data, model)
    stream = iter(with_progress(entries, "embed", "item", shown=progress))
    head = list(islice(stream, 1))
    stream = chain(head, stream)
    may_be_uncollated = head and getattr(data, "collate_fn", None) is not default_collate
    if singly or (may_be_uncollated and _is_one_input(head[0], model)):
        pairs = _stacked(stream, _INPUTS_A_BATCH, prepared)
    elif may_be_uncollated and _is_list_of_inputs(head[0], model):
        pairs = _stacked(chain.from_iterable(stream), len(head[0]), prepared)
    else:
        pairs = ((_mapped(inputs, prepared), labels) for inputs, labels in map(inputs_and_labels, stream))
    batches = (Batch.read(inputs, labels, model) for inputs, labels in pairs)
    return _with_texts_joined(batch for batch in batches if any(batch.sizes))


def _entries(data: Any, model: nn.Module) -> tuple[Iterable[Any], bool]:
    """What to iterate over, and whether its type says that each entry is one input."""
    iterable, sized = isinstance(data, Iterable), isinstance(data, Sized)
    is_pair = isinstance(data, tuple) and len(data) == 2 and getattr(data[0], "ndim", 0) > getattr(data[1], "ndim", 1)
    if isinstance(data, str | Mapping) or not (iterable or sized) or is_pair or _is_one_tensor(data, model):
        raise TypeError(
            f"batches must be a loader, a dataset or a list, but is one {type(data).__name__}. For a single batch or "
            "input, pass [it]. For a folder of images, pass ImageFiles(folder)."
        )
    if hasattr(data, "to_pylist"):  # Arrow
        return data.to_pylist(), True
    if hasattr(data, "columns"):  # a data frame, which would iterate over its columns
        return _rows_of(data), True
    if not iterable:  # a map-style dataset
        return DataLoader(data, batch_size=None, collate_fn=lambda item: item), True
    pairs_of_texts = isinstance(data, list) and all(type(row) is list and _are_texts(row, 2) for row in data)
    if pairs_of_texts and len({row[1] for row in data}) < len(data):
        raise ValueError(
            "Each entry is a list of two strings, which could be a text and its label, or a batch of two texts. "
            "Pass (text, label) tuples, or one flat list of texts."
        )
    return data, hasattr(data, "shape")


def _rows_of(frame: Any) -> list[Any]:
    """A dict a row. In a table of numbers, the columns beside the labels make one vector."""
    columns = {name: list(frame[name]) for name in frame.columns}
    inputs = [column for name, column in columns.items() if name not in LABEL_KEYS]
    if all(isinstance(value, numbers.Number) for column in inputs for value in column):
        labels = {name: column for name, column in columns.items() if name in LABEL_KEYS}
        columns = {"row": [list(map(float, row)) for row in zip(*inputs, strict=True)]} | labels
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _is_one_input(entry: Any, model: nn.Module) -> bool:
    if isinstance(entry, list | tuple) and all(isinstance(part, str) for part in entry):
        return isinstance(entry, tuple) and len(entry) == 2  # a text and its label
    if isinstance(entry, list | tuple) and len(entry) > 1 and entry[1] is not None:
        return _is_scalar(entry[1])
    inputs, labels = inputs_and_labels(entry)
    if _is_scalar(labels):
        return True
    if isinstance(inputs, Mapping) and inputs:
        key = next(key for key in (*DIMENSIONS_OF_ONE_INPUT, *IMAGE_KEYS, "text", *inputs) if key in inputs)
        if key in DIMENSIONS_OF_ONE_INPUT and "offsets" not in inputs:  # nn.EmbeddingBag takes a batch as one row
            return getattr(_as_tensor(inputs[key]), "ndim", None) == DIMENSIONS_OF_ONE_INPUT[key]
        inputs = inputs[key]
    return isinstance(inputs, str) or is_pil_image(inputs) or (labels is None and _is_one_tensor(inputs, model))


def _is_list_of_inputs(entry: Any, model: nn.Module) -> bool:
    """As from `collate_fn=list`."""
    if not isinstance(entry, list | tuple) or not entry or (len(entry) == 2 and _are_texts(entry[0], 2)):
        return False  # the last is a batch of two texts, with their labels
    return all(_is_one_input(part, model) for part in entry)


def _is_one_tensor(value: Any, model: nn.Module) -> bool:
    """Whether it lacks the batch axis, judged by what the model's first layer takes."""
    if not hasattr(value, "shape") or "float" not in str(getattr(value, "dtype", "")):
        return False
    shape = torch.Size(value.shape)
    convolution = next((part for part in model.modules() if isinstance(part, nn.Conv2d | nn.Conv3d)), None)
    if convolution is not None:
        return len(shape) == len(convolution.kernel_size) + 1 and shape[0] == convolution.in_channels
    is_image = len(shape) == 3 and shape[0] in (1, 3)
    first = next((part for part in model.modules() if any(each.dim() > 1 for each in part.parameters(False))), None)
    if isinstance(first, nn.Linear):
        return shape.numel() == first.in_features and (is_image or shape[:1] != (1,))
    return len(shape) == 1 or (is_image and first is None)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str | numbers.Number) or getattr(value, "ndim", None) == 0


def _are_texts(value: Any, count: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == count and all(isinstance(part, str) for part in value)


def _stacked(items: Iterable[Any], size: int, prepared: Callable[[Any], Any]) -> Iterator[tuple[Any, Any]]:
    """Only neighbours of one shape share a batch, so nothing is padded."""
    pairs = (_one_input(item, prepared) for item in items)
    for _, alike in groupby(pairs, lambda pair: _mapped(pair[0], lambda value: getattr(value, "shape", None))):
        while chunk := list(islice(alike, size)):
            inputs, labels = [row for row, _ in chunk], [label for _, held in chunk for label in held]
            is_dict = isinstance(inputs[0], dict)
            batch = {key: _column([row[key] for row in inputs]) for key in inputs[0]} if is_dict else _column(inputs)
            yield batch, _column(labels) if labels else None


def _one_input(item: Any, prepared: Callable[[Any], Any]) -> tuple[Any, list[Any]]:
    """The input, and a list of its label. That is empty if the item has no place for one, and None may be in it."""
    item = item.tolist() if getattr(getattr(item, "dtype", None), "kind", "") in ("O", "U") else _as_tensor(item)
    inputs, label = inputs_and_labels(item, single=True)
    inputs = _mapped(inputs, lambda value: _as_tensor(prepared(value), scalars=True))
    for key, dimensions in DIMENSIONS_OF_ONE_INPUT.items() if isinstance(inputs, dict) else ():
        if getattr(inputs.get(key), "shape", ())[:-dimensions] == (1,):  # a processor returns a batch of one
            inputs[key] = inputs[key][0]
    is_pair = isinstance(item, tuple | list) and len(item) == 2
    has_label = label is not None or is_pair or (isinstance(item, Mapping) and any(key in item for key in LABEL_KEYS))
    return inputs, [_as_tensor(label)] if has_label else []


def _mapped(inputs: Any, function: Callable[[Any], Any]) -> Any:
    def applied(value: Any) -> Any:
        is_pil_batch = isinstance(value, list | tuple) and value and all(map(is_pil_image, value))
        return _column([function(image) for image in value]) if is_pil_batch else function(value)

    return {key: applied(value) for key, value in inputs.items()} if isinstance(inputs, Mapping) else applied(inputs)


def _column(values: Any) -> Any:
    alike = all(isinstance(value, Tensor) and value.shape == values[0].shape for value in values)
    return torch.stack(list(values)) if alike else list(values)


def _as_tensor(value: Any, *, scalars: bool = False) -> Any:
    """Arrays, and lists of numbers to any depth. All else comes back as it is."""
    if getattr(getattr(value, "dtype", None), "kind", "O") in "fiub":
        return torch.tensor(value.copy(), device="cpu")  # torch cannot read a flipped array
    innermost = value
    while isinstance(innermost, list) and innermost:
        innermost = innermost[0]
    if isinstance(innermost, int | float) and (scalars or innermost is not value):
        try:
            return torch.tensor(value, device="cpu")
        except (TypeError, ValueError):  # ragged, or mixed with other things
            pass
    return value


def _with_texts_joined(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Many texts are sorted by length together, so that few tokens are padding."""
    for (are_texts, labelled), alike in groupby(batches, lambda batch: (batch.has_texts, batch.labels is not None)):
        for first in alike:
            if not are_texts:
                yield first
                continue
            size = len(first.inputs)
            joined = [first, *islice(alike, _TEXTS_SORTED_TOGETHER // size)]  # noqa: B031
            labels = joined_labels([batch.labels for batch in joined]) if labelled else None
            yield Batch([text for batch in joined for text in batch.inputs], labels, texts_a_pass=size)
