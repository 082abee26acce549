"""The domains of each family, and which of them are paired."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur, rgb_to_grayscale

from common.data import Data
from common.shift.settings import DIGITS, EUROSAT, PACS

PACS_NAMES = ("photo", "art", "cartoon", "sketch")
_DIGITS_PER_CLASS = 210


@dataclass(frozen=True)
class Domain:
    """Its first `training` inputs train its model. With none, it is only ever a target."""

    name: str
    inputs: Any  # uint8 images, texts or features
    labels: Tensor
    training: int = 0

    def take(self, rows: Tensor | slice) -> Domain:
        chosen = torch.arange(len(self.labels))[rows]
        inputs = self.inputs[chosen] if isinstance(self.inputs, Tensor) else [self.inputs[row] for row in chosen]
        return Domain(self.name, inputs, self.labels[chosen])


def _noisy(images: Tensor) -> Tensor:
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    return (images + 8 * noise).round().clamp(0, 255).to(torch.uint8)


CORRUPTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "grey": lambda images: rgb_to_grayscale(images, num_output_channels=3),
    "blur": lambda images: gaussian_blur(images, [7, 7], [1.0, 1.0]),
    "noise": _noisy,
}


@lru_cache(maxsize=1)  # making them takes longer than most methods do
def tuning_domains(family: str, *sets: Data) -> list[Domain]:
    if family == PACS:
        parts = zip(PACS_NAMES, sets, strict=False)
        return [divided(name, found["all"].images, found["all"].labels, 2 / 3) for name, found in parts]
    if family == EUROSAT:
        return altered(divided("colour", sets[0]["all"].images, sets[0]["all"].labels, 1 / 2), CORRUPTIONS)
    assert family == DIGITS
    evened = [found["train"].take(place_in_class(found["train"].labels) < _DIGITS_PER_CLASS) for found in sets[:2]]
    return [divided(name, one.images, one.labels, 2 / 3) for name, one in zip(("MNIST", "USPS"), evened, strict=True)]


def targets_of(source: Domain, domains: Sequence[Domain], *, all_pairs: bool, seed: int) -> list[Domain]:
    """With `all_pairs`, the source comes first, as the target that has no shift. Without, each seed has one target."""
    start = [domain.name for domain in domains].index(source.name)
    ring = [*domains[start:], *domains[:start]]
    return ring if all_pairs else [ring[1 + seed % (len(ring) - 1)]]


def divided(name: str, inputs: Any, labels: Tensor, share: float) -> Domain:
    """That share of each class trains the model."""
    trains = place_in_class(labels) < share * labels.bincount()[labels]
    ordered = Domain(name, inputs, labels).take(trains.int().argsort(descending=True, stable=True))
    return replace(ordered, training=int(trains.sum()))


def altered(source: Domain, changes: Mapping[str, Callable[[Any], Any]]) -> list[Domain]:
    """The source, then a changed copy of the inputs that it does not train on for each change."""
    rest = source.take(slice(source.training, None))
    return [source, *(Domain(name, change(rest.inputs), rest.labels) for name, change in changes.items())]


def place_in_class(labels: Tensor) -> Tensor:
    """Each row's place among those of its class, in one fixed shuffle."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    counts = torch.nn.functional.one_hot(labels[order]).cumsum(0)
    return (counts.gather(1, labels[order, None])[:, 0] - 1)[order.argsort()]
