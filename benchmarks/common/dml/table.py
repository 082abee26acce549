"""The cells, claims and flags of Table 3, for either data set."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from common import data
from common.dml import after_training, backbones, own_folder
from common.dml.feature_maps import figures
from common.dml.objectives import OBJECTIVES
from common.dml.settings import (
    BASELINE,
    DEFAULT,
    KEEPING_PACE,
    LOSS_REVISIONS,
    REGULARIZED,
    SCHEDULES,
    VARIANTS,
    AfterTraining,
    Settings,
)
from common.dml.training import LEARNING_RATE, train_and_score, training_classes
from common.harness import Benchmark, Cell, Claim, Options, Run
from common.own_weight import with_weight_flag

Change = Callable[[Settings, data.ImageSet], Settings]  # from a cell's settings and its training half

PAPER = Settings()
SCHEDULED, INCEPTION = "multi-similarity, scheduled", "multi-similarity, Inception/512"
LITERATURE: dict[str, dict[str, Any]] = {
    SCHEDULED: {"schedule": "step"},
    INCEPTION: {"schedule": "step", "backbone": "inception_v3.tv_in1k", "embedding": 512},
}
# Each script adds what suits its images.
CPU = Settings(
    backbone="resnet18.a1_in1k",
    smallest_crop=0.5,
    cached_views=4,
    epochs=3,
    speedup=50,
    schedule="cosine",
    evaluations=5,
)
_OURS: dict[str, dict[str, float]] = {DEFAULT: {"default_regularizer": True}}
FULL_LENGTH = "multi-similarity, resnet18/128, full length"
SMOKE = replace(
    CPU,
    backbone="test_resnet",
    embedding=16,
    stored_size=(36, 36),
    size=(32, 32),
    cached_views=2,
    batch=24,
    epochs=2,
    speedup=100,
    evaluations=2,
)


def benchmark(
    *,
    name: str,
    subject: str,
    data_set: str,
    cpu: Settings,
    paper: Mapping[tuple[str, str], Mapping[str, float]],
    cpu_cells: Mapping[str, Change] | None = None,
) -> Benchmark:
    """`cpu_cells` changes cells of the `cpu` scale, by name. Under a new name it adds one, from the settings `cpu`."""
    # In a few epochs at its own rate the discriminator hardly learns, so a short run cannot refute a claim.
    gain = partial(Claim, variant=REGULARIZED, baseline=BASELINE, needs_paper_scale=True, full_length_cell=FULL_LENGTH)
    raises = f"Does the regularizer raise {{}} on {subject}?"
    declared = Benchmark(
        name=name,
        title=f"Deep metric learning, by default on {subject}",
        cells=partial(_cells, data_set, {"smoke": SMOKE, "cpu": cpu, "paper": PAPER}, cpu_cells or {}),
        run=_run,
        metrics={
            "recall@1": "Recall@1 (%)",
            "nmi": "NMI (%)",
            "density": "Density of the training features",
            "spectral_decay": "Spectral decay of the training embeddings",
        },
        paper=paper,
        claims=[
            *(gain("Table 3.1", loss, metric="recall@1") for loss in OBJECTIVES),
            # Our copy of the paper lacks that table's Recall@1.
            *(gain("Table 3.1", loss, metric="nmi", question=raises.format("NMI")) for loss in OBJECTIVES),
            *(gain("Table 3.2", cell, metric="recall@1", question=raises.format("Recall@1")) for cell in LITERATURE),
            # The paper does not say which loss it measured; this is the one that it takes further.
            gain("Section 4.6", "multi-similarity", metric="density", relative_gain=0.3),
        ],
        add_arguments=_add_arguments,
        figures=figures,
        captions={"umap": "UMAP maps of the training and test classes' features, with and without the regularizer"},
    )
    return with_weight_flag(declared)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", type=Path, metavar="DIR", help="your own images, with a folder a class")
    parser.add_argument("--backbone", metavar="NAME", help="any timm model, such as inception_v3.tv_in1k")
    parser.add_argument("--embedding", type=int, metavar="WIDTH", help="default: 128")
    parser.add_argument("--schedule", choices=SCHEDULES, help="of the learning rate; step is x0.3 after each third")
    weights = parser.add_mutually_exclusive_group().add_argument
    weights("--weights", type=Path, metavar="FILE", help="the backbone's .safetensors file, instead of a download")
    weights("--random-weights", action="store_true", help="no pretraining")


def _cells(
    data_set: str, scales: Mapping[str, Settings], cpu_cells: Mapping[str, Change], options: Options
) -> Iterator[Cell]:
    chosen = {
        flag: value for flag in ("backbone", "embedding", "schedule") if (value := vars(options)[flag]) is not None
    }
    base = replace(scales[options.scale], **chosen)
    if base.embedding < 2:
        raise ValueError(f"--embedding must be at least 2, not {base.embedding}.")
    if base.cached_views and not backbones.has_known_stages(base.backbone):
        base = replace(base, cached_views=0)
    table = {loss: replace(base, loss=loss, loss_revision=LOSS_REVISIONS.get(loss, 1)) for loss in OBJECTIVES}
    standard = not chosen and not options.weights and options.folder is None
    if standard and options.scale != "smoke":
        table |= {cell: replace(base, **changes) for cell, changes in LITERATURE.items()}

    own = options.folder is not None
    size = base.stored_size
    images = own_folder.load_halves(options.folder, size) if own else data.load(data_set, options.data, size=size)
    # Results on other images share a file with the paper's, but must neither replace them nor count as them.
    prefix = f"{images.label}, " if own else ""
    if training_classes(len(images["train"].class_names)) < 2:
        raise ValueError(f"{images.label} has too few training classes: 2 must train and 2 must validate.")
    if standard and options.scale == "cpu":
        table |= {cell: change(table.get(cell, base), images["train"]) for cell, change in cpu_cells.items()}
    weights_of = cache(lambda backbone: _weights(replace(base, backbone=backbone), options))
    for cell, settings in table.items():
        model = f"{settings.backbone.partition('.')[0]}/{settings.embedding}"
        schedule = "" if settings.schedule == "none" else f", {settings.schedule} schedule"
        yield Cell(
            name=cell if cell == FULL_LENGTH else f"{prefix}{settings.loss}, {model}{schedule}",
            data=[images, weights_of(settings.backbone)],
            settings=settings,
            variants=_variants(settings, cell, options.scale),
            stands_for=None if own else cell if cell in LITERATURE else settings.loss,
            departures=_departures(settings, cell),
        )
    yield Cell(
        name=f"{prefix}Uniformizer, {base.backbone.partition('.')[0]}",
        data=[images, weights_of(base.backbone)],
        settings=AfterTraining(**asdict(base)),
        variants=after_training.VARIANTS,
        baselines=after_training.BASELINES,
        departures=f"not in the paper; training is that of the {base.loss} experiment",
    )


def _run(run: Run[Settings]) -> dict[str, float]:
    return after_training.score(run) if isinstance(run.settings, AfterTraining) else train_and_score(run)


def _variants(settings: Settings, cell: str, scale: str) -> dict[str, dict[str, float]]:
    if scale != "cpu":
        return VARIANTS | _OURS
    if cell != "multi-similarity":
        return {name: VARIANTS[name] for name in (BASELINE, REGULARIZED)} | (_OURS if cell == FULL_LENGTH else {})
    mean_rate = LEARNING_RATE * settings.speedup / 2
    return VARIANTS | {KEEPING_PACE: VARIANTS[REGULARIZED] | {"discriminator_lr": mean_rate}} | _OURS


def _weights(settings: Settings, options: Options) -> backbones.Weights:
    if options.weights:
        return backbones.weights_in(options.weights.expanduser(), settings.backbone, settings.size)
    if options.random_weights or (options.scale == "smoke" and not options.backbone):
        return backbones.random_weights(settings.backbone)
    return backbones.published_weights(settings.backbone)


def _departures(settings: Settings, cell: str) -> str:
    notes = ["a fifth of the training classes validates and does not train"]
    if cell == INCEPTION:
        notes.append("Inception-V3 stands in for Inception-V1 with batch norm")
    elif (settings.backbone, settings.embedding) != (PAPER.backbone, PAPER.embedding):
        notes.append(f"{settings.backbone}/{settings.embedding} instead of {PAPER.backbone}/{PAPER.embedding}")
    if settings.size == PAPER.size:
        notes.append("random crops are cut from each image's central square")
    else:
        notes.append("{}x{} pixels".format(*settings.size))
    if settings.cached_views:
        notes.append(f"only the last block trains, on {settings.cached_views} fixed crops of each image")
    if settings.speedup == PAPER.speedup and settings.batch != PAPER.batch:
        notes.append(f"the paper's rates and number of steps, in batches of {settings.batch}")
    elif settings.epochs != PAPER.epochs:
        notes.append(
            f"{settings.epochs} epochs in batches of {settings.batch}, with learning rates {settings.speedup:g} times "
            "the paper's, while the discriminator keeps the paper's rate and so learns less than there"
        )
    if cell in LITERATURE:
        notes.append("the paper does not give its schedule, so the rate falls to 0.3 of itself after each third")
    elif settings.schedule != PAPER.schedule:
        notes.append(f"{settings.schedule} schedule")
    return "; ".join(notes)
