"""Tasks in torchmeta's form: an ordered dict of datasets, which its `BatchMetaDataLoader` can collate."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset, default_collate

from uniform_prior._support.randomness import permutation
from uniform_prior.tasks.strategies.base import Task

Episode = OrderedDict[str, Dataset[Any]]


class _Value(Dataset[Tensor]):
    """One number as a dataset, since torchmeta collates nothing else."""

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
        (name, TensorDataset(task.images[part], task.labels[part].to(task.images.device)))
        for name, part in parts.items()
        if len(part)
    )
    episode["value"] = _Value(task.value)
    return episode


def collate(episodes: Sequence[Episode]) -> OrderedDict[str, Any]:
    """The `collate_fn` for torch's `DataLoader`. Its batches are those of torchmeta's `BatchMetaDataLoader`."""
    return OrderedDict((name, default_collate([episode[name][:] for episode in episodes])) for name in episodes[0])
