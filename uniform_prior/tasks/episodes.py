"""Tasks in torchmeta's form: an ordered dict of data sets, which its `BatchMetaDataLoader` can collate."""

import dis
import sys
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate

from uniform_prior.tasks.randomness import permutation
from uniform_prior.tasks.strategies.base import Task

Episode = OrderedDict[str, Dataset[Any]]


class _Samples(TensorDataset):
    """A task's support or query set. Like torchmeta's it holds `(image, label)` pairs; `[:]` gives two tensors."""

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        if _unpacks_into_two_names(sys._getframe().f_back):
            raise ValueError(
                f"This part of a task is a data set of {len(self)} (image, label) pairs, and does not unpack into "
                'inputs and targets. Add [:], as in: inputs, targets = tasks[0]["train"][:]'
            )
        return (self[index] for index in range(len(self)))


def _unpacks_into_two_names(caller: FrameType | None) -> bool:
    """Whether the caller is at `a, b = ...`. That calls `__iter__` just as a loop does, so only its bytecode tells."""
    unpack_two = bytes([dis.opmap["UNPACK_SEQUENCE"], 2])
    if caller is None or not caller.f_code.co_code.startswith(unpack_two, caller.f_lasti):
        return False
    operations = {step.offset: step.opname for step in dis.get_instructions(caller.f_code)}
    before = operations[max(offset for offset in operations if offset < caller.f_lasti)]
    after = operations[min(offset for offset in operations if offset > caller.f_lasti)]
    # These two do mean the samples: `a, b = map(list, parts)` and `(image, label), other = part`.
    return not before.startswith("CALL") and after != "UNPACK_SEQUENCE"


class _Value(Dataset[Tensor]):
    """One number as a data set, since torchmeta collates nothing else."""

    def __init__(self, value: float) -> None:
        self._value = torch.tensor([value], dtype=torch.float32, device="cpu")

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int | slice) -> Tensor:
        return self._value[index]


def episode_of(task: Task, shots: int | None, generator: torch.Generator) -> Episode:
    """Splits each class at random into `shots` support images and the rest, and lists them class by class."""
    rows = permutation(len(task.labels), generator)
    parts = {"train": rows}
    if shots is not None:
        by_class = rows[task.labels[rows].argsort(stable=True)].view(int(task.labels.max()) + 1, -1)
        parts = {"train": by_class[:, :shots].flatten(), "test": by_class[:, shots:].flatten()}
    episode: Episode = OrderedDict(
        (name, _Samples(task.images[part], task.labels[part].to(task.images.device)))
        for name, part in parts.items()
        if len(part)
    )
    episode["value"] = _Value(task.value)
    return episode


def collate(episodes: Sequence[Episode]) -> OrderedDict[str, Any]:
    """The `collate_fn` for torch's `DataLoader`. Its batches are those of torchmeta's `BatchMetaDataLoader`."""
    return OrderedDict((name, default_collate([episode[name][:] for episode in episodes])) for name in episodes[0])
