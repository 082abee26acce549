"""The cells that the flags ask for: the fixed cases, or a user's own images and model."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import timm

from common import data
from common.dml import backbones
from common.frozen.models import RESNET_18, weights_of
from common.harness import Cell, Options
from common.nearest_mean import WAYS
from common.optional_data import try_loading
from common.transfer import features
from common.transfer.cases import CASES, OUR_ENCODER, SETS, Case
from common.transfer.methods import AMONG_FITTED, METHODS, NOTHING

_SMOKE_MODEL, _SMOKE_SIZE = "test_resnet", 32
_PER_CLASS = {"smoke": 8, "cpu": 100, "paper": 600}  # at the cpu scale, of a user's images only
_STEPS = {"smoke": 2, "cpu": 400, "paper": 4000}
_TASKS = {"smoke": 20, "cpu": 2000, "paper": 10_000}
_FEWEST_CLASSES, _FEWEST_ROWS = 2, 20  # in each half


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    size: tuple[int, int]  # of the images, as the model gets them
    steps: int  # that our own encoder trains for
    tasks: int
    tunes: bool  # whether the baselines' settings are chosen on this case, with its halves exchanged
    method: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    images = "your own folder or archive, with a subfolder for each of at least four classes"
    add("--images", type=Path, metavar="DIR", help=f"{images}; 100 images per class are read, or 600 at --scale paper")
    add("--backbone", metavar="NAME", help=f"any timm model, for --images (default: {RESNET_18})")
    add("--weights", type=Path, metavar="FILE", help="its .safetensors file (default: from the Hugging Face Hub)")
    add("--size", type=int, metavar="PIXELS", help="the side of its images (default: the model's own)")


def cells(options: Options) -> Iterator[Cell]:
    if options.images is not None:
        yield _own_cell(options)
        return
    if options.backbone or options.weights or options.size is not None:
        raise ValueError("--backbone, --weights and --size describe a run on your own images. Add --images DIR.")
    smoke, weights, missing = options.scale == "smoke", cache(weights_of), set()
    for case in [Case(_SMOKE_MODEL, "cub"), Case(OUR_ENCODER, "cub")] if smoke else CASES:
        if case.data in missing:
            continue
        if not (found := try_loading(SETS[case.data].title, options, partial(_inputs, case, options.scale))):
            missing.add(case.data)
            continue
        size, inputs = found
        load = backbones.random_weights if smoke else weights
        model = [] if case.model == OUR_ENCODER else [load(case.model)]
        yield _cell(case.name, case.model, size, [inputs, *model], options, tunes=not case.held_out)


def _inputs(case: Case, scale: str, root: Path | None) -> tuple[tuple[int, int], features.Inputs]:
    """The size at which the model gets the images, and the inputs."""
    chosen, full = SETS[case.data], scale == "paper"
    per_class = chosen.per_class if scale == "cpu" else _PER_CLASS[scale]
    if case.model == OUR_ENCODER or scale == "smoke":
        stored = size = (_SMOKE_SIZE, _SMOKE_SIZE)
    else:
        stored, size = (224, 224) if full else chosen.size, features.input_size(case.model, case.data, full=full)
    inputs = features.load_set(case.data, root, stored, per_class)
    return size, inputs.capped(per_class, None if full else chosen.classes)


def _own_cell(options: Options) -> Cell:
    smoke = options.scale == "smoke"
    model = options.backbone or (_SMOKE_MODEL if smoke else RESNET_18)
    weights = backbones.random_weights(model)  # also refuses a name that timm does not know
    own_side = _SMOKE_SIZE if smoke else timm.get_pretrained_cfg(model).input_size[-1]  # type: ignore[union-attr]
    side = own_side if options.size is None else options.size
    if side < _SMOKE_SIZE:
        raise ValueError(f"--size must be at least {_SMOKE_SIZE}, but is {side}.")
    images = data.load_collection(options.images, size=side, per_class=_PER_CLASS[options.scale])
    inputs = features.from_images(images)
    for half in (inputs.in_first_half, ~inputs.in_first_half):
        if (inputs.labels[half].bincount() > 1).sum() < _FEWEST_CLASSES or half.sum() < _FEWEST_ROWS:
            raise ValueError(
                f"{options.images} has {len(inputs.labels)} images in {len(inputs.class_names)} classes. Half of the "
                f"classes are fitted on and half are scored, and each half needs {_FEWEST_ROWS} images and "
                f"{_FEWEST_CLASSES} classes of two or more. Add images or classes."
            )
    if (ways := int((inputs.labels[~inputs.in_first_half].bincount() > 1).sum())) < WAYS and options.rank == 0:
        print(f"Only {ways} classes are scored, so the 1-shot tasks are {ways}-way.", flush=True)
    if options.weights is not None:
        weights = backbones.weights_in(options.weights, model, (side, side))
    elif not smoke:
        weights = backbones.published_weights(model)
    name = f"{model.partition('.')[0]} on {options.images.resolve().name}"
    return _cell(name, model, (side, side), [inputs, weights], options, tunes=True)


def _cell(name: str, model: str, size: tuple[int, int], read: list, options: Options, *, tunes: bool) -> Cell:
    steps = _STEPS[options.scale] if model == OUR_ENCODER else 0
    # Our own encoder has trained on the rows that a search among the fitted classes would score.
    searchable = model != OUR_ENCODER and _has_rows_to_search(read[0])
    ablated = tunes and options.images is None
    chosen = {
        name: m for name, m in METHODS.items() if (searchable or not m.among_fitted) and (ablated or not m.ablates)
    }
    return Cell(
        name=name,
        data=read,
        settings=Settings(model=model, size=size, steps=steps, tasks=_TASKS[options.scale], tunes=tunes),
        variants={method: {"method": method} for method in chosen},
        baselines={name: name if m.ablates else NOTHING + AMONG_FITTED * m.among_fitted for name, m in chosen.items()},
    )


def _has_rows_to_search(inputs: features.Inputs) -> bool:
    parts = (part for tuning in (False, True) for part in inputs.fitted_and_scored(tuning=tuning, among_fitted=True))
    sizes = [inputs.labels[part].bincount() for part in parts]
    return all((each > 1).sum() >= _FEWEST_CLASSES and each.sum() >= _FEWEST_ROWS // 2 for each in sizes)
