"""Reading a few images at a time from whatever dataset the user has. Labels are ignored."""

import os
import random
import warnings
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from uniform_prior._support.global_random import seeded_globals
from uniform_prior._support.randomness import draw_seed, generator_from
from uniform_prior.features.rows import first_copies, in_blocks
from uniform_prior.images.decoding import is_pil_image, read_image, stores_colour

_IMAGE_KEYS = ("pixel_values", "image", "img", "x")  # a processor adds the first beside the raw image
_PROBED_FOR_COLOUR = 256


class ImageSource:
    """A tensor of images, a map-style dataset or a torchmeta dataset, as one sequence of images."""

    def __init__(self, dataset: Any) -> None:
        self._items = _as_sequence(dataset)

    def __len__(self) -> int:
        return len(self._items)

    def choose(self, count: int, generator: torch.Generator) -> list[int]:
        """Distinct positions in random order, in memory that does not grow with the dataset."""
        return random.Random(draw_seed(generator)).sample(range(len(self)), count)

    def read(self, positions: Sequence[int], generator: torch.Generator) -> Tensor:
        """The images as floats; `uint8` and PIL images are scaled to [0, 1]."""
        with seeded_globals(draw_seed(generator)):
            if isinstance(self._items, Tensor):
                images = self._items[list(positions)].detach()
            else:
                images = _stack([self._tensor_at(position) for position in positions])
        if images.dim() < 2:
            raise ValueError("The dataset's images are single numbers. In each item, put the image before the label.")
        if not images.is_floating_point():
            return images / 255 if images.dtype == torch.uint8 else images.to(torch.get_default_dtype())
        finite = images.isfinite().reshape(len(images), -1).all(1)
        if not finite.all():
            position = positions[finite.tolist().index(False)]
            raise ValueError(f"Image {position} of the dataset holds NaN or infinity. Fix it or its transform.")
        return images

    def batches(self, positions: Sequence[int], size: int) -> Iterator[Tensor]:
        generator = generator_from("batches")
        return (self.read(positions[start : start + size], generator) for start in range(0, len(positions), size))

    def _tensor_at(self, position: int) -> Tensor:
        image = _image_of(self._items[position])
        if not is_pil_image(image):
            return _as_tensor(image)
        channels = self._pil_channels
        try:
            pixels = read_image(image, channels)
        except (OSError, ValueError) as error:
            name = f", {image.filename}" if getattr(image, "filename", "") else ""
            raise ValueError(f"Cannot read image {position} of the dataset{name} ({error}). Replace it.") from error
        if channels == 1 and stores_colour(image):
            warnings.warn(
                "The dataset's PIL images were taken for grey, but a few are in colour, and are made grey. "
                'To keep their colour, give it a transform that calls image.convert("RGB").',
                stacklevel=1,
            )
        return pixels

    def holds_raw_images(self) -> bool:
        """Whether they are PIL images or bytes, which nobody can have normalised yet."""
        with seeded_globals(0):
            image: Any = _image_of(self._items[0]) if len(self) else None
        in_bytes = str(getattr(image, "dtype", "")).endswith("uint8") and image.shape[:-2] in ((1,), (3,))
        return in_bytes or is_pil_image(image)

    @cached_property
    def _pil_channels(self) -> int:
        """One number for all reads, whichever comes first. A dataset that decodes its items is only sampled."""
        count = len(self) if isinstance(self._items, list | tuple) else min(len(self), _PROBED_FOR_COLOUR)
        with seeded_globals(0):
            images = (_image_of(self._items[index * len(self) // count]) for index in range(count))
            return 3 if any(is_pil_image(image) and stores_colour(image) for image in images) else 1


def count_distinct(images: Tensor) -> int:
    return len(first_copies(in_blocks(images.flatten(1))).unique())


class _AllClasses:
    """The images of a torchmeta `ClassDataset`, class after class, with its class augmentations."""

    def __init__(self, classes: Any) -> None:
        self._classes = classes
        sizes = [len(classes[index]) for index in range(classes.num_classes)]
        self._starts = [0, *accumulate(sizes * (len(classes) // max(len(sizes), 1)))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, position: int) -> Any:
        index = bisect_right(self._starts, position) - 1
        return self._classes[index][position - self._starts[index]]


def _as_sequence(dataset: Any) -> Any:
    if hasattr(dataset, "sample_task"):
        dataset = getattr(dataset, "dataset", None)
        if not hasattr(dataset, "class_augmentations"):
            raise TypeError("This torchmeta dataset has tasks but no classes of images. Pass one such as Omniglot.")
    if hasattr(dataset, "class_augmentations"):
        return _AllClasses(dataset)
    if hasattr(dataset, "iloc"):  # pandas would take a position for a label of its index
        return dataset.to_numpy()
    indexable = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not indexable or isinstance(dataset, IterableDataset | str | bytes | Mapping):
        raise TypeError(
            "dataset must be a tensor of images, a torch Dataset with a length and an index, or a torchmeta dataset, "
            f"but is a {type(dataset).__name__}. For a DataLoader, pass its .dataset; for a folder, ImageFiles(folder)."
        )
    if isinstance(dataset, Tensor) and dataset.dim() < 2:
        raise ValueError(f"A tensor of images must be (images, C, H, W), but has shape {tuple(dataset.shape)}.")
    return dataset


def _image_of(item: Any) -> Any:
    if isinstance(item, tuple | list) and item:
        item = item[0]
    return _processed_entry(item) if isinstance(item, Mapping) else item


def _as_tensor(item: Any) -> Tensor:
    if isinstance(item, Tensor):
        return item.detach()
    if hasattr(item, "dtype") and hasattr(item, "copy"):
        return torch.as_tensor(item.copy())  # a flipped or read-only array cannot be shared
    if isinstance(item, str | os.PathLike):
        raise TypeError(f"The dataset holds paths, such as {item!s:.60}, and not images. Pass ImageFiles(paths).")
    raise TypeError(
        f"The dataset's images must be tensors, arrays or PIL images, but one is a {type(item).__name__}. "
        "Give the dataset a transform that ends in ToTensor()."
    )


def _processed_entry(item: Mapping[Any, Any]) -> Any:
    """Of several images, the one that the model is meant to get: floats before bytes, and those before a PIL image."""
    keys = [key for key in _IMAGE_KEYS if item.get(key) is not None]
    if not keys:
        raise TypeError(f"The dataset's items have the keys {list(item)}. Name the image one of {_IMAGE_KEYS}.")
    if keys[0] == "pixel_values":
        # A processor returns a batch of one, and `datasets` stores arrays as lists.
        pixels = item["pixel_values"]
        if isinstance(pixels, list):
            pixels = pixels[0] if len(pixels) == 1 and hasattr(pixels[0], "shape") else torch.tensor(pixels)
        is_batch = getattr(pixels, "ndim", 0) == 4 and tuple(pixels.shape[:2]) in ((1, 1), (1, 3))
        return pixels[0] if is_batch else pixels
    return min((item[key] for key in keys), key=_rawness)


def _rawness(entry: Any) -> int:
    if getattr(entry, "ndim", 0) >= 2:
        return 0 if "float" in str(entry.dtype) else 1
    return 2 if is_pil_image(entry) else 3  # the last is more likely a label, a position or a path


def _stack(images: list[Tensor]) -> Tensor:
    kinds = {f"{tuple(image.shape)} {image.dtype}" for image in images}
    if len(kinds) > 1:
        raise ValueError(
            f"The dataset's images differ in shape or type: {', '.join(sorted(kinds)[:3])}. "
            "Give it a transform that resizes them and fixes their channels, or use ImageFiles(paths, size)."
        )
    return torch.stack(images)
