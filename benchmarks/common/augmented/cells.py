"""The cells that measure `train_encoder`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from common import data
from common.augmented import kinds
from common.augmented.settings import RecipeSettings
from common.harness import Cell, Options
from common.optional_data import present, try_loading

OURS, SIMCLR, UMTRA = "train_encoder", "SimCLR", "UMTRA"
OMNIGLOT, MINI_IMAGENET = "Omniglot, standard split", "mini-ImageNet, equal time"
TUNING, HELD_OUT = "tuning", "held out"
Variants = dict[str, dict[str, Any]]

CONTROLS: Variants = {
    "raw pixels": {"method": "pixels"},
    "raw pixels, unit length": {"method": "unit pixels"},
    "untrained encoder": {"steps": 0},
}
# Their steps are set so that each takes at least as much processor time as ours.
PEERS: Variants = {
    SIMCLR: {"method": "simclr", "temperature": 0.07, "lr": 2e-3, "steps": 5200},
    UMTRA: {
        "method": "umtra",
        "inner_steps": 1,
        "width": 32,
        "lr": 2e-3,
        "steps": 6500,
        "bfloat16": False,
        "scored_tasks": 400,
    },
}
REGULARIZERS: Variants = {
    OURS: {},
    "with the paper's regularizer": {"regularizer": "adversarial", "uniformity": 0.1},
    "with SampleQuantile": {"regularizer": "sample quantile", "uniformity": 1.0},
}
SCALES: dict[str, dict[str, Any]] = {
    "smoke": {"ways": 8, "steps": 2, "scored_tasks": 10, "most_images": 24},
    "cpu": {},
    "paper": {"steps": 100_000, "scored_tasks": 10_000},
}
_SHORT_STEPS, _LONG_STEPS = 300, 4500


def recipe_cells(options: Options) -> Iterator[Cell]:
    scale, scored = SCALES[options.scale], "val" if options.validate else "test"
    suffix = ", validation classes" if options.validate else ""
    base = RecipeSettings(dataset="", side=kinds.SIDE, bfloat16=options.bfloat16, **scale)
    omniglot = replace(base, dataset="omniglot_vinyals", rotations=True, scored=scored)
    mini_imagenet = replace(base, dataset="mini_imagenet", scored=scored, steps=scale.get("steps", _LONG_STEPS))
    mini_imagenet = replace(mini_imagenet, side=16 if options.scale == "smoke" else 48)
    peers = {name: changes | scale for name, changes in PEERS.items()}
    for name, settings, others in ((OMNIGLOT, omniglot, {}), (MINI_IMAGENET, mini_imagenet, peers)):
        for images in present([settings.dataset], options, size=settings.side).values():
            variants: Variants = CONTROLS | {OURS: {}} | others
            yield _cell(name + suffix, images, settings, variants, baselines=dict.fromkeys(others, OURS))

    for role, loaders in ((TUNING, kinds.TUNING), (HELD_OUT, {} if options.validate else kinds.HELD_OUT)):
        for name, load in loaders.items():
            if found := try_loading(name, options, load):
                yield _cell(f"{name}, {role}", found, replace(base, dataset=name), CONTROLS | {OURS: {}})

    for name, settings in (("Omniglot", omniglot), ("CIFAR-FS", replace(base, dataset="cifar_fs"))):
        for images in present([settings.dataset], options, size=settings.side).values():
            short = replace(settings, scored="val", steps=scale.get("steps", _SHORT_STEPS))
            yield _cell(f"Regularizers, {name}'s validation classes", images, short, REGULARIZERS)


def _cell(name: str, images: data.Data, settings: RecipeSettings, variants: Variants, **more: Any) -> Cell:
    departures = f"not the paper's method; Conv-4 at {settings.side} px, {settings.steps:,} steps; not transductive"
    departures += ", except UMTRA" * (UMTRA in variants)
    return Cell(name=name, data=[images], settings=settings, variants=variants, departures=departures, **more)
