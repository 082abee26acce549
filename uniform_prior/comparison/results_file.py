"""The file in which `compare`, `sweep` and the benchmarks keep their finished runs."""

import codecs
import errno
import json
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from uniform_prior.comparison.runs import as_python


class ResultsFile:
    """A file with one JSON object per line. It is only appended to, so a crash or a full disk costs one line at most.

    Attributes:
        path: The file, as an absolute path.

    Examples:
        >>> from uniform_prior.comparison import ResultsFile
        >>> file = ResultsFile("runs.jsonl")
        >>> file.append({"weight": 0.1, "seed": 0, "accuracy": 71.5})
        >>> file.read()
        {1: {'weight': 0.1, 'seed': 0, 'accuracy': 71.5}}
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().resolve()  # training may change the working directory

    def read(self) -> dict[int, dict[str, Any]]:
        """The records, by the number of their line. A line that was cut short is left out, with a warning."""
        content = self.path.read_bytes() if self.path.exists() else b""
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # what is appended would not match
            raise ValueError(f"{self.path} is in UTF-16. Save it as UTF-8, or choose another file.")
        lines = enumerate((line.decode("utf-8-sig", errors="replace") for line in content.splitlines()), start=1)
        records = {number: self._parse(line.strip(), number) for number, line in lines if line.strip()}
        for number in (number for number, record in records.items() if record is None):
            warnings.warn(f"Line {number} of {self.path} was cut short and does not count.", stacklevel=2)
        return {number: record for number, record in records.items() if record is not None}

    def append(self, *records: Mapping[str, Any]) -> None:
        """Writes them through to the disk. Without any, it only checks that the file can be written.

        Tensors and arrays become numbers or lists. JSON has no NaN or infinity, so those become `null`.
        """
        for record in records:
            if not isinstance(record, Mapping):
                raise TypeError(f"A record must be a dict, such as {{'accuracy': 71.5}}, but is {record!r:.80}.")
        lines = "".join(json.dumps(_plain(record)) + "\n" for record in records)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab+") as file:
                file.seek(max(file.tell() - 1, 0))
                unfinished = lines and file.read(1) not in (b"", b"\n")
                file.write((f"\n{lines}" if unfinished else lines).encode())
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:  # the system's error for a failed write names no file
            is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "The disk is full: free some space, or choose" if is_full else "Choose"
            unsaved = f" Its earlier lines are whole. To keep the rest too, add this to it:\n{lines}" if lines else ""
            message = f"Cannot write {self.path} ({error.strerror}). {remedy} another file.{unsaved}"
            raise OSError(error.errno, message.rstrip()) from error

    def _parse(self, line: str, number: int) -> dict[str, Any] | None:
        """None for the mere start of a record."""
        try:
            if isinstance(record := json.loads(line), dict):
                return record
        except json.JSONDecodeError as error:
            if line[:2] in ("{", '{"') and error.msg != "Extra data":  # which follows a whole record
                return None
        raise ValueError(f"Line {number} of {self.path} is not a result. Fix or delete it, or choose another file.")


def _plain(value: Any) -> Any:
    value = as_python(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
