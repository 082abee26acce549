"""What the network is fed: crops of images, or the cached output of its frozen stages."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms import v2

from common.data import class_members
from common.dml.settings import Settings
from common.harness.randomness import seeded_torch

IMAGES_A_CLASS = 2
CHUNK = 128


class Inputs(Protocol):
    """The images of one split, on the run's device. Training views are drawn from torch's global CPU generator."""

    def for_training(self, indices: Tensor) -> Tensor: ...

    def for_evaluation(self, indices: Tensor) -> Tensor: ...


class Crops:
    def __init__(self, images: Tensor, settings: Settings, configuration: dict[str, Any], device: torch.device) -> None:
        self._images, self._device = images, device
        height, width = settings.size
        ratio = (3 / 4 * width / height, 4 / 3 * width / height)
        crop = v2.RandomResizedCrop(settings.size, scale=(settings.smallest_crop, 1), ratio=ratio)
        self._augment = v2.Compose([crop, v2.RandomHorizontalFlip()])
        self._centre = v2.CenterCrop(settings.size)
        self._normalise = v2.Normalize(configuration["mean"], configuration["std"])

    def for_training(self, indices: Tensor) -> Tensor:
        views = [self._augment(image) for image in self._images[indices].to(self._device)]
        return self._normalise(torch.stack(views) / 255)

    def for_evaluation(self, indices: Tensor) -> Tensor:
        return self._normalise(self._centre(self._images[indices].to(self._device)) / 255)


class CachedViews:
    """`views` is (views, images, ...), and its first view is the one for evaluation."""

    def __init__(self, views: Tensor, device: torch.device) -> None:
        self._views = views.to(device)

    def for_training(self, indices: Tensor) -> Tensor:
        return self._gather(torch.randint(len(self._views), indices.shape), indices)

    def for_evaluation(self, indices: Tensor) -> Tensor:
        return self._gather(torch.zeros_like(indices), indices)

    def _gather(self, views: Tensor, indices: Tensor) -> Tensor:
        # Indices that are left on the CPU would wait for the GPU.
        views, indices = torch.stack([views, indices]).to(self._views.device, non_blocking=True)
        return self._views[views, indices].float()


@torch.no_grad()
def frozen_views(stages: nn.Module, crops: Crops, *, images: int, views: int) -> Tensor:
    """The output of `stages` for `CachedViews`, in half precision to halve the memory."""
    chunks = torch.arange(images).split(CHUNK)
    draws = [crops.for_evaluation] + [crops.for_training] * (views - 1)
    return torch.stack([torch.cat([_halved(stages(draw(chunk))) for chunk in chunks]) for draw in draws]).cpu()


def frozen_outputs(stages: nn.Module, images: Tensor, configuration: dict[str, Any], device: torch.device) -> Tensor:
    """The same for one view, which is the whole image."""
    crops = Crops(images, Settings(size=(images.shape[2], images.shape[3])), configuration, device)
    return frozen_views(stages, crops, images=len(images), views=1)[0]


def _halved(maps: Tensor) -> Tensor:
    """Unless they would overflow, as an untrained Inception's do."""
    return maps.half() if maps.abs().max() <= torch.finfo(torch.half).max else maps


class ClassBatches:
    """Draws indices of `size` images, two from each of the batch's classes, from torch's global CPU generator."""

    def __init__(self, labels: Tensor, classes: int, size: int) -> None:
        self._members = class_members(labels)[:classes]
        self._classes_a_batch = min(size // IMAGES_A_CLASS, classes)

    def draw(self) -> Tensor:
        chosen = [self._members[label] for label in torch.randperm(len(self._members))[: self._classes_a_batch]]
        # A class of one image gives two views of it.
        return torch.cat([rows[torch.randperm(len(rows))].repeat(IMAGES_A_CLASS)[:IMAGES_A_CLASS] for rows in chosen])


def draws_of(seed: int, step: int) -> AbstractContextManager[None]:
    """Inside, draws depend on the seed and the step alone, so paired runs see the same crops whatever miners draw."""
    return seeded_torch(int(np.random.SeedSequence([seed, step]).generate_state(1)[0]))
