"""The inner loop of Divergent Search (sections 3.1 and 3.2), for several tasks at once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uniform_prior.tasks.search.anchors import anchor_heads
from uniform_prior.tasks.search.archive import Archive
from uniform_prior.tasks.search.balance import balanced_log_probabilities
from uniform_prior.tasks.search.equations import archive_outputs, index_loss, robustness_loss, task_values, teacher_loss
from uniform_prior.tasks.search.flat_adam import FlatAdam
from uniform_prior.tasks.search.mutation import mutate
from uniform_prior.tasks.search.settings import SearchSettings, default_index_lr
from uniform_prior.tasks.search.shifts import can_shift, shifted


class Behaviours(NamedTuple):
    """The teachers' log-probabilities, (tasks, images, ways), each task's value, and whether the model responded."""

    scores: Tensor
    values: Tensor
    responded: Tensor


def search(
    settings: SearchSettings, archive: Archive, images: Tensor, generators: Sequence[torch.Generator]
) -> Behaviours:
    """One attempt on each task's images, (tasks, images, ...), drawing from that task's generator."""
    if archive.vectorized:
        return _Search(settings, archive, images, generators).run()
    # One whole search after another keeps a single task's activations in memory, and in the cache.
    found = [_Search(settings, archive, pool[None], [g]).run() for pool, g in zip(images, generators, strict=True)]
    return Behaviours(*map(torch.cat, zip(*found, strict=True)))


class _Search:
    def __init__(
        self, settings: SearchSettings, archive: Archive, images: Tensor, generators: Sequence[torch.Generator]
    ) -> None:
        self._settings, self._archive, self._generators = settings, archive, generators
        self._images = images.to(archive.body)
        self._bodies = archive.body.expand(len(images), -1)

    def run(self) -> Behaviours:
        settings, archive = self._settings, self._archive
        if not settings._anchored:
            start = self._start()
            teacher, varied = self._mutation(start)
            return Behaviours(*self._train(start, teacher), varied)
        features = self._averaged_features(self._bodies)
        heads = anchor_heads(features, archive.ways, whiten=settings.whiten)
        varied = (features != features[:, :1]).flatten(1).any(1)
        if not settings.steps:
            return Behaviours(self._scores(heads, features), features.new_ones(len(features)), varied)
        return Behaviours(*self._train(self._start(), torch.cat([self._bodies, heads], dim=1)), varied)

    def _start(self) -> Tensor:
        """The archive's weights, with a random head if it has none."""
        index = self._for_each_task(self._archive.random_head) if self._archive.head is None else self._archive.head
        return torch.cat([self._bodies, index.expand(len(self._bodies), -1)], dim=1)

    def _train(self, start: Tensor, head_start: Tensor) -> tuple[Tensor, Tensor]:
        """The teacher's last log-probabilities, and the tasks' values."""
        settings, archive, body = self._settings, self._archive, len(self._archive.body)
        teacher = FlatAdam(head_start, settings.teacher_lr, momentum=0.9)
        index = FlatAdam(start[:, body:], settings.index_lr or default_index_lr(archive.width), momentum=0.0)
        robust = FlatAdam(start, settings.robustness_lr, momentum=0.0) if settings.quality and settings.steps else None
        archived = archive.features(self._bodies, self._images)
        for _ in range(settings.steps):  # one pass of the teacher gives the labels of Eq. 3 and 8, and Eq. 4's loss
            features, heads = archive.split(teacher.weights, self._images)
            scores = self._scores(heads, features)
            index.minimise(index_loss(archive_outputs(archive, index.weights, archived), scores))
            with torch.no_grad():
                archive_logits = archive_outputs(archive, index.weights, archived)
                noisy = None if robust is None else self._scores(heads, self._with_dropout(features))
            teacher.minimise(teacher_loss(archive_logits, scores))
            if robust is not None and noisy is not None:  # last, so that it reuses the teacher's memory
                robust.minimise(robustness_loss(self._logits(robust.weights), noisy))
        with torch.no_grad():
            scores = self._scores(teacher.weights[:, body:], self._averaged_features(teacher.weights[:, :body]))
            if robust is None:
                return scores, scores.new_ones(len(scores))
            archive_logits = archive_outputs(archive, index.weights, archived)
            return scores, task_values(self._logits(robust.weights), archive_logits, scores)

    def _mutation(self, start: Tensor) -> tuple[Tensor, Tensor]:
        """The paper's head start for the teacher, and whether it changed a prediction."""
        archive, start = self._archive, start.detach().requires_grad_()
        logits = self._logits(start)
        noise = self._for_each_task(lambda generator: torch.randn(start.shape[1], generator=generator, device="cpu"))
        weights, mutated = mutate(start, logits, noise, self._logits)
        if self._settings.new_head:
            weights[:, len(archive.body) :] = self._for_each_task(archive.random_head)
        return weights, mutated

    @torch.no_grad()
    def _averaged_features(self, bodies: Tensor) -> Tensor:
        """Over the images and their shifted copies."""
        views = self._settings.views if can_shift(self._images[0]) else 1
        total = self._archive.features(bodies, self._images)
        for _ in range(views - 1):
            moved = [shifted(*task) for task in zip(self._images, self._generators, strict=True)]
            total = total + self._archive.features(bodies, torch.stack(moved))
        return total / views

    def _for_each_task(self, draw: Callable[[torch.Generator], Tensor]) -> Tensor:
        return torch.stack([draw(generator) for generator in self._generators]).to(self._images)

    def _with_dropout(self, features: Tensor) -> Tensor:
        """n_fc in Eq. 8, for one step."""
        dropout, shape = self._settings.dropout, features.shape[1:]
        kept = self._for_each_task(lambda generator: torch.rand(shape, generator=generator, device="cpu") >= dropout)
        return features * kept / (1 - dropout)

    def _logits(self, weights: Tensor) -> Tensor:
        return self._archive.classify(weights, self._images)

    def _scores(self, heads: Tensor, features: Tensor) -> Tensor:
        """The teacher's log-probabilities."""
        logits = self._archive.logits(heads, features)
        return balanced_log_probabilities(logits) if self._settings.balanced else logits.log_softmax(-1)
