"""NumPy archives: `x_train`, `y_train`, `x_test` and `y_test`, or `images` and `labels`; `class_names` is optional."""

import numpy as np

from ..errors import DataError, reading
from ..files import Files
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
    with reading(found[0]), np.load(found[0].path, allow_pickle=False) as arrays:
        parts = {split: (arrays[x], arrays[y]) for split, (x, y) in _KEYS.items() if x in arrays}
        if not parts:
            raise DataError(f"{found[0]} holds {', '.join(arrays)}. Expected x_train, y_train, ... or images, labels.")
        if "class_names" in arrays:
            names = arrays["class_names"].astype(str).tolist()
        else:
            highest = max(int(labels.max()) for _, labels in parts.values())
            names = [str(label).zfill(len(str(highest))) for label in range(highest + 1)]
    return [sample for split, part in parts.items() for sample in from_arrays(*part, names, split, found[0])]
