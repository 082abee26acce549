"""Zero-shot domain adaptation between digit sets: Tables 1 and 4 of Uniform Priors.

A network is trained on one set and scored on another's test images. Only ADDA sees target images, without their
labels. Nothing is tuned: all settings are those of ADDA and of the paper. "feature L2" is our control, which shows
how much of a gain comes from merely keeping the features small.
"""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal
from torch.nn.functional import cross_entropy

from common import data
from common.digits import LENET, RESNET, SIDE, network
from common.harness import Batches, Benchmark, Cell, Claim, Options, Run, added_setting, main
from common.networks import accuracy
from common.optional_data import present
from common.own_weight import with_weight_flag
from uniform_prior import Adversarial, FeatureL2, UniformityRegularizer
from uniform_prior.adapters.adda import Adda


@dataclass(frozen=True)
class Settings:
    """The defaults are the paper's protocol."""

    backbone: str = LENET
    resnet_width: int = 64
    source_images: int | None = None  # None takes all
    target_images: int | None = None  # unlabelled, for ADDA
    test_images: int | None = None
    steps: int = 10_000
    batch: int = 128
    lr: float = 1e-3
    weight_decay: float = 2.5e-5
    uniformity: float = 0.0
    prior_variance: float | None = None  # of a Gaussian prior; None is U(-1, 1)
    feature_l2: float = 0.0
    adda_steps: int = 0
    adda_lr: float = 2e-4
    authors_recipe: bool = added_setting(False)
    curve: bool = added_setting(False)  # of the accuracy on the target, on which nothing is chosen


VARIANTS: dict[str, dict[str, Any]] = {"none": {}, "uniformity": {"uniformity": 0.1}, "feature L2": {"feature_l2": 0.1}}
GAUSSIANS = {f"N(0, {variance:g})": {"uniformity": 0.1, "prior_variance": variance} for variance in (0.1, 1, 5, 10)}
ADDA_VARIANTS = {name: VARIANTS[name] for name in ("none", "uniformity")}
CHUNK = 125  # the authors' 128 does not divide LeNet's 500 features
SUBSETS = {"MNIST": 2000, "USPS": 1800}  # ADDA's protocol between these two; from SVHN it takes whole sets
PAIRS = [("MNIST", "USPS"), ("USPS", "MNIST"), ("SVHN", "MNIST")]

# For each scale: LeNet's settings, ResNet-18's, and ADDA's steps.
SMOKE = Settings(resnet_width=4, steps=20, batch=16, test_images=100)
SCALES = {
    "smoke": (SMOKE, replace(SMOKE, backbone=RESNET, steps=3), 5),
    "cpu": (Settings(steps=3000, batch=64), Settings(RESNET, resnet_width=16, steps=3000, batch=32), 2000),
    "paper": (Settings(), Settings(RESNET), 10_000),
}


def cells(options: Options) -> Iterator[Cell]:
    lenet, resnet, adda_steps = SCALES[options.scale]
    sets = load_sets(options)
    pairs = [(source, target) for source, target in PAIRS if source in sets]

    def cell(method: str, source: str, target: str, settings: Settings, variants: dict[str, Any]) -> Cell:
        if {source, target} == set(SUBSETS):
            settings = replace(settings, source_images=SUBSETS[source], target_images=SUBSETS[target])
        name, used = f"{method} {source}→{target}", [sets[source], sets[target]]
        return Cell(name=name, data=used, settings=settings, variants=variants, departures=departures(settings))

    for source, target in pairs:
        yield cell(LENET, source, target, lenet, VARIANTS)
    for source, target in pairs:
        sweeps = source == "USPS" or (source == "MNIST" and options.scale != "smoke")
        yield cell(RESNET, source, target, resnet, VARIANTS | GAUSSIANS if sweeps else VARIANTS)
    for source, target in pairs:
        yield cell("ADDA", source, target, replace(lenet, adda_steps=adda_steps), ADDA_VARIANTS)
    for target in SUBSETS:
        yield cell(RESNET, target, target, resnet, {"target only": {}})


def load_sets(options: Options) -> dict[str, data.Data]:
    sets = {name: data.load(name.lower(), options.data, size=SIDE, channels=1) for name in SUBSETS}
    if options.scale != "smoke":
        sets |= {name.upper(): found for name, found in present(["svhn"], options, size=SIDE, channels=1).items()}
    return sets


def departures(settings: Settings) -> str:
    paper, notes = Settings(), []
    if (settings.steps, settings.batch) != (paper.steps, paper.batch):
        notes.append(f"{settings.steps:,} steps of {settings.batch} images, not {paper.steps:,} of {paper.batch}")
    if 0 < settings.adda_steps < paper.steps:
        notes.append(f"{settings.adda_steps:,} steps of adaptation, not {paper.steps:,}")
    if settings.backbone == RESNET:
        width = f"{8 * settings.resnet_width} features wide, not 512; " * (settings.resnet_width != paper.resnet_width)
        notes.append(f"{width}LeNet's settings, as the paper gives none for ResNet-18")
    return "; ".join(notes)


def subset(split: data.ImageSet, count: int | None, seed: int) -> data.ImageSet:
    return split if count is None else split.sample(count, seed=seed)


def regularizer(model: nn.Sequential, run: Run[Settings]) -> UniformityRegularizer | None:
    if run.settings.feature_l2:
        return UniformityRegularizer(model[0], weight=run.settings.feature_l2, divergence=FeatureL2())
    if not run.settings.uniformity:
        return None
    variance = run.settings.prior_variance
    prior = None if variance is None else Normal(0.0, math.sqrt(variance))
    divergence = Adversarial.for_metric_learning(chunk=CHUNK) if run.settings.authors_recipe else Adversarial()
    weight = run.settings.uniformity
    return UniformityRegularizer(model[0], weight=weight, prior=prior, divergence=divergence, seed=run.seed)


