"""The cases on which no setting of any method is chosen. Each has frozen features and one source."""

import io
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import max_pool2d
from torchvision.transforms.v2 import functional as transforms

from common import data
from common.frozen import models, sets
from common.shift.domains import Domain, altered, divided, place_in_class

_SUPERCLASSES = (  # of CIFAR-100
    "beaver dolphin otter seal whale",
    "aquarium_fish flatfish ray shark trout",
    "orchid poppy rose sunflower tulip",
    "bottle bowl can cup plate",
    "apple mushroom orange pear sweet_pepper",
    "clock keyboard lamp telephone television",
    "bed chair couch table wardrobe",
    "bee beetle butterfly caterpillar cockroach",
    "bear leopard lion tiger wolf",
    "bridge castle house road skyscraper",
    "cloud forest mountain plain sea",
    "camel cattle chimpanzee elephant kangaroo",
    "fox porcupine possum raccoon skunk",
    "crab lobster snail spider worm",
    "baby boy girl man woman",
    "crocodile dinosaur lizard snake turtle",
    "hamster mouse rabbit shrew squirrel",
    "maple_tree oak_tree palm_tree pine_tree willow_tree",
    "bicycle bus motorcycle pickup_truck train",
    "lawn_mower rocket streetcar tank tractor",
)


def edges(images: Tensor) -> Tensor:
    """Dark lines on white."""
    grey = transforms.gaussian_blur(transforms.rgb_to_grayscale(images).float(), [3, 3])
    return (255 - 8 * torch.hypot(*torch.gradient(grey, dim=(2, 3)))).clamp(0, 255).byte()


def jpeg(images: Tensor) -> Tensor:
    def compressed(image: Tensor) -> Tensor:
        file = io.BytesIO()
        transforms.to_pil_image(image).save(file, "JPEG", quality=15)
        return transforms.pil_to_tensor(Image.open(file))

    return torch.stack([compressed(image) for image in images])


def pixelated(images: Tensor) -> Tensor:
    coarse = transforms.resize(images, [images.shape[2] // 4])
    return transforms.resize(coarse, [images.shape[2]], transforms.InterpolationMode.NEAREST)


def thick(images: Tensor) -> Tensor:
    """The ink is bright."""
    return max_pool2d(images.float(), 5, stride=1, padding=2).byte()


def typos(texts: Sequence[str], *, share: float) -> list[str]:
    """That share of the letters is dropped, doubled or replaced."""
    chance = random.Random(0)

    def typed(letter: str) -> str:
        slips = letter.isalpha() and chance.random() < share
        return chance.choice(["", 2 * letter, chance.choice("etaoinshrd")]) if slips else letter

    return ["".join(map(typed, text)) for text in texts]


def _altered_copies(found: Any, *, classes: int, per_class: int, **changes: Callable[[Any], Any]) -> list[Domain]:
    """Of evenly spaced classes, two fifths of the inputs train the head. The others, changed, are the targets."""
    if isinstance(found, sets.Texts):
        names = sorted(set(found.categories))
        every = Domain("", found.texts, torch.tensor([names.index(name) for name in found.categories]))
    else:
        every = Domain("", found["train"].images, found["train"].labels)
    kept = every.labels.unique()[:: max(1, len(every.labels.unique()) // classes)][:classes]
    some = every.take(torch.isin(every.labels, kept) & (place_in_class(every.labels) < per_class))
    return altered(divided("plain", some.inputs, torch.searchsorted(kept, some.labels), 2 / 5), changes)


def _subclasses(cifar: data.Data) -> list[Domain]:
    """The head learns each superclass from three of its classes, and meets the other two."""
    every = sets.whole(cifar)["all"]
    groups = [[every.class_names.index(n) for n in group.split() if n in every.class_names] for group in _SUPERCLASSES]

    def of(members: slice, per_class: int) -> tuple[Tensor, Tensor]:
        labels = torch.full_like(every.labels, -1)
        for label, group in enumerate(group for group in groups if len(group) > 1):
            labels[torch.isin(every.labels, torch.tensor(group[members]))] = label
        rows = (labels >= 0) & (place_in_class(every.labels) < per_class)
        return every.images[rows], labels[rows]

    return [divided("seen", *of(slice(0, None, 2), 32), 1 / 2), Domain("others", *of(slice(1, None, 2), 24))]


def _art_to_cartoons(art: data.Data, cartoons: data.Data) -> list[Domain]:
    source, target = art["all"], cartoons["all"]
    target = target.take(place_in_class(target.labels) < 80)
    return [divided("art", source.images, source.labels, 1 / 2), Domain("cartoon", target.images, target.labels)]


@dataclass(frozen=True)
class Family:
    model: str
    size: int  # of the images as the model gets them, or 0 for text
    load: Callable[[Path | None], list[Any]]
    domains: Callable[..., list[Domain]]  # from what `load` gives


_TURNED = partial(transforms.rotate, angle=15.0, interpolation=transforms.InterpolationMode.BILINEAR)
_TYPOS = {"few typos": partial(typos, share=0.04), "many typos": partial(typos, share=0.2)}

HELD_OUT = {
    "CIFAR-100": Family(models.RESNET_18, 64, lambda root: [data.load("cifar_fs", root, size=32)], _subclasses),
    "mini-ImageNet": Family(
        models.RESNET_18,
        84,
        lambda root: [data.load("mini_imagenet", root, size=84)],
        partial(_altered_copies, classes=16, per_class=80, edges=edges, JPEG=jpeg, pixelated=pixelated),
    ),
    "Birds": Family(
        models.DINO,
        112,
        lambda root: [data.load("cub", root, size=128)],
        partial(_altered_copies, classes=50, per_class=28, pixelated=pixelated),
    ),
    "Omniglot": Family(
        models.RESNET_18,
        64,
        lambda root: [data.load("omniglot", root, size=96)],
        partial(_altered_copies, classes=60, per_class=20, thick=thick, turned=_TURNED),
    ),
    "Banking77": Family(
        models.E5,
        0,
        lambda root: [sets.banking77(root)],
        partial(_altered_copies, classes=15, per_class=90, **_TYPOS),
    ),
    "PACS on ResNet-50": Family(
        models.RESNET_50,
        80,
        lambda root: [sets.pacs(root, domain, per_class=200) for domain in ("art_painting", "cartoon")],
        _art_to_cartoons,
    ),
}
