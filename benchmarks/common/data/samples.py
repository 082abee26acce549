"""The form in which every reader hands over its images, before any is decoded."""

from __future__ import annotations

import io
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image, ImageOps

from uniform_prior.tasks import open_image

from .errors import DataError, reading

Content = Path | bytes | np.ndarray
Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class Sample:
    class_name: str
    split: str | None  # as the layout gives it, if it does
    where: str  # for error messages
    content: Callable[[], Content]
    invert: bool = False

    def pixels(self, size: tuple[int, int], channels: int) -> np.ndarray:
        """The image as uint8 (C, H, W): scaled to cover `size`, then cropped about its centre."""
        with reading(f"the image {self.where}"):
            image = _open(self.content(), self.where, channels)
            if self.invert:
                image = ImageOps.invert(image)
            if image.size != size[::-1]:
                image = ImageOps.fit(image, size[::-1], Image.Resampling.BILINEAR)
            return np.asarray(image).reshape(*size, channels).transpose(2, 0, 1)


def _open(content: Content, where: str, channels: int) -> Image.Image:
    if isinstance(content, np.ndarray):
        return Image.fromarray(content).convert("L" if channels == 1 else "RGB")
    stream = io.BytesIO(content if isinstance(content, bytes) else content.read_bytes())
    stream.name = where  # an error names the file as the user sees it, and not where it was unpacked
    try:
        return open_image(stream, channels=channels)
    except ValueError as error:
        raise DataError(str(error)) from error


def normalized(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems do not. Bytes outside UTF-8 become escapes."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def evenly(items: list[Item], most: int) -> list[Item]:
    """At most `most` items, from along the whole list: neighbours are often frames of one scene."""
    return items if len(items) <= most else [items[index * len(items) // most] for index in range(most)]


def from_arrays(
    images: np.ndarray, labels: Iterable[int], names: Sequence[str], split: str | None, where: object
) -> list[Sample]:
    """Samples of a uint8 array (N, H, W) or (N, H, W, C), whose labels index `names`."""
    if images.ndim == 4 and images.shape[-1] == 1:
        images = images[..., 0]
    if images.dtype != np.uint8 or not (images.ndim == 3 or (images.ndim == 4 and images.shape[-1] == 3)):
        raise DataError(
            f"{where} holds {images.dtype} images of shape {images.shape}. Expected uint8 (N, H, W) or (N, H, W, 3)."
        )
    indices = np.asarray(labels).ravel()
    if len(indices) != len(images):
        raise DataError(f"{where} has {len(images):,} images but {len(indices):,} labels. Replace it.")
    if not np.isin(indices, np.arange(len(names))).all():
        raise DataError(f"{where} has labels outside 0 to {len(names) - 1}. Is it another data set?")
    return [
        Sample(normalized(names[label]), split, f"{row} of {where}", partial(images.__getitem__, row))
        for row, label in enumerate(indices.astype(int).tolist())
    ]
