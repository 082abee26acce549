"""Small stand-ins for the real data sets, so that every benchmark runs without them.

A class is a smooth random pattern and its images are noisy copies, so a network can learn them in a few steps.
"""

import io
import tarfile
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

CIFAR_FS = [
    *["apple", "bear", "bee", "bottle", "bowl", "boy", "bridge", "bus"],
    *["beaver", "beetle", "butterfly", "camel", "cattle", "crab"],
    *["baby", "bed", "bicycle", "chimpanzee", "fox", "leopard"],
]
ALPHABETS = ["Balinese", "Greek", "Korean", "Latin", "Sanskrit", "Tagalog", "Armenian", "Tibetan"]


def pictures(class_name, count, side, channels=3, seed=0):
    """uint8 images of one class: (count, side, side, 3), or (count, side, side) for one channel."""
    key = zlib.crc32(class_name.encode())
    coarse = np.random.default_rng(key).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    pattern = np.asarray(Image.fromarray(coarse).resize((side, side), Image.Resampling.BILINEAR))
    noise = np.random.default_rng([key, seed]).integers(-40, 41, (count, side, side, 3))
    images = (pattern + noise).clip(0, 255).astype(np.uint8)
    return images if channels == 3 else images[..., 0]


def labelled(class_names, per_class, side, channels=3, seed=0):
    """Images and labels, with the classes interleaved."""
    images = np.stack([pictures(name, per_class, side, channels, seed) for name in class_names], axis=1)
    return images.reshape(-1, *images.shape[2:]), np.tile(np.arange(len(class_names), dtype=np.uint8), per_class)


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, format, **options)
    return buffer.getvalue()


def class_files(class_names, per_class, side, format="JPEG"):
    """Class folders, as a mapping from relative path to bytes."""
    return {
        f"{name}/{index:03}.{format.lower()}": encoded(image, format)
        for name in class_names
        for index, image in enumerate(pictures(name, per_class, side))
    }


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_tar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w" if path.suffix == ".tar" else "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_collection(folder, classes=40, per_class=12, side=32):
    """Class folders for `load_collection`, which splits 40 classes into 28, 6 and 6."""
    folder = Path(folder)
    return write_files(folder, class_files([f"{folder.name} {index}" for index in range(classes)], per_class, side))


def write(root, *names):
    """Write stand-ins for the named sets, or for all, into `root`, and return it.

    | Set                          | Classes (train / val / test) | Images a class  |
    | mnist, usps, svhn, cifar10   | 10                           | 30 + 10 to test |
    | omniglot                     | 54 / 5 / 21                  | 20              |
    | omniglot_vinyals             | 60 / 10 / 10                 | 20              |
    | cifar_fs, mini_imagenet      | 8 / 6 / 6                    | 20              |
    | cub, cars196                 | 20 / - / 20                  | 6               |
    """
    root = Path(root)
    root.mkdir(parents=True, exist_ok=True)
    for name in names or _WRITERS:
        _WRITERS[name](root)
    return root


def _ten_classes(path, side, channels):
    names = [str(digit) for digit in range(10)]
    x_train, y_train = labelled(names, 30, side, channels)
    x_test, y_test = labelled(names, 10, side, channels, seed=1)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


def _one_array(path, names, side, channels):
    images, labels = labelled(names, 20, side, channels)
    np.savez(path, images=images, labels=labels, class_names=names)


def _omniglot(root):
    names = [f"{alphabet}/character{number:02}" for alphabet in ALPHABETS for number in range(1, 11)]
    _one_array(root / "omniglot.npz", names, 28, 1)


def widen_training_splits(root, cifar_classes):
    """Gives cifar_fs and mini_imagenet at least 20 training classes, for episodes of many ways."""
    _one_array(root / "cifar100.npz", sorted({*CIFAR_FS, *cifar_classes[:20]}), 32, 3)
    _mini_imagenet(root, train=range(20, 40))
    return root


def _mini_imagenet(root, train=range(8)):
    for split, numbers in {"train": train, "val": range(8, 14), "test": range(14, 20)}.items():
        write_tar(root / f"mini_imagenet_{split}.tar", class_files([f"n{number:08}" for number in numbers], 20, 32))


def _two_halves(root, stem, half):
    for first in (1, half + 1):
        names = [f"{number:03}.{stem}_{number}" for number in range(first, first + 20)]
        write_tar(root / f"{stem}_{first:03}-{first + half - 1:03}.tar", class_files(names, 6, 32))


_WRITERS = {
    "mnist": lambda root: _ten_classes(root / "mnist.npz", 28, 1),
    "usps": lambda root: _ten_classes(root / "usps.npz", 16, 1),
    "svhn": lambda root: _ten_classes(root / "svhn.npz", 32, 3),
    "cifar10": lambda root: _ten_classes(root / "cifar10.npz", 32, 3),
    "cifar_fs": lambda root: _one_array(root / "cifar100.npz", CIFAR_FS, 32, 3),
    "omniglot": _omniglot,
    "omniglot_vinyals": _omniglot,
    "mini_imagenet": _mini_imagenet,
    "cub": lambda root: _two_halves(root, "cub200_2010", 100),
    "cars196": lambda root: _two_halves(root, "cars196", 98),
}
