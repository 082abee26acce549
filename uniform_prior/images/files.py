"""A dataset of image files, as people have them on disk."""

import operator
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from uniform_prior._support.argument_types import LabelList
from uniform_prior._support.checks import is_count, require
from uniform_prior._support.labels import NO_LABEL, as_labels
from uniform_prior._support.progress import with_progress
from uniform_prior.images.decoding import opened, pillow, read_file, stores_colour
from uniform_prior.images.paths import as_entries, find_class_folders, find_images

_DEFAULT_SIDE = 28


class ImageFiles(Dataset[Any]):
    """A dataset of image files, sorted by path, as float tensors in [0, 1] of shape (channels, height, width).

    Each file is decoded on access. It is turned upright, converted to sRGB, scaled to cover `size` and centre-cropped.
    Transparency is laid over white, or over black for a pure white drawing, and of several frames the first is used.
    It needs Pillow: `pip install 'uniform-prior[images]'`.

    16-bit grey is divided by 65,535, so 12-bit data in a 16-bit file stay dark. Floating-point, signed and 32-bit
    pixels are kept if they lie in [0, 1], and are otherwise stretched to that range with a warning.

    To protect your memory, Pillow refuses images of more than about 179 million pixels, and PNG files with more than
    1 MiB in a colour profile or text. If you trust your files, set `PIL.Image.MAX_IMAGE_PIXELS = None` or raise
    `PIL.PngImagePlugin.MAX_TEXT_CHUNK`.

    Args:
        folder_or_paths: A folder, a file, or an iterable of both. Folders are searched recursively, following links.
        size: The side in pixels, or (height, width). Without one, `embed`, `train_encoder` and `DivergentTaskSampler`
            read the files at the size that their model expects. Where that is not known, and elsewhere, it is 28.
        channels: 1 for grey or 3 for RGB. The default is 1 if every file is stored as grey, and 3 otherwise. Finding
            that out can mean reading every file's header.
        labels: An integer or a string for each given path, in the given order. They are sorted with the files, and the
            items become `(image, label)` pairs. A folder's label goes to all its images. A missing label becomes -1,
            or the empty string among strings.

    Attributes:
        paths: The file of each item.
        size: The (height, width) of the images.
        channels: 1 or 3.
        classes: The name of each label, after `from_class_folders`. Otherwise it is empty.

    Examples:
        >>> from PIL import Image
        >>> from uniform_prior import ImageFiles
        >>> Image.new("RGB", (64, 48), "red").save("apple.png")
        >>> Image.new("RGB", (30, 90), "blue").save("sky.png")
        >>> images = ImageFiles(["sky.png", "apple.png"], size=16, labels=[7, 3])  # or ImageFiles(folder)
        >>> image, label = images[0]
        >>> images.paths[0].name, label, image.shape, image[:, 0, 0]
        ('apple.png', 3, torch.Size([3, 16, 16]), tensor([1., 0., 0.]))
    """

    classes: Sequence[str] = ()
    _size_chosen = True
    _read = staticmethod(read_file)

    def __init__(
        self,
        folder_or_paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        size: int | tuple[int, int] | None = None,
        *,
        channels: int | None = None,
        labels: LabelList | None = None,
    ) -> None:
        self._size_chosen = size is not None
        size = _DEFAULT_SIDE if size is None else size
        sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
        require(len(sides) == 2 and all(map(is_count, sides)), "size", size, "a positive integer or (height, width)")
        require(channels is None or (is_count(channels) and channels in (1, 3)), "channels", channels, "1, 3 or None")
        pillow("Image")  # if it is missing, fail here and not in a worker
        entries = as_entries(folder_or_paths)
        given = None if labels is None else _one_for_each(labels, folder_or_paths, len(entries))
        self._files, positions = zip(*find_images(entries), strict=True)
        if given is not None:
            _require_images_for_each(entries, positions)
        self._labels = None if given is None else [given[position] for position in positions]
        if given is None and not isinstance(folder_or_paths, Set) and any(a > b for a, b in pairwise(positions)):
            warnings.warn(
                "ImageFiles sorts by path, and these paths came in another order, so labels in that order would not "
                "match the images. Pass them as labels=, to have them sorted too. Without labels, pass sorted(paths).",
                stacklevel=2,
            )
        self._directory = os.getcwd()  # relative paths outlive a change of directory
        self.size = int(sides[0]), int(sides[1])
        self.channels = int(channels or self._stored_channels())

    @classmethod
    def from_class_folders(
        cls,
        folder: str | os.PathLike[str],
        size: int | tuple[int, int] | None = None,
        *,
        channels: int | None = None,
        classes: Iterable[str] | None = None,
    ) -> "ImageFiles":
        """Reads labelled images from a folder with one subfolder per class. `images.classes[label]` gives the name.

        Args:
            folder: The names of its subfolders are the classes.
            size: As for `ImageFiles`.
            channels: As for `ImageFiles`.
            classes: All names, in the order of their labels. The default is the folders' sorted names. Pass another
                dataset's `classes` to get the same labels, even if some classes are missing here.
        """
        found = find_class_folders(folder)
        names = found if classes is None else list(classes)
        labels = {name: label for label, name in enumerate(names)}
        require(len(labels) == len(names), "classes", classes, "a list of different names")
        if unknown := [name for name in found if name not in labels]:
            raise ValueError(f"{folder} holds the folder {unknown[0]!r}, which classes lacks. Add it, or move it away.")
        paths = [Path(folder, name) for name in found]
        images = cls(paths, size, channels=channels, labels=[labels[name] for name in found])
        images.classes = names
        return images

    @cached_property
    def paths(self) -> list[Path]:
        """The file of each item, in the items' order."""
        return [Path(file) for file in self._files]

    def __len__(self) -> int:
        """The number of files."""
        return len(self._files)

    def __getitem__(self, index: int) -> Any:
        """Decodes one image. With `labels`, it returns `(image, label)`."""
        if isinstance(index, slice):
            raise TypeError("ImageFiles gives one image at a time. For a part, use Subset(images, range(start, stop)).")
        index = operator.index(index)
        image = self._read(os.path.join(self._directory, self._files[index]), self.size, self.channels)
        return image if self._labels is None else (image, self._labels[index])

    def __repr__(self) -> str:
        return f"ImageFiles({len(self):,} files, size={self.size}, channels={self.channels})"

    def _stored_channels(self) -> int:
        """Every header counts, since a sample could miss the only images in colour."""
        for file in with_progress(self._files, "ImageFiles, looking for colour (channels= skips this)", "file"):
            with suppress(ValueError, OSError), opened(file) as image:  # a bad file is named when it is read
                if stores_colour(image):
                    return 3
        return 1


def _one_for_each(labels: Any, paths: object, count: int) -> list[Any]:
    if isinstance(paths, Set) or isinstance(labels, str | Set | Mapping) or not isinstance(labels, Iterable):
        raise TypeError(
            f"labels and paths must be lists in the same order, but are a {type(labels).__name__} and a "
            f"{type(paths).__name__}. For a dict from path to label, pass list(d) and labels=list(d.values())."
        )
    listed = list(labels)
    if len(listed) != count:
        raise ValueError(
            f"Got {len(listed):,} labels for {count:,} paths. Give one label a path. A folder counts as one path; "
            "ImageFiles(folder).paths lists its images."
        )
    found = as_labels(listed, count)
    missing = "" if any(isinstance(name, str) for name in found.classes) else NO_LABEL  # a loader cannot collate None
    return [missing if number == NO_LABEL else found.classes[number] for number in found.numbers.tolist()]


def _require_images_for_each(entries: list[Any], positions: Iterable[int]) -> None:
    """A class whose folder is empty could never be predicted."""
    used = set(positions)
    for position, entry in enumerate(entries):
        if position not in used and os.path.isdir(os.path.expanduser(entry)):
            raise ValueError(f"The folder {entry} has a label, but no images of its own. Add some, or leave it out.")
