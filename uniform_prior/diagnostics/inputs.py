"""Features and labels as users hold them, turned into a matrix and the rows of each class."""

from typing import Any

import torch
from torch import Tensor

from uniform_prior._support.labels import NO_LABEL, as_labels, warn_of_minus_ones
from uniform_prior.diagnostics.blocks import lines_per_block
from uniform_prior.diagnostics.spectra import require_small_enough
from uniform_prior.features.layout import Layout
from uniform_prior.features.pooling import Pool, Pooling
from uniform_prior.features.rows import from_array, refuse_mistaken_features


def as_matrix(features: Any, pool: Pool) -> Tensor:
    """(rows, width), pooled as by the regularizer. A matrix is not copied."""
    pooling = Pooling(pool, Layout())
    if not isinstance(features, Tensor) and hasattr(features, "__array__"):
        features = from_array(features)
    if isinstance(features, list) and len(features) > 1 and not callable(pool):
        raise TypeError("features must be one tensor or array, but is a list. Join batches with torch.cat(features).")
    if not callable(pool):
        refuse_mistaken_features(features)  # pooling's own errors would advise a pool= that cannot help
    if callable(pool) or not isinstance(features, Tensor) or features.dim() < 2 or not features.numel():
        return pooling.finish(pooling.reduce(features)).detach()
    if features.dim() == 2 and features.is_floating_point():
        return features.detach()
    chunks = features.split(lines_per_block(features[0].numel()))
    pooled = (pooling.finish(pooling.reduce(_widened(chunk))).detach().cpu() for chunk in chunks)
    first = next(pooled)
    require_small_enough(len(features), first.shape[1])
    return torch.cat([first, *pooled])


def rows_of_classes(labels: Any, rows: int) -> list[list[int]]:
    given = as_labels(labels, rows)
    classes: list[list[int]] = [[] for _ in given.classes]
    for row, number in enumerate(given.numbers.tolist()):
        if number != NO_LABEL:
            classes[number].append(row)
    if len(classes) < 2 or max(map(len, classes)) < 2:
        raise ValueError(
            f"Density needs two classes or more, and two samples in one of them, but the {rows} labels name "
            f"{len(classes)}, and -1 means 'no label'. Pass samples of several classes, or leave out the labels."
        )
    warn_of_minus_ones(given.minus_ones, stacklevel=5)
    return classes


def _widened(chunk: Tensor) -> Tensor:
    """torch cannot average 8-bit floats."""
    return chunk.float() if chunk.is_floating_point() and chunk.element_size() == 1 else chunk
