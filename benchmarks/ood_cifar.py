"""CIFAR-10 under shifts, rotations and scaling that training never shows: Table 5 of Uniform Priors.

The paper draws new distortions for each model. Here they are drawn once, so every model sees the same test images.
It gives no training recipe, so all variants share one untuned recipe of ours, and the last weights are scored.
"feature L2" is our control, which shows how much of a gain comes from merely keeping the features small.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from common import data
from common.distortions import distorted
from common.harness import Batches, Benchmark, Cell, Claim, Options, Run, main
from common.networks import accuracy
from common.own_weight import with_weight_flag
from uniform_prior import Adversarial, FeatureL2, UniformityRegularizer

FULL_WIDTH = 64


@dataclass(frozen=True)
class Settings:
    """The defaults are the `paper` scale."""

    architecture: str = "ResNet-18"
    width: int = FULL_WIDTH  # of the first stage; each later stage doubles it
    steps: int = 35_000  # 100 epochs
    batch: int = 128
    lr: float = 3e-3
    weight_decay: float = 0.05
    scored_images: int | None = None  # None takes all
    uniformity: float = 0.0
    feature_l2: float = 0.0


TIMM_NAMES = {"ResNet-18": "resnet18", "WideResNet-50": "wide_resnet50_2", "ResNeXt-50": "resnext50_32x4d"}
VARIANTS: dict[str, dict[str, Any]] = {"none": {}, "uniformity": {"uniformity": 0.1}, "feature L2": {"feature_l2": 0.1}}
SCALES = {
    "smoke": Settings(width=2, steps=2, batch=16, scored_images=50),
    "cpu": Settings(width=16, steps=1100),
    "paper": Settings(),
}


def cells(options: Options) -> Iterator[Cell]:
    cifar = data.load("cifar10", options.data)
    for architecture in TIMM_NAMES:
        settings = replace(SCALES[options.scale], architecture=architecture)
        if options.scale == "cpu" and architecture != "ResNet-18":  # a bottleneck block gives four times its width
            settings = replace(settings, width=settings.width // 2)
        departures = f"our recipe, as the paper gives none: {settings.steps:,} AdamW steps of {settings.batch} images"
        if settings.width != FULL_WIDTH:
            departures += f"; stages 1/{FULL_WIDTH // settings.width} as wide"
        yield Cell(name=architecture, data=[cifar], settings=settings, variants=VARIANTS, departures=departures)


def network(settings: Settings, classes: int) -> nn.Module:
    """The standard network with its ImageNet stem, from random weights. A narrower ResNeXt has fewer groups."""
    import timm  # slow to import

    width = settings.width
    shape: dict[str, Any] = {"channels": (width, 2 * width, 4 * width, 8 * width)}
    if settings.architecture == "ResNeXt-50":
        shape |= {"cardinality": width // 2, "base_width": 4 * FULL_WIDTH // width}
    return timm.create_model(TIMM_NAMES[settings.architecture], num_classes=classes, **shape)


def inputs(pixels: Tensor) -> Tensor:
    return (pixels - 127.5) / 64


def hold_out(split: data.ImageSet) -> tuple[data.ImageSet, data.ImageSet]:
    """Nine tenths to train on and a tenth to validate, the same for every run. Convergence is judged on the tenth."""
    shuffled, tenth = split.sample(len(split)), len(split) // 10
    return shuffled.take(slice(tenth, None)), shuffled.take(slice(tenth))


def learning_rate(step: int, settings: Settings) -> float:
    """A warm-up over a twentieth of the steps, under a cosine that falls to zero."""
    return settings.lr * min(1, 20 * (step + 1) / settings.steps) * (1 + math.cos(math.pi * step / settings.steps)) / 2


def train(model: nn.Module, training: data.ImageSet, validation: data.ImageSet, run: Run[Settings]) -> None:
    settings: Settings = run.settings
    # Mirror images are the only augmentation: the usual random crops are the very shifts that the test holds back.
    pixels = torch.cat([training.images, training.images.flip(-1)]).to(run.device)
    labels = training.labels.repeat(2).to(run.device)
    batches = Batches(len(labels), settings.batch, seed=run.seed, device=run.device)
    pool = model.get_submodule("global_pool")
    weight, divergence = (
        (settings.feature_l2, FeatureL2()) if settings.feature_l2 else (settings.uniformity, Adversarial())
    )
    reg = UniformityRegularizer(pool, weight=weight, divergence=divergence, seed=run.seed) if weight else None
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True)

    def step(index: int) -> Tensor:
        loss = cross_entropy(model(inputs(pixels[batches[index]])), labels[batches[index]])
        optimizer.param_groups[0]["lr"] = learning_rate(index, settings)
        optimizer.zero_grad()
        (loss if reg is None else loss + reg()).backward()
        optimizer.step()
        return loss

    state = {"model": model, "optimizer": optimizer, "reg": reg if settings.uniformity else None}  # L2 has no state
    run.fit(step, steps=settings.steps, state=state, validate=lambda: accuracy(model, validation, inputs))


def run(run: Run[Settings]) -> dict[str, float]:
    training, validation = hold_out(run.data[0]["train"])
    scored = slice(10 if run.dry_run else run.settings.scored_images)
    validation, test = validation.take(scored), run.data[0]["test"].take(scored)
    model = network(run.settings, len(training.class_names)).to(run.device)
    if run.settings.width >= 16:  # faster, but with fewer channels torch's CPU kernel for the shortcuts can crash
        model.to(memory_format=torch.channels_last)
    train(model, training, validation, run)
    return {"accuracy": accuracy(model, distorted(test), inputs), "clean_accuracy": accuracy(model, test, inputs)}


QUESTION = "Does the regularizer raise accuracy on distorted CIFAR-10?"
TABLE_5 = {"ResNet-18": (35.6, 41.3), "WideResNet-50": (39.6, 43.9), "ResNeXt-50": (40.1, 43.8)}

BENCHMARK = Benchmark(
    name="ood_cifar",
    title="CIFAR-10 under shifts, rotations and scaling",
    cells=cells,
    run=run,
    metrics={
        "accuracy": "Accuracy on distorted test images (%)",
        "clean_accuracy": "Accuracy on plain test images (%)",
    },
    paper={
        (cell, variant): figure
        for cell, figures in TABLE_5.items()
        for variant, figure in zip(("none", "uniformity"), figures, strict=True)
    },
    claims=[Claim("Table 5", cell, "uniformity", "none", question=QUESTION) for cell in TABLE_5],
)
BENCHMARK = with_weight_flag(BENCHMARK)

if __name__ == "__main__":
    main(BENCHMARK)
