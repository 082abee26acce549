"""From a name or a path to decoded splits: locate, read, split, cache."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from . import splits
from .cache import Plan, cached
from .catalog import CATALOG, Known, Reader
from .errors import DataError, DataMissing
from .files import Files
from .imageset import Data
from .labels import describe
from .locate import locate
from .readers.folders import read_class_folders
from .readers.npz import read_npz
from .samples import Sample

NAMES = tuple(CATALOG)
Size = int | tuple[int, int]


def load(
    name: str, root: str | os.PathLike[str] | None, *, size: Size | None = None, channels: int | None = None
) -> Data:
    """The set `name`, from `root`: a folder of data sets, or this set's own folder or file.

    Images are scaled to cover `size`, a side or (height, width), and cropped about their centre. `size` and `channels`
    default to the set's usual ones. Raises `DataMissing` if the set is absent, and `DataError` if it is damaged.
    """
    if name not in CATALOG:
        raise ValueError(f"Unknown data set {name!r}. Choose from {', '.join(NAMES)}, or use load_collection(path).")
    known = CATALOG[name]
    shape = _shape(known.size if size is None else size, known.channels if channels is None else channels)
    found = locate(Path(root).expanduser().absolute(), known.patterns) if root else []
    if not found:
        raise DataMissing(f"{known.title} is not in {root}.")
    files = Files.under(found)
    return cached(name, files, *shape, partial(_plan_known, known, files))


def load_collection(path: str | os.PathLike[str], *, size: Size = 84, channels: int = 3) -> Data:
    """Any labelled images, in `train`, `val` and `test` splits that have no class in common."""
    shape = _shape(size, channels)
    root = Path(path).expanduser().absolute()
    if not root.exists():
        raise DataMissing(f"{root} does not exist. Give a folder or archive with one folder of images a class.")
    files = Files.under([root])

    def plan(scratch: Path) -> Plan:
        _, samples = _read(files, (read_npz, read_class_folders), scratch)
        label = f"{root.name} ({len(samples):,} images, {len({sample.class_name for sample in samples}):,} classes)"
        return Plan(label, False, _divide(samples, splits.unseen_classes, ("train", "val", "test"), files))

    return cached("collection", files, *shape, plan)


def _shape(size: Size, channels: int) -> tuple[tuple[int, int], int]:
    height, width = (size, size) if isinstance(size, int) else size
    if min(height, width) < 1 or channels not in (1, 3):
        raise ValueError(f"Expected a positive size and 1 or 3 channels, got size={size} and channels={channels}.")
    return (height, width), channels


def _plan_known(known: Known, files: Files, scratch: Path) -> Plan:
    files, samples = _read(files, known.readers, scratch)
    if known.title == "Omniglot":
        samples = [replace(sample, content=partial(lambda s: 255 - s.content(), sample)) for sample in samples]
    return Plan(*describe(known, files, samples), _divide(samples, known.rule, known.splits, files))


def _read(files: Files, readers: Sequence[Reader], scratch: Path) -> tuple[Files, list[Sample]]:
    files = files.unpacked(scratch)
    for reader in readers:
        if samples := reader(files):
            return files, samples
    raise DataError(f"Found no images in a known layout in {files}. docs/data.md lists the layouts.")


def _divide(samples: list[Sample], rule: splits.Rule, names: Sequence[str], files: Files) -> dict[str, list[Sample]]:
    assigned = list(zip(samples, rule(samples), strict=True))
    parts = {name: [sample for sample, split in assigned if split == name] for name in names}
    if empty := [name for name, part in parts.items() if not part]:
        raise DataError(f"The data in {files} are incomplete: there are no {' or '.join(empty)} images.")
    return parts
