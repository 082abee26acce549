"""Finds a set's files in a folder that may hold many sets."""

import re
from pathlib import Path

from .files import ARCHIVE, is_junk

_WRAPPERS = {"data", "dataset", "datasets", "raw"}
_LOOKALIKES = re.compile(r"fashion|kuzushiji|[ekq]mnist")  # their files have the same names as MNIST's
_DEPTH = 3


def plain_name(path: Path) -> str:
    """A name without its case, punctuation and archive suffix: `CUB_200_2011.tgz` gives `cub2002011`."""
    return re.sub(r"[^a-z0-9]", "", ARCHIVE.sub("", path.name).lower())


def locate(root: Path, patterns: tuple[str, ...]) -> list[Path]:
    """The files and folders that make up one copy. Each pattern describes a copy, the preferred one first."""
    folders = [root] if root.is_dir() else []
    for _ in range(_DEPTH):
        listings = [sorted(entry for entry in folder.iterdir() if not is_junk(entry.name)) for folder in folders]
        for pattern in patterns:
            for entries in listings:
                if found := [entry for entry in entries if re.fullmatch(pattern, plain_name(entry))]:
                    return _without_doubles(found)
        if any(re.fullmatch(pattern, plain_name(root)) for pattern in patterns):
            return [root] if root.is_file() or listings[0] else []
        folders = [entry for entries in listings for entry in entries if _encloses(entry, entries)]
    return []


def _encloses(entry: Path, siblings: list[Path]) -> bool:
    name = plain_name(entry)
    return entry.is_dir() and (len(siblings) == 1 or name in _WRAPPERS) and not _LOOKALIKES.search(name)


def _without_doubles(found: list[Path]) -> list[Path]:
    """Drop an archive that lies beside its unpacked folder."""
    unpacked = {plain_name(entry) for entry in found if entry.is_dir()}
    return [entry for entry in found if entry.is_dir() or plain_name(entry) not in unpacked]
