"""The file from which `train_encoder` resumes."""

import copy
import os
import stat
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from uniform_prior._migrations import encoder_checkpoint
from uniform_prior._support.distributed import on_first_rank
from uniform_prior.tasks.encoder.identity import Identity

FORMAT, VERSION = "uniform-prior train_encoder", 3


@dataclass(frozen=True)
class Checkpoint:
    """Only the first rank touches the file, so machines need not share a disk."""

    path: Path
    identity: Identity

    @contextmanager
    def locked(self) -> Iterator["Checkpoint"]:
        """Keeps other runs from the file. The system frees the lock of a process that is killed."""
        lock = FileLock(f"{self.path}.lock", timeout=0)
        on_first_rank(lambda: self._acquire(lock))
        try:
            yield self
        finally:
            if lock.is_locked:
                with suppress(OSError):  # Windows deletes it on release
                    os.unlink(lock.lock_file)
                lock.release()

    def load(self) -> dict[str, Any] | None:
        """None where there is no file yet."""
        return on_first_rank(self._read)

    def save(self, state: Mapping[str, Any], *, last: bool = False) -> None:
        try:
            on_first_rank(lambda: self._write(_on_cpu(state)))
        except OSError as error:
            if not last:
                raise
            warnings.warn(f"Training has finished, so save the encoder yourself. {error}", stacklevel=4)

    def of_another_run(self, difference: str) -> ValueError:
        return ValueError(
            f"{self.path} belongs to another run: {difference}. Repeat that run's call, or choose another path."
        )

    def _acquire(self, lock: Any) -> None:
        if self.path.is_dir():
            raise ValueError(f"checkpoint must name a file, but {self.path} is a folder. Try {self.path / 'run.pt'}.")
        with suppress(OSError, NotImplementedError):  # a finished run can be read from a disk that takes no lock
            try:
                lock.acquire()
            except Timeout:
                raise RuntimeError(f"Another run is using {self.path}. Wait for it, or choose another path.") from None

    def _read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        foreign = ValueError(f"{self.path} is damaged, or no checkpoint of train_encoder. Choose another path.")
        try:
            saved = torch.load(self.path, map_location="cpu", weights_only=True) if _is_whole(self.path) else None
        except PermissionError:
            raise
        except Exception:  # torch raises many kinds, and some advise unpickling the file
            raise foreign from None
        if not isinstance(saved, dict) or saved.get("format") != FORMAT:
            raise foreign
        saved = encoder_checkpoint(saved)
        if saved["version"] != VERSION:
            raise ValueError(
                f"{self.path} has format version {saved['version']}, and this release reads {VERSION}. "
                "Upgrade uniform-prior to load it."
            )
        if differences := self.identity.differences_from(saved["settings"]):
            raise self.of_another_run("; ".join(differences[:5]))
        return saved["state"]

    def _write(self, state: Mapping[str, Any]) -> None:
        """Beside the file and then over it, so that a kill or a full disk leaves the last one whole."""
        partial = self.path.with_name(f"{self.path.name}.partial")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                header = {"format": FORMAT, "version": VERSION, "settings": self.identity.settings}
                torch.save(header | {"state": state}, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path)
        except (OSError, RuntimeError) as error:  # torch's writer reports a full disk as the second
            if partial.exists():
                partial.unlink()
            raise OSError(
                f"Cannot write the checkpoint {self.path} ({error}). Free some space, or choose another path. "
                "Any earlier checkpoint there is whole."
            ) from error


def _is_whole(path: Path) -> bool:
    """torch writes checksums but never reads them, and leaves a tensor unfilled if its entry is marked as a folder."""
    with zipfile.ZipFile(path) as archive:
        if any(entry.external_attr & stat.FILE_ATTRIBUTE_DIRECTORY for entry in archive.infolist()):
            return False
        return archive.testzip() is None or not torch.serialization.get_crc32_options()


def _on_cpu(state: Any) -> Any:
    """So that the file opens on a machine with other devices. A state dict keeps its modules' versions."""
    if isinstance(state, dict):
        moved = copy.copy(state)
        moved.update((key, _on_cpu(value)) for key, value in state.items())
        return moved
    return state.cpu() if isinstance(state, torch.Tensor) else state
