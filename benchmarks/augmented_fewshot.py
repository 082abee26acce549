"""Few-shot learning without labels, from tasks whose classes are augmented views of images that the model confuses.

A Conv-4 learns as a prototypical network. Its features then classify unseen classes by the nearest class mean, with
batch norm on running statistics, so no query sees another.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from common.harness import Benchmark, Cell, Options, Run, main
from common.meta.networks import conv4, conv4_features, embed
from common.meta.optimization import Descent, Schedule
from common.nearest_mean import nearest_mean_accuracy
from common.optional_data import present
from uniform_prior import DivergentTaskSampler, UniformityRegularizer
from uniform_prior.tasks import AugmentedViews, Umtra
from uniform_prior.tasks.augmentation import preset_for


@dataclass(frozen=True, kw_only=True)
class Settings:
    dataset: str
    side: int
    width: int = 64
    strided: bool = True
    ways: int = 64
    steps: int = 3000
    lr: float = 5e-3
    temperature: float = 0.1
    confusers: int = 0
    pseudo_labels: float = 0.0
    memory: int = 8192
    umtra: bool = False
    uniformity: float = 0.0
    scored: str = "test"
    scored_tasks: int = 2000


RANDOM, CONFUSED = "random images", "confused images"
VARIANTS: dict[str, dict[str, Any]] = {
    RANDOM: {},
    CONFUSED: {"confusers": 3},
    "confused images, pseudo-labels": {"confusers": 3, "pseudo_labels": 0.5},
    "confused images, uniformity": {"confusers": 3, "uniformity": 0.1},
    "UMTRA's tasks": {"umtra": True},
}
CELLS = {"Omniglot": Settings(dataset="omniglot", side=28), "mini-ImageNet": Settings(dataset="mini_imagenet", side=32)}
SCALES: dict[str, dict[str, Any]] = {
    "smoke": {"side": 16, "width": 8, "ways": 8, "steps": 5, "scored_tasks": 10},
    "cpu": {},
    "paper": {"strided": False, "steps": 100_000, "scored_tasks": 10_000},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--validate", action="store_true", help="score the validation classes, to choose settings")


def cells(options: Options) -> Iterator[Cell]:
    for name, base in CELLS.items():
        settings = replace(base, scored="val" if options.validate else "test", **SCALES[options.scale])
        if (options.scale, name) == ("paper", "mini-ImageNet"):
            settings = replace(settings, side=84)
        if not (found := present([settings.dataset], options, size=settings.side)):
            continue
        yield Cell(
            name=f"{name}, validation classes" if options.validate else name,
            data=list(found.values()),
            settings=settings,
            variants=VARIANTS,
            baselines={variant: CONFUSED for variant in VARIANTS if variant.startswith(f"{CONFUSED},")},
            departures=f"not the paper's method; {'strided ' * settings.strided}Conv-4 at {settings.side} px, "
            f"{settings.steps:,} tasks of {settings.ways} classes and two views; not transductive",
        )


def sampler(images: Tensor, encoder: nn.Module, run: Run[Settings]) -> DivergentTaskSampler:
    settings = run.settings
    views = AugmentedViews(confusers=settings.confusers, pseudo_labels=settings.pseudo_labels, memory=settings.memory)
    strategy = Umtra(preset_for(images)) if settings.umtra else views
    shape: dict[str, Any] = {"ways": settings.ways, "shots": 1, "test_shots": 1, "num_tasks": settings.steps}
    return DivergentTaskSampler(images, encoder, strategy=strategy, seed=run.seed, **shape)


def prototypical_loss(embeddings: Tensor, temperature: float) -> Tensor:
    """One shot and one query a class, which take turns as the prototype."""
    support, query = normalize(embeddings).chunk(2)
    logits, labels = query @ support.T / temperature, torch.arange(len(query), device=query.device)
    return (cross_entropy(logits, labels) + cross_entropy(logits.T, labels)) / 2


def run(run: Run[Settings]) -> dict[str, float]:
    settings, images = run.settings, run.data[0]["train"].images
    if settings.dataset == "omniglot":
        images = torch.cat([images.rot90(turns, (2, 3)) for turns in range(4)])
    encoder = conv4(images.shape[1], settings.width, strided=settings.strided)
    width = conv4_features(settings.width, settings.side, strided=settings.strided)
    projector = nn.Sequential(nn.Linear(width, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 128))
    model = nn.Sequential(encoder, projector).to(run.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    tasks = sampler(images, encoder, run)
    reg = UniformityRegularizer(weight=settings.uniformity, seed=run.seed) if settings.uniformity else None
    descent = Descent(model.parameters(), Schedule(steps=settings.steps, lr=settings.lr), weight_decay=0.0)

    def step(index: int) -> Tensor:
        task = tasks[index]
        views = torch.cat([task[part][:][0] for part in ("train", "test")])
        features = encoder(views.to(run.device, memory_format=torch.channels_last))
        loss = prototypical_loss(projector(features), settings.temperature)
        descent.step(loss if reg is None else loss + reg(features))
        return loss

    def accuracies(split: str, tasks: int, *shots: int) -> list[float]:
        scored = run.data[0][split]
        features = normalize(embed(encoder, scored.images, run.device))
        return [nearest_mean_accuracy(features, scored.labels, shots=n, tasks=tasks, seed=run.seed) for n in shots]

    state = {"model": model, "tasks": tasks, "reg": reg, **descent.state}
    validation_tasks = math.ceil(settings.scored_tasks / 4)
    run.fit(step, steps=settings.steps, state=state, validate=lambda: accuracies("val", validation_tasks, 1)[0])
    return dict(zip(("1-shot", "5-shot"), accuracies(settings.scored, settings.scored_tasks, 1, 5), strict=True))


BENCHMARK = Benchmark(
    name="augmented_fewshot",
    title="Five-way few-shot learning without labels, from augmented views",
    cells=cells,
    run=run,
    metrics={"1-shot": "1-shot accuracy (%)", "5-shot": "5-shot accuracy (%)"},
    add_arguments=add_arguments,
)

if __name__ == "__main__":
    main(BENCHMARK)
