"""Class folders: `<class>/<image>`, under any enclosing folders, one of which may name the split."""

import re
from pathlib import PurePosixPath

from ..errors import DataError
from ..files import ARCHIVE, File, Files
from ..samples import Sample

IMAGE = r"[^/]*\.(jpe?g|jfif|png|bmp|gif|tiff?|webp|ppm|pgm)"
_SPLIT = re.compile(r"(?:^|[^a-z])(?:meta)?(train|val|test)(?:ing|id|idation)?$")


def split_named_in(name: str) -> str | None:
    found = _SPLIT.search(ARCHIVE.sub("", name).lower())
    return found[1] if found else None


def read_class_folders(files: Files) -> list[Sample]:
    images = files.named(IMAGE)
    homes = {file.seen_as.parent for file in images}
    above = {parent for home in homes for parent in home.parents}
    # An image beside the class folders, such as a preview, belongs to no class.
    images = [file for file in images if file.seen_as.parent not in above]
    if len(homes - above) < 2:
        return []
    depth = min(len(root.parts) for root in files.roots) - 1
    described = _describe({home: home.parts[depth:] for home in homes - above})
    images.sort(key=lambda file: (described[file.seen_as.parent][0], file.seen_as.stem))
    _refuse_doubles(images, described)
    return [file.sample(*described[file.seen_as.parent]) for file in images]


def _describe(homes: dict[PurePosixPath, tuple[str, ...]]) -> dict[PurePosixPath, tuple[str, str | None]]:
    """Each folder's class and split. A name that repeats in a split, like Omniglot's, takes its parent's too."""
    splits = {home: next(filter(None, map(split_named_in, parts[-2::-1])), None) for home, parts in homes.items()}
    if len(set(splits.values())) == 1:  # a folder around everything says nothing about splits
        splits = dict.fromkeys(homes)
    repeats = len({(home.name, splits[home]) for home in homes}) < len(homes)
    return {home: (f"{home.parent.name}/{home.name}" if repeats else home.name, splits[home]) for home in homes}


def _refuse_doubles(images: list[File], described: dict[PurePosixPath, tuple[str, str | None]]) -> None:
    seen: dict[tuple[str | None, ...], File] = {}
    for file in images:
        first = seen.setdefault((*described[file.seen_as.parent], file.seen_as.name), file)
        if first is not file:
            raise DataError(f"{first} and {file} look like two copies of the same data. Give the path of one copy.")
