"""Files that survive a kill at any moment and several processes at once.

A line of a result file is one run, as a JSON object that holds no absolute path or machine name:

- `format`: 1. Any other is refused.
- `id`, `setup`: Hashes of the run, and of what comparable runs share.
- `benchmark`, `revision`, `scale`, `cell`, `variant`, `seed`: Which run this is. A cell is an experiment.
- `metrics`: Scores by name, with null for one that is not finite.
- `converged`: Whether every judged stage converged. True if nothing was trained.
- `baseline`, `position`: The variant to compare with, and the place in tables.
- `stands_for`, `departures`: The paper's experiment, and how this one differs.
- `settings`: Every setting, with the variant's applied.
- `command`, `versions`: The script with its flags, and the versions of Python and the libraries.
- `hardware`: The `device`, its `name` and the number of `workers`.
- `data`: Each dataset's `label`, and a `fingerprint` of its decoded pixels, labels and class names.
- `seconds`: Wall time over all attempts, with any shared work that the run did.
- `stages`: Each training stage's `steps` and `curves` of `[step, value]`. A judged stage adds `judged_on`,
  `late_share` and `converged`, and one that keeps its best weights adds `best_step`.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from common.disk import is_disk_full
from uniform_prior.comparison import ResultsFile

RESULT_FORMAT = 1
CHECKPOINT_FORMAT = 1

Record = dict[str, Any]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@contextmanager
def stopping_if_disk_is_full(path: Path) -> Iterator[None]:
    """Ends the program, since every later run would train for hours and then fail in the same way."""
    try:
        yield
    except Exception as error:
        if is_disk_full(error):
            raise SystemExit(
                f"The disk is full: there is no room for {path}. Finished runs and earlier checkpoints are whole. "
                "Free some space, and the same command continues from them."
            ) from error
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a path to write to, which then takes the place of `path` whole. Hold a lock that covers `path`."""
    partial = path.with_name(f".partial-{path.name}")
    with stopping_if_disk_is_full(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def save_checkpoint(path: Path, state: Mapping[str, Any]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save({"format": CHECKPOINT_FORMAT, **state}, file)  # given a path, torch hides why a write failed


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    if not path.exists():
        return None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise ValueError(f"Cannot read the checkpoint {path}. Delete it to start that stage again.") from error
    if not isinstance(state, dict) or state.get("format") != CHECKPOINT_FORMAT:
        raise ValueError(f"{path} was written by another version. Delete it to start that stage again.")
    return state


def read_records(path: Path) -> list[Record]:
    """Each run once, oldest first."""
    records: dict[str, Record] = {}
    for number, record in ResultsFile(path).read().items():
        if record.get("format") != RESULT_FORMAT or "id" not in record:
            raise ValueError(
                f"Line {number} of {path} is not a result of format {RESULT_FORMAT}. If a later version wrote it, "
                "update the checkout. Otherwise delete that line, or choose another --out."
            )
        records.setdefault(record["id"], record)
    return list(records.values())


def append_record(path: Path, record: Record) -> None:
    with stopping_if_disk_is_full(path), lock_of(path):
        ResultsFile(path).append(record)


def lock_of(path: Path) -> FileLock:
    """A shared file system does not keep the writes of several machines apart by itself."""
    return FileLock(path.parent / "locks" / path.name)
