"""The four sets and the three routes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from common import data
from common.frozen import sets
from common.frozen.models import small_resnet
from common.harness import Cell, Options
from common.optional_data import try_loading

FROZEN, TUNED, SCRATCH = "frozen backbone", "backbone after train_encoder", "train_encoder from scratch"
_MOST_CLASSES, _MOST_IMAGES = 20, 2000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A route, and the size of the task.

    Attributes:
        backbone: Whether the route starts from the pretrained backbone.
        size: In pixels. None leaves it to the model, which means 224 for the backbone and 28 from scratch.
        images: At most this many are scored, and as many others go to the classifier, labelled or not.
        encoders: How many are trained. The seeds take them in turn, and each draws labels of its own.
    """

    backbone: bool = True
    steps: int = 0
    batch_size: int = 64
    size: int | None = None
    images: int
    encoders: int


def _test_classes(name: str, root: Path | None) -> data.Data:
    loaded = data.load(name, root, size=224 if name == "cub" else None)
    return data.Data(f"{loaded.label}, test classes", loaded.fingerprint, {"all": loaded["test"]})


_SETS: dict[str, Callable[[Path | None], data.Data]] = {
    "EuroSAT": sets.eurosat,
    "PACS sketches": partial(sets.pacs, domain="sketch"),
    "Omniglot": partial(_test_classes, "omniglot"),
    "Birds": partial(_test_classes, "cub"),
}
_TASK = {
    "smoke": Settings(size=16, images=200, encoders=1),
    "cpu": Settings(images=300, encoders=1),
    "paper": Settings(images=800, encoders=5),
}
_TUNING = {"smoke": (2, 8), "cpu": (25, 12), "paper": (1500, 64)}  # steps, and images in each


def parts_of(images: data.ImageSet, most: int) -> dict[str, data.ImageSet]:
    """`train_encoder` learns from three fifths of each class. The classifier's task has at most 20 of the classes."""
    place = images.labels.argsort(stable=True).argsort() % 5
    seen, unseen = images.take(place < 3), images.take(place >= 3)
    count = len(images.class_names)
    classes = range(0, count, max(count // _MOST_CLASSES, 1))[:_MOST_CLASSES]

    def of_the_task(part: data.ImageSet) -> data.ImageSet:
        part = part.with_classes(classes).sample(len(part))
        return part.take(torch.cat([rows[: most // len(classes)] for rows in data.class_members(part.labels)]))

    return {"unlabelled": seen.sample(_MOST_IMAGES), "pool": of_the_task(seen), "scored": of_the_task(unseen)}


def cells(options: Options) -> Iterator[Cell]:
    weights, (steps, batch_size) = small_resnet(options.scale), _TUNING[options.scale]
    from_scratch = 2 if options.scale == "smoke" else 1500
    variants = {
        FROZEN: {},
        TUNED: {"steps": steps, "batch_size": batch_size},
        SCRATCH: {"backbone": False, "steps": from_scratch},
    }
    settings = _TASK[options.scale]
    departures = (
        f"from neither paper; at most {_MOST_CLASSES} classes and {settings.images} scored images; the backbone trains "
        f"for {steps:,} steps of {batch_size} images, and the new encoder for {from_scratch:,} of 64"
    )
    for name, load in _SETS.items():
        if images := try_loading(name, options, load):
            yield Cell(name=name, data=[images, weights], settings=settings, variants=variants, departures=departures)
