"""The members of zip and tar archives, as streams."""

import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO

from .samples import normalized

ARCHIVE = re.compile(r"\.(zip|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_UTF8_FLAG = 0x800


def members(path: Path) -> Iterator[tuple[PurePosixPath, IO[bytes]]]:
    with path.open("rb") as stream:
        is_zip = stream.read(4) == b"PK\x03\x04"
    for stored_name, content in _zip_members(path) if is_zip else _tar_members(path):
        name = PurePosixPath(normalized(stored_name.replace("\\", "/")))
        if name.is_absolute() or ".." in name.parts:
            raise ValueError(f"its member {stored_name!r} points outside the archive")
        yield name, content


def _zip_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            name = member.filename
            if not member.flag_bits & _UTF8_FLAG:
                with suppress(UnicodeError):  # macOS writes UTF-8 names without saying so
                    name = name.encode("cp437").decode()
            if not name.endswith(("/", "\\")):
                with archive.open(member) as content:
                    yield name, content


def _tar_members(path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    with tarfile.open(path) as archive:
        for member in archive:
            if content := archive.extractfile(member):  # a link resolves within the archive, or fails
                yield member.name, content
        # tarfile takes a cut between members, or a damaged header, for the end. The real end is all zeros.
        stream = archive.fileobj
        if stream.tell() < archive.offset + tarfile.BLOCKSIZE or stream.read(1 << 20).strip(b"\0"):
            raise ValueError("it is cut short or damaged")