def train_on_source(run: Run[Settings]) -> dict[str, Any]:
    settings = run.settings
    source = subset(run.data[0]["train"], settings.source_images, run.seed).to(run.device)
    batches = Batches(len(source), settings.batch, seed=run.seed, device=run.device)
    model = network(settings.backbone, settings.resnet_width, run.device)
    reg = regularizer(model, run)
    optimizer = torch.optim.Adam(model.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True)

    def step(index: int) -> Tensor:
        loss = cross_entropy(model(source.images[batches[index]] / 255), source.labels[batches[index]])
        optimizer.zero_grad()
        (loss if reg is None else loss + reg()).backward()
        optimizer.step()
        return loss

    def on_target() -> dict[str, float]:
        return {"test": accuracy(model, subset(run.data[1]["test"], settings.test_images, seed=0))}

    state = {"model": model, "optimizer": optimizer, "reg": reg if settings.uniformity else None}  # L2 has no state
    run.fit(step, steps=settings.steps, state=state, stage="source", monitor=on_target if settings.curve else None)
    return {"model": model.state_dict(), "reg": None if reg is None else reg.state_dict()}


def adapt(model: nn.Sequential, reg_state: Any, run: Run[Settings]) -> None:
    """As in ADDA's code the discriminator sees the ten logits. The regularizer carries on from the source stage."""
    settings = run.settings
    source = subset(run.data[0]["train"], settings.source_images, run.seed).to(run.device)
    target = subset(run.data[1]["train"], settings.target_images, run.seed).to(run.device)
    source_batches = Batches(len(source), settings.batch, seed=run.seed, device=run.device, stream=1)
    target_batches = Batches(len(target), settings.batch, seed=run.seed, device=run.device, stream=2)
    reg = regularizer(model, run)
    if reg is not None:
        reg.load_state_dict(reg_state)
    adda = Adda(model, regularizer=reg, lr=settings.adda_lr, seed=run.seed)

    def step(index: int) -> Tensor:
        images = source.images[source_batches[index]] / 255, target.images[target_batches[index]] / 255
        return adda.step(*images)["encoder_loss"]

    run.fit(step, steps=settings.adda_steps, state={"adda": adda}, stage="adaptation", judged=False)


def run(run: Run[Settings]) -> dict[str, float]:
    settings = run.settings
    if settings.backbone == LENET and not settings.curve:  # ADDA starts from the very network that is scored without it
        key = asdict(replace(settings, adda_steps=0)) | {"seed": run.seed}
        trained = run.cached(key, train_on_source, data=run.data[:1])
    else:
        trained = train_on_source(run)
    model = network(settings.backbone, settings.resnet_width, run.device)
    model.load_state_dict(trained["model"])

    count = 100 if run.dry_run else settings.test_images
    source_test, target_test = (subset(digits["test"], count, seed=0) for digits in run.data)
    source_accuracy = accuracy(model, source_test)
    if settings.adda_steps:
        adapt(model, trained["reg"], run)
    return {"accuracy": accuracy(model, target_test), "source_accuracy": source_accuracy}


TABLE_4 = {  # without and with the regularizer, for each of PAIRS
    LENET: [(75.2, 79.6), (57.1, 62.6), (60.1, 65.8)],
    RESNET: [(49.0, 67.2), (42.8, 56.2), (69.7, 71.3)],
    "ADDA": [(89.4, 93.5), (90.1, 94.8), (76.0, 81.6)],
}
TABLE_1 = {  # for each of GAUSSIANS
    "ResNet-18 MNIST→USPS": (43.98, 43.45, 56.45, 59.80),
    "ResNet-18 USPS→MNIST": (27.23, 26.02, 37.96, 43.76),
}
TABLE_4_CELLS = {
    f"{method} {source}→{target}": figures
    for method, row in TABLE_4.items()
    for (source, target), figures in zip(PAIRS, row, strict=True)
}
_helps = partial(Claim, "Table 4", question="Does the regularizer raise accuracy on another set of digits?")
_wider_helps = partial(Claim, "Table 1", question="Does a wider Gaussian prior raise accuracy on other digits?")

BENCHMARK = Benchmark(
    name="zsda_digits",
    title="Zero-shot domain adaptation between digit sets",
    cells=cells,
    run=run,
    metrics={"accuracy": "Accuracy on the target's test images (%)"},
    seeds={"smoke": 1, "cpu": 5, "paper": 5},
    paper={
        **{(cell, "none"): figures[0] for cell, figures in TABLE_4_CELLS.items()},
        **{(cell, "uniformity"): figures[1] for cell, figures in TABLE_4_CELLS.items()},
        **{(cell, name): figure for cell in TABLE_1 for name, figure in zip(GAUSSIANS, TABLE_1[cell], strict=True)},
        ("ResNet-18 USPS→USPS", "target only"): 98.1,
        ("ResNet-18 MNIST→MNIST", "target only"): 99.8,
    },
    claims=[
        # Without target labels no curve shows whether ADDA has finished, so a shortened run refutes nothing.
        *(_helps(cell, "uniformity", "none", needs_paper_scale="ADDA" in cell) for cell in TABLE_4_CELLS),
        *(_wider_helps(cell, "N(0, 10)", "N(0, 0.1)") for cell in TABLE_1),
        *(Claim("Table 1", cell, "uniformity", "N(0, 10)") for cell in TABLE_1),
    ],
    revision=2,
)
BENCHMARK = with_weight_flag(BENCHMARK)

if __name__ == "__main__":
    main(BENCHMARK)
