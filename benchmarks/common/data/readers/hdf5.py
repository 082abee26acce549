"""torchmeta's HDF5 files: one array a class, of pixels or of encoded images."""

from functools import partial

import h5py
import numpy as np

from ..errors import reading
from ..files import File, Files
from ..samples import Content, Sample, normalized

_SPLITS = ("train", "val", "test")


def read_torchmeta(files: Files) -> list[Sample]:
    parts: dict[str | None, File]
    if files.named(r"data\.hdf5"):
        parts = {None: files.need(r"data\.hdf5", "data.hdf5")}
    elif files.named(r"(train|val|test)_data\.hdf5"):
        parts = {split: files.need(rf"{split}_data\.hdf5", f"{split}_data.hdf5") for split in _SPLITS}
    else:
        return []
    samples = [sample for split, file in parts.items() for sample in _read(file, split)]
    return sorted(samples, key=lambda sample: sample.class_name)


def _read(file: File, split: str | None) -> list[Sample]:
    samples = []
    with reading(file):
        store = h5py.File(file.path, "r", locking=False)  # closes when its samples are dropped
        paths: list[str] = []
        store.visit(paths.append)
        for path in paths:
            if isinstance(rows := store[path], h5py.Dataset):
                omniglot = path.startswith(("images_background/", "images_evaluation/"))
                name = normalized(path.split("/", 1)[1] if omniglot else path.rsplit("/", 1)[-1])
                # torchmeta inverts Omniglot when it stores it.
                samples += [
                    Sample(name, split, f"{row} of {path} in {file}", partial(_content, rows, row), invert=omniglot)
                    for row in range(len(rows))
                ]
    return samples


def _content(rows: h5py.Dataset, row: int) -> Content:
    stored: np.ndarray = rows[row]
    return stored.tobytes() if stored.ndim == 1 else stored
