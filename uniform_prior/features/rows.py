"""Features as users hold them, turned into checked tensors, and walked over in blocks."""

import warnings
from collections.abc import Callable, Iterable, Mapping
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
            "Join batches with torch.cat and samples with torch.stack, convert lists with torch.tensor and sparse "
            "matrices with toarray(), and unpack what embed returns: features, labels = embed(...)."
        )
    if features.layout != torch.strided:
        raise TypeError(f"{name} must be dense, but are {features.layout}. Convert them with .to_dense().")
    if not features.is_floating_point():
        raise TypeError(f"{name} must be floating point, but are {features.dtype}. Convert them with .float().")
    if features.dim() != 2 or features.shape[1] == 0:
        remedy = "For one sample, pass sample[None]." if features.dim() == 1 else "Pool maps or tokens, as embed does."
        raise ValueError(f"{name} need the shape (samples, width), but have {tuple(features.shape)}. {remedy}")
    return features


def require_finite(rows: Tensor, name: str = "features", *, first_row: int = 0) -> None:
    """`first_row` is the number of rows that came before these."""
    for block in in_blocks(rows.detach()):
        # A sum is much quicker than isfinite, and fails only on overflow.
        if not precise(block).sum().isfinite() and not (sound := precise(block).isfinite().all(1)).all():
            raise ValueError(
                f"Sample {first_row + int(sound.int().argmin()):,} of {name} holds NaN or infinity. Leave those out, "
                "with features[features.isfinite().all(1)], or compute them in float32 if half precision overflowed."
            )
        first_row += len(block)


def in_blocks(rows: Tensor, *, elements: int = 2**20, result_width: int = 0) -> tuple[Tensor, ...]:
    """Views of a few megabytes each, so that no step copies a large matrix whole or makes a larger one."""
    return rows.split(max(elements // max(rows.shape[1], result_width), 1))


def first_copies(blocks: Iterable[Tensor]) -> Tensor:
    """For each row of these blocks, on the CPU: the number of the first row that equals it, found by a hash."""
    hashes = []
    for block in blocks:
        bits = (block.cpu() + 0.0).contiguous().view(torch.int16).long()  # the sum turns -0.0 into 0.0
        weights = torch.randint(2**62, bits.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu")
        hashes += bits.mul_(weights).sum(1).tolist()
    first: dict[int, int] = {}
    return torch.tensor([first.setdefault(key, row) for row, key in enumerate(hashes)], dtype=torch.int64, device="cpu")


def precise(tensor: Tensor) -> Tensor:
    """In at least float32."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def largest_entries(rows: Tensor) -> Tensor:
    """Dividing by them keeps rows of any scale from overflowing. A row of zeros gets 1."""
    largest = rows.detach().abs().amax(-1, keepdim=True)
    return largest.where(largest > 0, 1)


def unit_length(rows: Tensor) -> Tensor:
    """Whatever their scale. A row of zeros stays so, with a finite gradient."""
    rows = rows / largest_entries(rows)
    lengths = rows.norm(dim=-1, keepdim=True)
    return rows / lengths.where(lengths > 0, 1)


def probabilities_(logits: Tensor) -> Tensor:
    """A softmax in place. The floor keeps out denormal numbers, which make a CPU many times slower."""
    logits.sub_(logits.amax(1, keepdim=True)).clamp_(min=-30).exp_()
    return logits.div_(logits.sum(1, keepdim=True))


def closeness_to(means: Tensor) -> Callable[[Tensor], Tensor]:
    """For means (..., classes, width): scores of rows that are highest for the nearest mean, in any units."""
    centre = means.mean(-2, keepdim=True)
    offsets = means - centre
    largest = torch.linalg.vector_norm(offsets, torch.inf, (-2, -1), keepdim=True)
    unit = torch.exp2(largest.where(largest > 0, 1).log2().floor())  # dividing by a power of two rounds nothing
    halves = offsets.div_(unit).square().sum(-1)[..., None, :] / 2
    return lambda rows: (((rows - centre) / unit) @ offsets.mT).sub_(halves)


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
    if array.ndim == 1 and array.dtype.kind != "f" and not (array.size and np.ndim(array[0])):
        raise TypeError("Features must be floating point, but look like labels. The order is (features, labels).")
    if array.dtype.kind == "O" or (array.dtype.kind != "f" and hasattr(features, "columns")):
        try:  # a column of vectors, or a data frame whose columns have other types
            array = (np.stack(list(array)) if array.ndim == 1 else array).astype(float)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"Features must be numbers ({error}). Leave out columns of labels, and samples with gaps."
            ) from error
    if array.dtype.kind != "f":
        raise TypeError(f"Features must be floating point, but are {array.dtype}. Convert them with astype(float).")
    shareable = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    if not (shareable and array.dtype.isnative and array.itemsize <= 8):
        array = array.astype(f"f{min(array.itemsize, 8)}", order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # nothing here writes to it
        return torch.from_numpy(array)
