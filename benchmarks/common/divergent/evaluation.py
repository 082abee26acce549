"""Reptile's evaluation (section 4.3 of Divergent Search), on many tasks at once."""

import torch
from torch import Tensor

from common.divergent.classes import labelled_tasks, with_labels
from common.divergent.settings import WAYS, Settings
from uniform_prior.tasks import Reptile
from uniform_prior.tasks.archive import Archive
from uniform_prior.tasks.randomness import generator_from
from uniform_prior.tasks.reptile import mini_batches
from uniform_prior.tasks.search import cross_entropy

TASKS_AT_ONCE = {"cpu": 1, "cuda": 50}


def accuracy(reptile: Reptile, classes: Tensor, settings: Settings, *, shots: int, tasks: int, seed: int) -> float:
    """In percent. The tasks follow from `seed` alone, so all methods meet the same ones."""
    generator = generator_from("evaluation", seed, shots)
    at_once = TASKS_AT_ONCE[next(reptile.model.parameters()).device.type]
    right = 0
    for done in range(0, tasks, at_once):
        drawn = labelled_tasks(classes, min(at_once, tasks - done), shots + settings.queries, generator)
        right += int((query_logits(reptile, drawn, settings, shots=shots).argmax(-1) == torch.arange(WAYS)).sum())
    return 100 * right / (tasks * settings.queries * WAYS)


def query_logits(reptile: Reptile, tasks: Tensor, settings: Settings, *, shots: int) -> Tensor:
    """Fine-tunes on each task's first `shots` rounds of images and scores the rest: (tasks, queries, WAYS, WAYS)."""
    archive = Archive(reptile.model, tasks[0, 0], ways=WAYS)
    tasks = tasks.to(archive.device, archive.dtype)
    support, labels = with_labels(tasks[:, :shots])
    batch_size = settings.evaluation_batch if shots > 1 else WAYS
    # A task's images are in random order already, so one sequence of batches serves them all.
    batches = mini_batches(shots * WAYS, batch_size, settings.evaluation_steps, generator_from(0, "adapted"))
    bodies, heads = _fine_tune(archive, reptile, support, labels, batches.to(archive.device))

    def classify(images: Tensor) -> Tensor:
        return archive.logits(heads, archive.features(bodies, images))

    def classify_alone(queries: Tensor) -> Tensor:
        """Batch norm sees the support set and one query."""
        return torch.stack([classify(torch.cat([support, query], 1))[:, -1] for query in queries.split(1, 1)], 1)

    with torch.no_grad():
        score = classify if settings.transductive else classify_alone
        return torch.stack([score(queries) for queries in tasks[:, shots:].unbind(1)], 1).cpu()


def _fine_tune(archive: Archive, reptile: Reptile, support: Tensor, labels: Tensor, batches: Tensor) -> list[Tensor]:
    """As `Reptile.adapted` does: every task starts from the Adam state that pre-training left."""

    def for_each_task(parts: tuple[Tensor, Tensor | None]) -> list[Tensor]:
        return [part.repeat(len(support), 1) for part in parts if part is not None]

    bodies, heads = weights = [part.requires_grad_() for part in for_each_task((archive.body, archive.head))]
    adam = torch.optim.Adam(weights, reptile.optimizer.defaults["lr"], reptile.optimizer.defaults["betas"])
    if reptile.optimizer.state:
        states = {name: reptile.optimizer.state[p] for name, p in reptile.model.named_parameters()}
        squares = for_each_task(archive.flatten({name: state["exp_avg_sq"] for name, state in states.items()}))
        step = next(iter(states.values()))["step"]
        for weight, square in zip(weights, squares, strict=True):
            adam.state[weight] = {"step": step.clone(), "exp_avg": torch.zeros_like(square), "exp_avg_sq": square}
    for rows in batches:
        adam.zero_grad()
        cross_entropy(archive.logits(heads, archive.features(bodies, support[:, rows])), labels[:, rows]).backward()
        adam.step()
    return weights
