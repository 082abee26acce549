"""A flat view of the files of one copy of a data set, packed or not."""

from __future__ import annotations

import os
import re
import shutil
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

from .errors import DataError, reading
from .samples import Sample, normalized

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)


def is_junk(name: str) -> bool:
    return name.startswith(".") or name.lower() in {"__macosx", "thumbs.db", "desktop.ini", "@eadir"}


@dataclass(frozen=True)
class File:
    path: Path  # where its bytes are
    seen_as: PurePosixPath  # where the user sees it: an archive counts as a folder

    def __str__(self) -> str:
        return str(self.seen_as)

    def sample(self, class_name: str, split: str | None = None) -> Sample:
        return Sample(class_name, split, str(self), lambda: self.path)


@dataclass(frozen=True)
class Files:
    roots: tuple[Path, ...]
    all: tuple[File, ...]

    def __str__(self) -> str:
        return ", ".join(map(str, self.roots))

    @classmethod
    def under(cls, roots: Iterable[Path]) -> Files:
        roots = tuple(roots)
        found = (File(path, PurePosixPath(normalized(path.as_posix()))) for root in roots for path in _walk(root))
        return cls(roots, _sorted(found))

    def named(self, pattern: str) -> list[File]:
        """The files whose path ends in a match of `pattern`, in any letter case."""
        ending = re.compile(f"(^|/)({pattern})$", re.IGNORECASE)
        return [file for file in self.all if ending.search(str(file))]

    def need(self, pattern: str, description: str) -> File:
        found = self.named(pattern)
        if not found:
            raise DataError(f"The data in {self} are incomplete: {description} is missing. Put it with the rest.")
        return found[0]

    def unpacked(self, scratch: Path) -> Files:
        """These files, with each archive replaced by its contents, which are written under `scratch`."""
        files: dict[PurePosixPath, File] = {}
        for number, file in enumerate(self.all):
            if not ARCHIVE.search(file.path.name):
                files[file.seen_as] = file
                continue
            with reading(file):
                for index, (name, stream) in enumerate(_members(file)):
                    # The name on disk is ours, so no member can choose where it is written.
                    path = scratch / f"{number}-{index}"
                    with path.open("wb") as out:
                        shutil.copyfileobj(stream, out)
                    files[file.seen_as / name] = File(path, file.seen_as / name)
        return Files(self.roots, _sorted(files.values()))


def _sorted(files: Iterable[File]) -> tuple[File, ...]:
    return tuple(sorted(files, key=str))


def _walk(path: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    real = os.path.realpath(path)
    if real in above:  # a link back to one of its own parents
        return
    with reading(path):
        entries = [entry for entry in os.scandir(path) if not is_junk(entry.name)]
    for entry in entries:
        if entry.is_dir():
            yield from _walk(Path(entry.path), above | {real})
        else:
            yield Path(entry.path)


def _members(archive: File) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    for raw_name, stream in _zip_members(archive.path) if _is_zip(archive) else _tar_members(archive.path):
        name = PurePosixPath(normalized(raw_name).replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts:
            raise DataError(f"{archive} holds {raw_name!r}, which points outside the archive. Use another copy.")
        if not any(map(is_junk, name.parts)):
            yield name, stream


def _is_zip(archive: File) -> bool:
    return archive.seen_as.suffix.lower() == ".zip"


def _zip_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                with archive.open(member) as stream:
                    yield member.filename, stream


def _tar_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(path) as archive:
        for member in archive:
            if stream := archive.extractfile(member):
                yield member.name, stream
