"""The named sets: how each is found, read and split, and how large the published one is."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from . import splits
from .files import Files
from .readers.folders import read_class_folders
from .readers.npz import read_npz
from .samples import Sample

Reader = Callable[[Files], list[Sample]]


@dataclass(frozen=True, kw_only=True)
class Known:
    title: str
    patterns: tuple[str, ...]  # see `locate`
    readers: tuple[Reader, ...]
    rule: splits.Rule
    splits: tuple[str, ...] = ("train", "test")
    images: int
    classes: int
    size: int
    channels: int = 3


_ANY = (read_npz, read_class_folders)
_THREE = ("train", "val", "test")

_OMNIGLOT = Known(
    title="Omniglot",
    patterns=("omniglot(py)?", "omniglotnpz"),
    readers=_ANY,
    rule=splits.class_shares(1100, 100, 423),
    splits=_THREE,
    images=32_460,
    classes=1623,
    size=105,
    channels=1,
)

CATALOG = {
    "mnist": Known(
        title="MNIST",
        patterns=("mnist", "mnistnpz"),
        readers=_ANY,
        rule=splits.as_stored,
        images=70_000,
        classes=10,
        size=28,
        channels=1,
    ),
    "usps": Known(
        title="USPS",
        patterns=("usps", "uspsnpz"),
        readers=_ANY,
        rule=splits.as_stored,
        images=9298,
        classes=10,
        size=16,
        channels=1,
    ),
    "svhn": Known(
        title="SVHN",
        patterns=("svhn", "svhnnpz"),
        readers=_ANY,
        rule=splits.as_stored,
        images=99_289,
        classes=10,
        size=32,
    ),
    "cifar10": Known(
        title="CIFAR-10",
        patterns=("cifar10", "cifar10npz"),
        readers=_ANY,
        rule=splits.as_stored,
        images=60_000,
        classes=10,
        size=32,
    ),
    "cifar_fs": Known(
        title="CIFAR-FS",
        patterns=("cifar100", "cifar100npz"),
        readers=_ANY,
        rule=splits.cifar_fs,
        splits=_THREE,
        images=60_000,
        classes=100,
        size=32,
    ),
    "omniglot": _OMNIGLOT,
    "omniglot_vinyals": replace(_OMNIGLOT, rule=splits.vinyals),
    "mini_imagenet": Known(
        title="mini-ImageNet",
        patterns=("miniimagenet(train|val|test)?",),
        readers=_ANY,
        rule=splits.as_stored,
        splits=_THREE,
        images=60_000,
        classes=100,
        size=84,
    ),
    "cub": Known(
        title="CUB-200-2011",
        patterns=("cub2002011", r"cub(200)?\d*"),
        readers=_ANY,
        rule=splits.class_halves(100),
        images=11_788,
        classes=200,
        size=256,
    ),
    "cars196": Known(
        title="Cars196",
        patterns=(r"cars196\d*",),
        readers=_ANY,
        rule=splits.class_halves(98),
        images=16_185,
        classes=196,
        size=256,
    ),
}
