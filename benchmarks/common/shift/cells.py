"""A cell is one family of domains with one kind of features."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from common import data, digits
from common.frozen import models, sets
from common.harness import Options
from common.optional_data import try_loading
from common.shift.held_out import HELD_OUT
from common.shift.settings import DIGITS, EUROSAT, FINE_TUNED, FROZEN, PACS, Settings


@dataclass(frozen=True)
class _Scale:
    pacs_size: int  # in pixels
    fine_tuned_pacs_size: int
    per_class: int
    resnet_steps: int
    lenet_steps: int
    adda_steps: int
    asked: int


_SCALES = {
    "smoke": _Scale(32, 32, 16, 2, 2, 2, 3),
    "cpu": _Scale(128, 96, 200, 120, 600, 100, 20),
    "paper": _Scale(224, 224, 3000, 2000, 10_000, 10_000, 20),
}
_EUROSAT_SIZE = 64


def tuning_problems(options: Options) -> Iterator[tuple[Settings, list[Any]]]:
    """The settings and data of each cell. Pretrained weights come last in the data."""
    scale = _SCALES[options.scale]
    pacs_size, per_class = scale.pacs_size, scale.per_class
    weights = models.small_resnet(options.scale)
    loaders = {
        PACS: lambda root: [sets.pacs(root, d, size=pacs_size, per_class=per_class) for d in sets.PACS_DOMAINS],
        EUROSAT: lambda root: [sets.eurosat(root, per_class=per_class)],
        DIGITS: lambda root: [data.load(name, root, size=digits.SIDE, channels=1) for name in ("mnist", "usps")],
    }
    for family, load in loaders.items():
        if (images := try_loading(family, options, load)) is None:
            continue
        for features in (FROZEN, FINE_TUNED):
            size = pacs_size if features == FROZEN else scale.fine_tuned_pacs_size
            inputs: list[Any]
            if family == DIGITS and features != FROZEN:
                model, inputs = (digits.LENET, digits.SIDE, scale.lenet_steps, 64), images
            else:
                size = size if family == PACS else min(size, _EUROSAT_SIZE)
                model, inputs = (weights.model, size, scale.resnet_steps, 32), [*images, weights]
            yield Settings(family, features, *model, adda_steps=scale.adda_steps, asked=scale.asked), inputs


def held_out_problems(options: Options) -> Iterator[tuple[Settings, list[Any]]]:
    """They are the same at the cpu and the paper scale. The smoke scale downloads no model, so it has no text."""
    scale, smoke, weights_of = _SCALES[options.scale], options.scale == "smoke", cache(models.weights_of)
    for name, family in HELD_OUT.items():
        if (family.size or not smoke) and (found := try_loading(name, options, family.load)):
            weights = models.small_resnet(options.scale) if smoke else weights_of(family.model)
            size = scale.pacs_size if smoke else family.size
            settings = Settings(name, FROZEN, weights.model, size, adda_steps=scale.adda_steps, asked=scale.asked)
            yield settings, [*found, weights]
