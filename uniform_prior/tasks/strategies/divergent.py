"""Divergent Search (Tan and Kainz, 2020): which of its results become tasks."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from uniform_prior._migrations import pickled_search
from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.checks import is_count, require
from uniform_prior._support.global_random import seeded_globals
from uniform_prior.features.rows import first_copies, in_blocks
from uniform_prior.tasks.search.balance import most_confident
from uniform_prior.tasks.search.head import require_finite
from uniform_prior.tasks.search.inner_loop import search
from uniform_prior.tasks.search.settings import SearchSettings
from uniform_prior.tasks.strategies.base import Rejection, Strategy, Task
from uniform_prior.tasks.strategies.request import Request

_UNCHANGED = Rejection(
    "the model's output did not vary", "Check that the model's output depends on its input and its weights."
)
_WORTHLESS = Rejection(
    "the value was not positive: the index matched the teacher as well as the robustness copy did",
    "That is common without batch norm. Pass robustness_lr=1e-2, a larger pool_size, or quality=False.",
)
_COLLAPSED = Rejection(
    "the teacher gave a class too few images", "Give the sampler shots=None, or use DivergentSearch(balanced=True)."
)
_ALIKE = Rejection(
    "the pool had fewer distinct images than a task needs",
    "Check the dataset and its transform, remove duplicates, or raise pool_size.",
)
_DIVERGED = Rejection("the teacher's output became NaN", "Lower teacher_lr.")
_STEP_OPTIONS = ("teacher_lr", "index_lr", "robustness_lr", "dropout")


@dataclass(frozen=True, kw_only=True)
class DivergentSearch(SearchSettings, Strategy):
    """The default task strategy, in which a copy of the model, the *teacher*, labels a pool of images.

    By default the teacher gathers each class around a random image of the pool. It compares images by their features,
    averaged over small shifts and whitened, so that tasks do not merely repeat what the model already stresses.
    Exact duplicates count as one image, so they never end up in different classes.

    With `steps`, it then runs the search of *Divergent Search for Few-Shot Image Classification*, whose equations the
    numbers below refer to. The teacher learns to evade the *index*, a linear head on the model's own features, while a
    *robustness copy* of the model tries to learn its labels. A task's value says how much better than the index that
    copy does. `literal()` is the paper's method without our changes.

    Args:
        steps: Training steps of the teacher, the index and the robustness copy for each task. The paper takes 20. They
            cost many times as much as the rest, and did not help in our runs. The next five options need steps.
        teacher_lr: Adam's learning rate for the teacher (Eq. 4).
        index_lr: Adam's learning rate for the index (Eq. 3). The default is 1e-3, times 256 / width for features wider
            than 256, since a faster index memorises any labels.
        robustness_lr: Adam's learning rate for the robustness copy (Eq. 8).
        dropout: The fraction of the teacher's features that Eq. 8 drops.
        quality: Whether to weight tasks by their value (Eq. 9) and reject those without any. False is the paper's
            "diversity only".
        balanced: Whether to spread the teacher's labels evenly over the classes. Without it, a teacher that is trained
            tends to give all images one label.
        new_head: Whether the teacher gets a new head. Without one it starts as a mutation of the model (Eq. 5).
        anchors: Whether the new head gathers each class around one image. Otherwise it is random, on a mutated model.
        whiten: Whether images are compared with those anchors in whitened features.
        views: The copies of each image over which the teacher's features are averaged. All but the first are shifted
            by up to 7% of the side. Inputs that are not (C, H, W) are never shifted. Pass 1 if position matters.
        attempts: Searches for one task before the sampler gives up.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from uniform_prior.tasks import DivergentSearch, DivergentTaskSampler
        >>> blocks = [nn.Sequential(nn.Conv2d(inputs, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU()) for inputs in (1, 16)]
        >>> model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64, 5))
        >>> tasks = DivergentTaskSampler(torch.rand(200, 1, 12, 12), model, shots=2, strategy=DivergentSearch())
        >>> images, labels = tasks[0]["train"][:]
        >>> images.shape, labels
        (torch.Size([10, 1, 12, 12]), tensor([0, 0, 1, 1, 2, 2, 3, 3, 4, 4]))
    """

    attempts: int = 30

    reads_model = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(is_count(self.attempts), "attempts", self.attempts, "a positive integer")
        idle = [name for name in _STEP_OPTIONS if getattr(self, name) != getattr(SearchSettings, name)]
        if idle and not self.steps:
            message = f"Without search steps, {' and '.join(idle)} can have no effect. Pass steps=20, as in the paper."
            warnings.warn(message, stacklevel=3)

    @classmethod
    def literal(cls, *, quality: bool = True) -> "DivergentSearch":
        """The preset that follows the paper's equations as printed.

        Its teacher tends to give all images one class, which only a sampler with `shots=None` accepts.
        """
        return cls(steps=20, index_lr=1e-3, quality=quality, balanced=False, new_head=False, views=1)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickled_search(state))

    def _images_needed(self, request: Request) -> int:
        return request.pool_size

    def propose(self, request: Request, generator: torch.Generator) -> Task | Rejection:
        return self.propose_batch(request, [generator])[0]

    def propose_batch(self, request: Request, generators: Sequence[torch.Generator]) -> list[Task | Rejection]:
        # The search trains copies, whatever mode the user's loop is in.
        with torch.inference_mode(False), torch.enable_grad():
            pools = [_copies_last(request.draw(request.pool_size, generator)) for generator in generators]
            inputs = request._normalised(torch.stack(pools))
            archive = request._archive(inputs[0, :4], backward=self.steps > 0 or not self._anchored)
            with without_autocast(archive.device), seeded_globals(request.seed):
                scores, values, responded = search(self, archive, inputs, generators)
                if scores.isnan().any():  # the model's fault, or else the teacher's
                    require_finite(archive.features(archive.body[None], inputs[:1].to(archive.body)))
        return [
            self._judge(request, *found)
            for found in zip(pools, scores.cpu(), values.tolist(), responded.tolist(), strict=True)
        ]

    def _judge(self, request: Request, pool: Tensor, scores: Tensor, value: float, responded: bool) -> Task | Rejection:
        originals = _originals(pool)
        distinct = int(originals.max()) + 1
        if distinct < request.ways * (request.per_class or 1):
            return _ALIKE
        if not responded:
            return _UNCHANGED
        if scores.isnan().any():
            return _DIVERGED
        if value <= 0:
            return _WORTHLESS
        scores = scores[:distinct]  # or balancing would deal the copies of an image into several classes
        labels = scores.argmax(1)
        if not self.balanced:
            if request.per_class is None:
                return Task(pool, labels[originals], value)
            if labels.bincount(minlength=request.ways).min() < request.per_class:
                return _COLLAPSED
            scores = scores.masked_fill(labels[:, None] != torch.arange(request.ways, device="cpu"), -torch.inf)
        rows, labels = most_confident(scores, request.per_class or distinct)
        if request.per_class is None:  # the task is the whole pool, so copies join their originals
            labels = torch.cat([labels, labels[rows.argsort()][originals[distinct:]]])
            return Task(torch.cat([pool[rows], pool[distinct:]]), labels, value)
        return Task(pool[rows], labels, value)


def _originals(pool: Tensor) -> Tensor:
    """For each image, the position of the first that equals it."""
    return first_copies(in_blocks(pool.flatten(1)))


def _copies_last(pool: Tensor) -> Tensor:
    """The first images become the anchors, which must differ."""
    is_copy = _originals(pool) != torch.arange(len(pool), device="cpu")
    return pool[is_copy.int().argsort(stable=True)]
