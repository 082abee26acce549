"""NumPy archives: `x_train`, `y_train`, `x_test` and `y_test`, or `images` and `labels`; `class_names` is optional."""

import numpy as np

from ..errors import DataError, reading
from ..files import File, Files
from ..samples import Sample, from_arrays

_KEYS = {
    "train": ("x_train", "y_train"),
    "val": ("x_val", "y_val"),
    "test": ("x_test", "y_test"),
    None: ("images", "labels"),
}


def read_npz(files: Files) -> list[Sample]:
    found = files.named(r"[^/]*\.npz")
    if not found:
        return []
    if len(found) > 1:
        raise DataError(f"{found[0]} and {found[1]} could each be the data. Give the path of one of them.")
    return _read(found[0])


def _read(file: File) -> list[Sample]:
    with reading(file), np.load(file.path, allow_pickle=False) as stored:
        keys = {key.lower(): key for key in stored}
        pairs = {split: pair for split, pair in _KEYS.items() if pair[0] in keys}
        if not pairs or any(y not in keys for _, y in pairs.values()):
            raise DataError(f"{file} holds {', '.join(stored)}. Expected x_train, y_train, ... or images, labels.")
        images = {split: stored[keys[x]] for split, (x, _) in pairs.items()}
        labels = {split: stored[keys[y]].ravel() for split, (_, y) in pairs.items()}
        every_label = np.concatenate(list(labels.values()))
        if every_label.dtype.kind in "SU":  # the labels are the names
            distinct = np.unique(every_label)
            names = distinct.astype(str).tolist()
            labels = {split: distinct.searchsorted(part) for split, part in labels.items()}
        elif "class_names" in keys:
            names = stored[keys["class_names"]].astype(str).tolist()
        else:
            highest = int(every_label.max())
            names = [str(label).zfill(len(str(highest))) for label in range(highest + 1)]
    return [sample for split in pairs for sample in from_arrays(images[split], labels[split], names, split, file)]
