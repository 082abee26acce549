"""The official files of MNIST, USPS and SVHN."""

import bz2
import gzip
import io

import numpy as np

from ..classes import DIGITS
from ..errors import reading
from ..files import File, Files
from ..samples import Sample, from_arrays


def read_mnist(files: Files) -> list[Sample]:
    if not files.named(r"(train|t10k)-(images|labels)[-.]idx\d-ubyte(\.gz)?"):
        return []
    samples = []
    for split, prefix in {"train": "train", "test": "t10k"}.items():
        images, labels = (
            files.need(rf"{prefix}-{kind}[-.]idx{rank}-ubyte(\.gz)?", f"{prefix}-{kind}-idx{rank}-ubyte.gz")
            for kind, rank in [("images", 3), ("labels", 1)]
        )
        samples += from_arrays(_idx_array(images), _idx_array(labels), DIGITS, split, images)
    return samples


def read_usps(files: Files) -> list[Sample]:
    """LIBSVM's edition: labels from 1 to 10, and grey levels from -1 to 1."""
    if not files.named(r"usps(\.t)?(\.bz2)?"):
        return []
    from sklearn.datasets import load_svmlight_file  # slow to import, and seldom needed

    samples = []
    for split, (pattern, name) in {"train": ("usps", "usps.bz2"), "test": (r"usps\.t", "usps.t.bz2")}.items():
        file = files.need(rf"{pattern}(\.bz2)?", name)
        with reading(file):
            text = _decompressed(file).decode("utf-8-sig")
            levels, labels = load_svmlight_file(io.BytesIO(text.encode()), n_features=256, zero_based=False)
        images = ((levels.toarray() + 1) * 127.5).round().clip(0, 255).astype(np.uint8)
        samples += from_arrays(images.reshape(-1, 16, 16), labels - 1, DIGITS, split, file)
    return samples


def read_svhn(files: Files) -> list[Sample]:
    """The cropped digits: images as (H, W, C, N), and the digit 0 labelled 10."""
    if not files.named(r"(train|test)_32x32\.mat"):
        return []
    samples = []
    for split in ("train", "test"):
        file = files.need(rf"{split}_32x32\.mat", f"{split}_32x32.mat")
        with reading(file):
            stored = file.matlab()
            images, labels = np.moveaxis(stored["X"], -1, 0), np.where(stored["y"] == 10, 0, stored["y"])
        samples += from_arrays(images, labels, DIGITS, split, file)
    return samples


def _decompressed(file: File) -> bytes:
    """Goes by the content, since browsers unpack a download and keep its name."""
    content = file.path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        return gzip.decompress(content)
    return bz2.decompress(content) if content.startswith(b"BZh") else content


def _idx_array(file: File) -> np.ndarray:
    with reading(file):
        content = _decompressed(file)
        rank = content[3]
        shape = np.frombuffer(content, ">u4", count=rank, offset=4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)
