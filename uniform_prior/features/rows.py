"""Features and labels as users hold them, turned into checked tensors."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset


def as_rows(features: Any, name: str = "features") -> Tensor:
    """A floating-point matrix (rows, width). A tensor or an array is not copied."""
    if not isinstance(features, Tensor) and hasattr(features, "__array__"):
        features = from_array(features)
    refuse_mistaken_features(features, name)
    if isinstance(features, Mapping) and "sentence_embedding" in features:
        raise TypeError(
            f"{name} must be one tensor, but is the dict of a SentenceTransformer. To make a Uniformizer a part of "
            "such a model, wrap it in UniformizerModule of uniform_prior.adapters.sentence_transformers."
        )
    if not isinstance(features, Tensor):
        raise TypeError(
            f"{name} must be one tensor or array, but is a {type(features).__name__}. "
            "Join batches with torch.cat and rows with torch.stack, convert lists with torch.tensor and sparse "
            "matrices with toarray(), and unpack what embed returns: features, labels = embed(...)."
        )
    if features.layout != torch.strided:
        raise TypeError(f"{name} must be dense, but are {features.layout}. Convert them with .to_dense().")
    if not features.is_floating_point():
        raise TypeError(f"{name} must be floating point, but are {features.dtype}. Convert them with .float().")
    if features.dim() != 2 or features.shape[1] == 0:
        remedy = "Stack the rows, or pass row[None]." if features.dim() == 1 else "Pool maps or tokens, as embed does."
        raise ValueError(f"{name} need the shape (rows, width), but have {tuple(features.shape)}. {remedy}")
    return features


def as_labels(labels: Any, rows: int, name: str = "labels") -> Tensor:
    """One int64 a row, on the CPU."""
    numbers = label_tensor(labels, name).cpu()
    if numbers.dim() == 2 and numbers.shape[1] == 1:
        numbers = numbers[:, 0]
    if numbers.dim() != 1:
        raise ValueError(
            f"{name} must hold one integer a row, but have the shape {tuple(numbers.shape)}. "
            "Use argmax(1) on one-hot labels."
        )
    if len(numbers) != rows:
        raise ValueError(f"Got {len(numbers):,} {name} for {rows:,} rows of features. Give one label a row.")
    if numbers.is_floating_point() and not (numbers.isfinite() & (numbers == numbers.round())).all():
        raise ValueError(f"{name} must be integers, but hold fractions or NaN. Leave out the rows that have no class.")
    return numbers.long()


def label_tensor(labels: Any, name: str = "labels") -> Tensor:
    if isinstance(labels, Tensor):
        return labels.detach()
    if labels is None:
        raise TypeError(f"{name} are needed, but are None. embed returns None where its batches hold no labels.")
    try:
        return torch.tensor(labels.tolist() if hasattr(labels, "tolist") else labels, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} must be integers that fit int64, but are {labels!r:.60}. "
            "Number the classes first, as numpy.unique(names, return_inverse=True) does."
        ) from error


def require_finite(rows: Tensor, name: str = "features", *, first_row: int = 0) -> None:
    """`first_row` is the number of rows that came before these."""
    for block in in_blocks(rows.detach()):
        # A sum is much quicker than isfinite, and fails only on overflow.
        if not precise(block).sum().isfinite() and not (sound := precise(block).isfinite().all(1)).all():
            raise ValueError(
                f"Row {first_row + int(sound.int().argmin()):,} of {name} holds NaN or infinity. Leave out such rows, "
                "with features[features.isfinite().all(1)], or compute them in float32 if half precision overflowed."
            )
        first_row += len(block)


def in_blocks(rows: Tensor, *, elements: int = 2**20) -> tuple[Tensor, ...]:
    """Views of a few megabytes each, so that no step copies a large matrix whole."""
    return rows.split(max(elements // rows.shape[1], 1))


def precise(tensor: Tensor) -> Tensor:
    """In at least float32."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def unit_length(rows: Tensor) -> Tensor:
    """Whatever their scale, without overflow. A row of zeros stays so, with a finite gradient."""
    largest = rows.detach().abs().amax(-1, keepdim=True)
    rows = rows / largest.where(largest > 0, 1)
    return rows / rows.norm(dim=-1, keepdim=True).where(largest > 0, 1)


def refuse_mistaken_features(features: Any, name: str = "features") -> None:
    if isinstance(features, (nn.Module, DataLoader, Dataset)):  # torch 2.6 cannot export a union
        raise TypeError(
            f"{name} must be a layer's outputs, but is a {type(features).__name__}. "
            "Run the model on your data first, with embed(model, loader)."
        )
    if isinstance(features, Tensor) and features.dim() == 1 and not features.is_floating_point():
        raise TypeError(f"{name} must be floating point, but look like labels. The order is (features, labels).")


def from_array(features: Any) -> Tensor:
    """Shares the array's memory where torch can, so a memory-mapped one stays on disk."""
    import numpy as np  # whatever offers __array__ has brought it

    array = np.asarray(features)
    if array.dtype.kind in "iu" and array.ndim == 1:
        refuse_mistaken_features(torch.from_numpy(array[:0].astype(int)))
    if array.dtype.kind != "f":
        raise TypeError(f"Features must be floating point, but are {array.dtype}. Convert them with astype(float).")
    shareable = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (shareable and array.dtype.isnative and array.itemsize <= 8):
        array = array.astype(f"f{min(array.itemsize, 8)}", order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing here writes to it
        return torch.from_numpy(array)
