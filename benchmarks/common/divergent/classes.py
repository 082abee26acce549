"""Images by class, prepared as in Reptile's code, and labelled tasks drawn from them."""

from typing import NamedTuple

import torch
from torch import Tensor

from common.data import Data, ImageSet
from common.divergent.settings import WAYS, Settings


class Splits(NamedTuple):
    """Each is uint8 (classes, images, C, H, W). `curve` holds the classes that are scored during training."""

    train: Tensor
    curve: Tensor
    scored: dict[str, Tensor]


def load_splits(data: Data, settings: Settings) -> Splits:
    omniglot = settings.dataset == "omniglot"
    train, validation, test = (
        _by_class(as_in_reptile(data[name], settings.side) if omniglot else data[name])
        for name in ("train", "val", "test")
    )
    if settings.splits == "paper":
        train, test = (torch.cat([train, validation]), test) if omniglot else (train, torch.cat([validation, test]))
    if omniglot:
        train = torch.cat([train.rot90(turns, (-2, -1)) for turns in range(4)])
    if settings.splits == "validate":
        return Splits(train, validation, {"validation": validation})
    return Splits(train, test if settings.splits == "paper" else validation, {"test": test, "train": train})


def labelled_tasks(classes: Tensor, tasks: int, per_class: int, generator: torch.Generator) -> Tensor:
    """(tasks, per_class, WAYS, C, H, W) in [0, 1]. An image's label is its place along the third dimension."""
    if len(classes) < WAYS or classes.shape[1] < per_class:
        raise ValueError(
            f"A task needs {WAYS} classes of {per_class} images; the split has {len(classes)} of {classes.shape[1]}."
        )
    drawn = []
    for _ in range(tasks):
        chosen = torch.randperm(len(classes), generator=generator)[:WAYS]
        images = torch.rand(classes.shape[1], WAYS, generator=generator).argsort(0)[:per_class]
        drawn.append(classes[chosen, images])
    return torch.stack(drawn) / 255


def with_labels(tasks: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs (tasks, images, C, H, W) and targets (tasks, images)."""
    return tasks.flatten(1, 2), torch.arange(WAYS, device=tasks.device).repeat(len(tasks), tasks.shape[1])


def as_in_reptile(characters: ImageSet, side: int) -> ImageSet:
    """Dark ink, shrunk by nearest neighbour, which is what Pillow does to Omniglot's one-bit files."""
    pixels = ((torch.arange(side) + 0.5) * characters.images.shape[-1] / side).long()
    return ImageSet(255 - characters.images[:, :, pixels[:, None], pixels], characters.labels, characters.class_names)


def _by_class(split: ImageSet) -> Tensor:
    counts = split.labels.bincount()
    rows = split.labels.argsort(stable=True).split(counts.tolist())
    return split.images[torch.stack([of_class[: counts.min()] for of_class in rows])]
