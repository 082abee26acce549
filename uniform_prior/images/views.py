"""The augmentation that a set of images gets, and a picture of it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from uniform_prior._support.argument_types import Images
from uniform_prior._support.global_random import seeded_globals
from uniform_prior._support.randomness import generator_from
from uniform_prior.images.augmentation import Augment, Augmentation, augmented_copy, check_augment, refuse_channels_last
from uniform_prior.images.decoding import pillow
from uniform_prior.images.line_art import are_strokes
from uniform_prior.images.reading import ImageSource

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_INSPECTED, _FEWEST_INSPECTED, _BYTES_INSPECTED = 256, 32, 2**26
_COLUMNS, _VIEWS, _CELL, _GAP = 12, 5, 84, 4


def sample_of(source: ImageSource) -> Tensor:
    """The same few images whatever the seed, on the CPU."""
    if not len(source):
        raise ValueError("The dataset holds no images. Check what made it.")
    generator = generator_from("inspected")
    fitting = _BYTES_INSPECTED // source.read([0], generator_from("first")).nbytes
    count = min(len(source), _MOST_INSPECTED, max(fitting, _FEWEST_INSPECTED))
    sample = source.read(source.choose(count, generator), generator)
    if sample.dim() != 4:
        raise ValueError(
            f"Each image must be (channels, height, width), but these are {tuple(sample.shape[1:])}. "
            "Give grey images a channel axis, as in images[:, None]."
        )
    refuse_channels_last(sample)
    return sample.to("cpu", torch.float32)


def augment_for(sample: Tensor, augment: Augment | None) -> Augment:
    if augment is None:
        return Augmentation.for_strokes() if are_strokes(sample) else Augmentation.for_photos()
    check_augment(augment)
    return augment


def show_views(images: Images, *, augment: Augment | None = None) -> Image:
    """Draws the augmented views on which `train_encoder` would train, so that you can check them by eye.

    It returns a PIL picture, with up to 12 images on top and five views of each below. Every view should still belong
    to its image's class. If not, pass another `augment` to both functions.

    Args:
        images: As for `train_encoder`.
        augment: From a batch of images to views of them. The default is the preset that `train_encoder` would choose.

    Examples:
        >>> import torch
        >>> from uniform_prior.tasks import Augmentation, show_views
        >>> picture = show_views(torch.rand(4, 3, 28, 28), augment=Augmentation(rotation=30))
        >>> picture.save("views.png")  # a notebook shows it by itself
        >>> picture.size  # 4 columns and 6 rows
        (352, 528)
    """
    sample = sample_of(ImageSource(images))
    augment, originals = augment_for(sample, augment), sample[:_COLUMNS]
    with seeded_globals(0):
        rows = [originals, *(augmented_copy(augment, originals).to(originals) for _ in range(_VIEWS))]
    low, high = sample.min().clamp(max=0), sample.max().clamp(min=1)  # normalised images too
    cells = ((torch.cat(rows) - low) / (high - low)).clamp(0, 1)
    if cells.shape[1] != 3:
        cells = cells.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    shape = [max(1, round(side * _CELL / math.sqrt(cells[0, 0].numel()))) for side in cells.shape[2:]]
    cells = F.pad(F.interpolate(cells, shape, mode="nearest-exact"), [_GAP // 2] * 4, value=0.5)
    sheet = cells.unflatten(0, (len(rows), -1)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    pixels = bytes((255 * sheet).round().byte().flatten().tolist())
    return pillow("Image").frombytes("RGB", (sheet.shape[1], sheet.shape[0]), pixels)
