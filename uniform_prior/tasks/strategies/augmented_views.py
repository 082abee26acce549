"""Tasks that are robust, since augmentation keeps the labels, and can be novel, if the model confuses their images."""

import math
from dataclasses import dataclass
from itertools import chain

import torch

from uniform_prior._support.checks import is_count, is_integer, is_number, require
from uniform_prior._support.global_random import seeded_globals
from uniform_prior._support.randomness import draw_seed
from uniform_prior.images.augmentation import Augment, augmented_copy, check_augment
from uniform_prior.tasks.memory import FeatureMemory
from uniform_prior.tasks.strategies.base import Strategy, Task
from uniform_prior.tasks.strategies.request import Request

_FEWEST_EMBEDDED = 32  # batch norm needs a batch
_SPARED = 2  # an image's very nearest neighbours are too often of its own class to be told apart from it


@dataclass(frozen=True, kw_only=True)
class AugmentedViews(Strategy):
    """A task strategy in which each class is several augmented views of one image.

    Use it when you know changes that keep an image's class. By default a task's images are random, and it needs no
    model. With `confusers` or `pseudo_labels` it also uses images that the model finds alike. It then needs
    `num_workers=0`, a task depends on those before it, and each rank has a state of its own to save.

    Each item of the dataset counts as a class, so remove duplicates first.

    Args:
        augment: From a batch of images to a randomly changed batch of the same shape. By default the pixels choose
            between `Augmentation.for_strokes()` and `Augmentation.for_photos()`, as in `train_encoder`. Apply
            torchvision's transforms image by image, since they change a whole batch alike.
        confusers: How many of each random image's near neighbours join the task, as classes of their own.
        pseudo_labels: The chance that a view shows the image's mutual nearest neighbour, where it has one.
        memory: How many recent images' features are kept to find neighbours in.

    Examples:
        >>> import torch
        >>> from uniform_prior.tasks import Augmentation, AugmentedViews, DivergentTaskSampler
        >>> strategy = AugmentedViews(augment=Augmentation(rotation=5))
        >>> task = DivergentTaskSampler(torch.rand(50, 1, 12, 12), None, ways=3, test_shots=1, strategy=strategy)[0]
        >>> (support, _), (queries, _) = task["train"][:], task["test"][:]
        >>> torch.cdist(queries.flatten(1), support.flatten(1)).argmin(1)  # each query resembles its class's shot
        tensor([0, 1, 2])
    """

    augment: Augment | None = None
    confusers: int = 0
    pseudo_labels: float = 0.0
    memory: int = 8192

    def __post_init__(self) -> None:
        if self.augment is not None:
            check_augment(self.augment)
        valid = is_integer(self.confusers) and self.confusers >= 0
        require(valid, "confusers", self.confusers, "an integer of at least 0")
        valid = is_number(self.pseudo_labels) and 0 <= self.pseudo_labels <= 1
        require(valid, "pseudo_labels", self.pseudo_labels, "a chance from 0 to 1")
        require(is_count(self.memory), "memory", self.memory, "a positive number of images")

    @property
    def reads_model(self) -> bool:  # type: ignore[override]
        return bool(self.confusers or self.pseudo_labels)

    def _images_needed(self, request: Request) -> int:
        return request.ways

    def _images_remembered(self, request: Request) -> int:
        return min(request.dataset_size, max(self.memory, _embedded(request))) if self.reads_model else 0

    def propose(self, request: Request, generator: torch.Generator) -> Task:
        if not self.reads_model:
            chosen = request.choose(request.ways, generator)
            return self._task(request, chosen, chosen, generator)
        fresh = request.choose(_embedded(request), generator)
        features = request.features(request.read(fresh, generator))
        memory = request._memory_for(self._images_remembered(request))
        # What all images share says nothing about likeness, and it drifts as the model learns.
        memory.remember(fresh, features - features.mean(0))
        chosen = self._confused(memory, fresh, request.ways)
        return self._task(request, chosen, _partners(memory, chosen) if self.pseudo_labels else chosen, generator)

    def _confused(self, memory: FeatureMemory, fresh: list[int], ways: int) -> list[int]:
        """Random images, each followed by its neighbours. Where neighbourhoods overlap, random images fill up."""
        anchors = fresh[: math.ceil(ways / (1 + self.confusers))]
        if not self.confusers:
            return anchors
        neighbours = memory.nearest(anchors, _SPARED + self.confusers)
        groups = ([anchor, *near[_SPARED:]] for anchor, near in zip(anchors, neighbours, strict=True))
        return list(dict.fromkeys(chain(*groups, fresh)))[:ways]

    def _task(self, request: Request, chosen: list[int], partners: list[int], generator: torch.Generator) -> Task:
        labels = request.even_labels()
        originals = request.read(chosen, generator)
        others = originals if partners == chosen else request.read(partners, generator)
        augment = self.augment if self.augment is not None else request._preset(originals)
        with seeded_globals(draw_seed(generator)):
            views = [augmented_copy(augment, originals)]
            for _ in range((len(labels) - 1) // request.ways):
                borrowed = torch.rand(request.ways, *[1] * (originals.dim() - 1), device="cpu") < self.pseudo_labels
                views.append(augmented_copy(augment, others.where(borrowed.to(others.device), originals)))
        return Task(torch.cat(views)[: len(labels)], labels)


def _embedded(request: Request) -> int:
    return min(request.dataset_size, max(request.ways, _FEWEST_EMBEDDED))


def _partners(memory: FeatureMemory, chosen: list[int]) -> list[int]:
    """Each image's mutual nearest neighbour, or the image itself. Mutual, so that no image serves two classes."""
    nearest = [row[0] for row in memory.nearest(chosen, 1)]
    back = [row[0] for row in memory.nearest(nearest, 1)]
    return [
        near if returned == image and near not in chosen else image
        for image, near, returned in zip(chosen, nearest, back, strict=True)
    ]
