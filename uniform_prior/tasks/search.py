"""The inner loop of Divergent Search (sections 3.1 and 3.2), for several tasks at once.

Every tensor's first dimension is the task. Losses are summed over tasks, which share no weights.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uniform_prior.tasks.archive import Archive
from uniform_prior.tasks.balance import balanced_log_probabilities
from uniform_prior.tasks.mutation import mutate

if TYPE_CHECKING:
    from uniform_prior.tasks.strategies.divergent import DivergentSearch

OMNIGLOT_WIDTH = 256


class Behaviours(NamedTuple):
    """The teachers' log-probabilities, (tasks, images, ways), and for each task its value and whether it mutated."""

    scores: Tensor
    values: Tensor
    mutated: Tensor


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 3 and 8."""
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / labels.shape[1]


def jensen_shannon(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Eq. 4, averaged over each task's images."""
    log_mean = torch.logaddexp(log_p, log_q) - math.log(2)
    return (log_p.exp() * (log_p - log_mean) + log_q.exp() * (log_q - log_mean)).sum() / (2 * log_p.shape[1])


def matches(logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 9, as a count: equal accuracies then give a value of exactly 0."""
    return (logits.argmax(-1) == labels).sum(1)


def default_index_lr(width: int) -> float:
    """Adam moves a logit in proportion to the width. A faster index memorises any labels, and no task has value."""
    return 1e-3 * min(1, OMNIGLOT_WIDTH / width)


class _Trainee:
    """Flat weights and their Adam."""

    def __init__(self, weights: Tensor, lr: float, momentum: float) -> None:
        self.weights = weights.detach().clone().requires_grad_()
        self._adam = torch.optim.Adam([self.weights], lr, betas=(momentum, 0.999), fused=weights.is_cuda or None)

    def minimise(self, loss: Tensor) -> None:
        (self.weights.grad,) = torch.autograd.grad(loss, self.weights)
        self._adam.step()


class Search:
    """One attempt on each task's images, (tasks, images, ...), drawing from that task's generator."""

    def __init__(
        self, settings: "DivergentSearch", archive: Archive, images: Tensor, generators: Sequence[torch.Generator]
    ) -> None:
        self._settings, self._archive, self._generators = settings, archive, generators
        self._images = images.to(archive.device, archive.dtype)
        self._bodies = archive.body.expand(len(images), -1)
        self._heads = self._random_heads() if archive.head is None else archive.head.expand(len(images), -1)

    def run(self) -> Behaviours:
        settings, archive = self._settings, self._archive
        start = torch.cat([self._bodies, self._heads], dim=1)
        head_start, mutated = self._head_start(start)
        teacher = _Trainee(head_start, settings.teacher_lr, momentum=0.9)
        index = _Trainee(self._heads, settings.index_lr or default_index_lr(archive.width), momentum=0.0)
        robust = _Trainee(start, settings.robustness_lr, momentum=0.0)
        archived = archive.features(self._bodies, self._images)
        kept = self._dropout_masks() if settings.quality else None

        for step in range(settings.steps):
            features, heads = self._split(teacher.weights)
            scores = self._scores(heads, features)
            index.minimise(cross_entropy(archive.logits(index.weights, archived), scores.argmax(-1)))
            if kept is not None:
                with torch.no_grad():
                    noisy = self._scores(heads, features * kept[:, step] / (1 - settings.dropout)).argmax(-1)
                robust.minimise(cross_entropy(self._logits(robust.weights), noisy))
            recalled = archive.logits(index.weights.detach(), archived).log_softmax(-1)
            teacher.minimise(-jensen_shannon(recalled, scores))

        with torch.no_grad():
            features, heads = self._split(teacher.weights)
            scores = self._scores(heads, features)
            values = scores.new_ones(len(scores))
            if settings.quality:
                labels = scores.argmax(-1)
                robustness = matches(self._logits(robust.weights), labels)
                novelty = matches(archive.logits(index.weights, archived), labels)
                values = (robustness - novelty) / labels.shape[1]
        return Behaviours(scores, values, mutated)

    def _head_start(self, start: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.stack([torch.randn(start.shape[1], generator=g, device="cpu") for g in self._generators])
        weights, mutated = mutate(start, noise.to(start), self._logits)
        if self._settings.new_head:
            weights[:, self._bodies.shape[1] :] = self._random_heads()
        return weights, mutated

    def _random_heads(self) -> Tensor:
        return torch.stack([self._archive.random_head(generator) for generator in self._generators])

    def _dropout_masks(self) -> Tensor:
        """n_fc in Eq. 8, for all steps: (tasks, steps, images, width)."""
        shape = self._settings.steps, self._images.shape[1], self._archive.width
        masks = [torch.rand(shape, generator=g, device="cpu") >= self._settings.dropout for g in self._generators]
        return torch.stack(masks).to(self._archive.device)

    def _split(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The features under these weights, and their heads."""
        bodies, heads = weights.split([self._bodies.shape[1], self._heads.shape[1]], dim=1)
        return self._archive.features(bodies, self._images), heads

    def _logits(self, weights: Tensor) -> Tensor:
        features, heads = self._split(weights)
        return self._archive.logits(heads, features)

    def _scores(self, heads: Tensor, features: Tensor) -> Tensor:
        """The teacher's log-probabilities. Their argmax is Eq. 1."""
        logits = self._archive.logits(heads, features)
        return balanced_log_probabilities(logits) if self._settings.balanced else logits.log_softmax(-1)
