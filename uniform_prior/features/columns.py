"""Data frames are read by position, so the same columns in another order would give wrong answers in silence."""

import torch
from torch import Tensor

from uniform_prior._support.seeds import derive_seed


def column_keys(features: object) -> Tensor | None:
    """A hash of each column's name, since a state holds only tensors. None for anything but a data frame."""
    names = getattr(features, "column_names", getattr(features, "columns", None))  # in Arrow, columns are the data
    return None if names is None else torch.tensor([derive_seed(str(name)) for name in names], device="cpu")


def require_same_order(expected: Tensor | None, features: object, name: str, other: str) -> None:
    """`expected` holds the keys of `other`. Columns that were renamed, or have no names, are taken as they come."""
    if expected is None or (keys := column_keys(features)) is None:
        return
    if keys.tolist() != expected.tolist() and sorted(keys.tolist()) == sorted(expected.tolist()):
        raise ValueError(
            f"The columns of {name} are in another order than those of {other}. "
            "Select them in the same order, as in frame[first_frame.columns]."
        )
