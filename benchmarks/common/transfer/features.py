"""A case's inputs, and the features of its two halves."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from common import data
from common.dml.backbones import Weights
from common.frozen import models, sets
from common.harness import Batches
from common.harness.storage import digest
from common.meta.networks import conv4, conv4_features
from common.networks import as_input, outputs_of
from common.transfer.cases import SETS

_PATCH = 14
_WIDTH = 64


@dataclass(frozen=True, eq=False)
class Inputs:
    """Images or texts. The first half of the classes has the labels below `len(class_names) // 2`."""

    label: str
    fingerprint: str
    items: Tensor | list[str]
    labels: Tensor
    class_names: tuple[str, ...]

    @property
    def in_first_half(self) -> Tensor:
        return self.labels < len(self.class_names) // 2

    def fitted_and_scored(self, *, tuning: bool, among_fitted: bool) -> tuple[Tensor, Tensor]:
        """Masks. The first half of the classes is fitted on, or the second while tuning."""
        half, even = self.in_first_half ^ tuning, torch.arange(len(self.labels)) % 2 == 0
        return (half & even, half & ~even) if among_fitted else (half, ~half)

    def capped(self, per_class: int, classes: int | None = None) -> Inputs:
        """The first `per_class` inputs of each of `classes` evenly spaced classes."""
        total = len(self.class_names)
        kept = torch.arange(min(classes or total, total)) * total // min(classes or total, total)
        rows = torch.cat([torch.where(self.labels == label)[0][:per_class] for label in kept])
        items = self.items[rows] if isinstance(self.items, Tensor) else [self.items[row] for row in rows]
        used = "" if len(rows) == len(self.labels) else f", of which {len(rows):,} in {len(kept)} classes"
        labels, names = torch.searchsorted(kept, self.labels[rows]), tuple(self.class_names[label] for label in kept)
        return Inputs(self.label + used, digest([self.fingerprint, per_class, classes]), items, labels, names)


def from_images(images: data.Data) -> Inputs:
    every = sets.whole(images)["all"]
    return Inputs(images.label, images.fingerprint, every.images, every.labels, every.class_names)


def load_set(name: str, root: Path | None, size: tuple[int, int], per_class: int) -> Inputs:
    if name == "banking77":
        questions = sets.banking77(root)
        names = sorted(set(questions.categories))
        labels = torch.tensor([names.index(category) for category in questions.categories])
        return Inputs(questions.label, questions.fingerprint, questions.texts, labels, tuple(names))
    if name == "eurosat":
        return from_images(sets.eurosat(root, per_class=per_class))
    # Small images are stored as they are, and enlarged a batch at a time.
    native = {"cifar_fs": 32, "cifar10": 32, "mnist": 28, "mini_imagenet": 84}.get(name)
    return from_images(data.load(name, root, size=min(native, *size) if native else size))


def input_size(model: str, name: str, *, full: bool) -> tuple[int, int]:
    height, width = (224, 224) if full else SETS[name].size
    return (height // _PATCH * _PATCH, width // _PATCH * _PATCH) if model == models.DINO else (height, width)


def pretrained_features(weights: Weights, inputs: Inputs, size: tuple[int, int], device: torch.device) -> Tensor:
    if isinstance(inputs.items, Tensor):
        return models.image_features(weights.model, weights, inputs.items, size, device)
    return models.text_features(weights.model, inputs.items, device)


def own_features(inputs: Inputs, trained_on: Tensor, steps: int, device: torch.device) -> Tensor:
    """Of a Conv-4 that has learned to classify these rows, from torch's global seed."""
    assert isinstance(inputs.items, Tensor)
    images, labels = inputs.items[trained_on].to(device), inputs.labels[trained_on].to(device)
    encoder = conv4(images.shape[1], _WIDTH)
    model = nn.Sequential(encoder, nn.Linear(conv4_features(_WIDTH, images.shape[2]), len(inputs.class_names)))
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    batches = Batches(len(images), 64, seed=0, device=device)
    for step in range(steps):
        cross_entropy(model(as_input(images[batches[step]])), labels[batches[step]]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return outputs_of(encoder, inputs.items)
