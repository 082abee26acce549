"""Labels as users hold them: integers, booleans or strings, in any container, and some of them missing."""

import sys
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

NO_LABEL = -1
ABOUT_MINUS_ONE = "The label -1 means 'no label', as in scikit-learn. If -1 is a class, give that class another label."


@dataclass(frozen=True)
class Labels:
    numbers: Tensor  # on the CPU, for each row: the position of its class in `classes`, or NO_LABEL
    classes: list[Any]  # sorted, and all of one type
    minus_ones: int  # the rows that were marked with -1, which a user may have meant as a class


def as_labels(labels: Any, rows: int, name: str = "labels") -> Labels:
    """None, NaN, pandas' NA, the empty string and -1 all mean that a row has no label."""
    listed = _listed(labels, name)
    if len(listed) != rows:
        raise ValueError(f"Got {len(listed):,} {name} for {rows:,} samples. Give one label per sample.")
    listed = [label if type(label) in (int, str) else plain_label(label, name) for label in listed]
    classes = set(listed) - {None, "", -1, "-1"}  # NumPy writes -1 as "-1" among strings
    if len({isinstance(label, str) for label in classes}) > 1:
        raise TypeError(f"{name} mix strings and numbers, so 1 and '1' could be one class or two. Use one type.")
    if any(isinstance(label, int) and not -(2**63) <= label < 2**63 for label in classes):
        raise ValueError(f"{name} hold integers that do not fit int64. Convert them to strings.")
    positions = {label: position for position, label in enumerate(sorted(classes))}
    numbers = torch.tensor([positions.get(label, NO_LABEL) for label in listed], dtype=torch.int64, device="cpu")
    return Labels(numbers, list(positions), listed.count(-1) + listed.count("-1"))


def warn_of_minus_ones(count: int, *, stacklevel: int = 3) -> None:
    if count:
        message = f"{count:,} samples belong to no class. {ABOUT_MINUS_ONE} If not, None or NaN avoids this warning."
        warnings.warn(message, stacklevel=stacklevel)


def held_labels(labels: Any) -> Any:
    """A copy to hand back to the user: numbers as a tensor of their type and shape, and all else as an array."""
    if isinstance(labels, Tensor):
        return labels.detach().clone()
    listed = _listed(labels, "labels")
    try:
        return torch.tensor(listed, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        return object_array(listed)


def joined_labels(parts: Sequence[Any]) -> Any:
    """Several results of `held_labels` as one."""
    if all(isinstance(part, Tensor) for part in parts):
        return torch.cat(list(parts))
    return object_array([label for part in parts for label in _listed(part, "labels")])


def object_array(labels: list[Any]) -> Any:
    """Unlike a list, an array can be masked and compared row by row. But the core does not require NumPy."""
    if not find_spec("numpy"):
        return labels
    import numpy as np

    return np.array(labels, dtype=object)


def _listed(labels: Any, name: str) -> list[Any]:
    if labels is None:
        raise TypeError(f"{name} are needed, but are None. embed returns None where its batches hold no labels.")
    if hasattr(labels, "__array__"):
        labels = (labels if hasattr(labels, "tolist") else labels.__array__()).tolist()
    if isinstance(labels, str | bytes | Mapping | Set) or not isinstance(labels, Iterable):
        raise TypeError(f"{name} must be a tensor, an array, a column or a list, but are a {type(labels).__name__}.")
    return list(labels)


def plain_label(label: Any, name: str) -> int | str | None:
    label = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(label, list | tuple) and len(label) == 1:
        return plain_label(label[0], name)
    if label is None or label is getattr(sys.modules.get("pandas"), "NA", None) or label != label:
        return None
    if isinstance(label, int | str):
        return label
    if isinstance(label, bytes):  # as HDF5 files hold strings
        return label.decode(errors="backslashreplace")
    if isinstance(label, float) and label.is_integer():
        return int(label)
    raise ValueError(
        f"Each of {name} must be one integer, boolean or string, but one is {label!r:.60}. Use argmax(1) on one-hot "
        "labels, and convert other classes, such as fractions or dates, to strings."
    )
