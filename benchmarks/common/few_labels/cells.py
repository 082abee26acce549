"""The cases of transfer.py, with pixels as features and with sketches beside them, and each case's features."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from common import data
from common.frozen import sets
from common.frozen.models import RESNET_18, weights_of
from common.harness import Cell, Options, Run
from common.optional_data import try_loading
from common.transfer import cells as transfer
from common.transfer import features
from common.transfer.cases import OUR_ENCODER

PIXELS = "pixels"


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    size: tuple[int, int]
    steps: int = 0  # that our own encoder trains for
    tunes: bool  # False for a case that is held out
    method: str = ""


def cells(options: Options, **compared: Any) -> Iterator[Cell]:
    """`compared` holds every cell's variants and baselines."""
    for cell in transfer.cells(options):
        shared = {name: getattr(cell.settings, name) for name in ("model", "size", "steps", "tunes")}
        yield replace(cell, settings=Settings(**shared), **compared)
    if options.images is not None or options.scale == "smoke":
        return
    if digits := try_loading("USPS", options, lambda root: data.load("usps", root, size=16)):
        read = [features.from_images(digits).capped(200)]
        settings = Settings(model=PIXELS, size=(16, 16), tunes=True)
        yield Cell(name="Pixels on USPS", data=read, settings=settings, **compared)
    if sketches := try_loading("PACS", options, lambda root: sets.pacs(root, "sketch")):
        both = (features.from_images(sketches), weights_of(RESNET_18))
        settings = Settings(model=RESNET_18, size=(128, 128), tunes=False)
        yield Cell(name="ResNet-18 on PACS sketches", data=both, settings=settings, **compared)


def rows_and_labels(run: Run[Settings]) -> tuple[Tensor, Tensor]:
    """Our own encoder is trained on the first half of the classes, so its tasks come from the second."""
    settings, inputs = run.settings, run.data[0]
    if settings.model == PIXELS:
        return inputs.items.flatten(1) / 255, inputs.labels
    if settings.model == OUR_ENCODER:
        seen = inputs.in_first_half
        key = [settings.model, settings.steps]
        rows = run.cached(key, lambda _: features.own_features(inputs, seen, settings.steps, run.device))
        return rows[~seen], inputs.labels[~seen]
    key = [settings.model, settings.size]
    rows = run.cached(key, lambda _: features.pretrained_features(run.data[1], inputs, settings.size, run.device))
    return rows, inputs.labels
