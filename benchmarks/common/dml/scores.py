"""Retrieval and clustering scores in percent, and the measures of section 4.6. All take tensors on the CPU."""

import math
from collections.abc import Iterator

import torch
from sklearn.cluster import KMeans
from sklearn.metrics import normalized_mutual_info_score
from torch import Tensor
from torch.nn.functional import normalize

from uniform_prior.diagnostics import measures
from uniform_prior.diagnostics.inputs import rows_of_classes
from uniform_prior.diagnostics.spectra import unit_length_spectrum

# Similarities held at once, so that memory does not grow with the square of the set.
_BLOCK = 2**23


def recall_at_1(embeddings: Tensor, labels: Tensor) -> float:
    return _mean_average_precision(embeddings, labels, depths=_classmates(labels).clamp(max=1))


def map_at_r(embeddings: Tensor, labels: Tensor) -> float:
    """Steadier than Recall@1 on the few validation classes."""
    return _mean_average_precision(embeddings, labels, depths=_classmates(labels))


def nmi(embeddings: Tensor, labels: Tensor) -> float:
    """Between the classes and as many k-means clusters."""
    if not embeddings.isfinite().all():
        return math.nan
    clusters = KMeans(len(labels.unique()), n_init=3, random_state=0).fit_predict(normalize(embeddings).numpy())
    return 100 * normalized_mutual_info_score(labels.numpy(), clusters)


def density(features: Tensor, labels: Tensor) -> float:
    """The mean cosine distance within classes over that between class centres."""
    return measures.density(features, rows_of_classes(labels, len(features)))


def spectral_decay(embeddings: Tensor) -> float:
    """KL(uniform ‖ normalised singular values): 0 when every direction is used alike."""
    if not embeddings.isfinite().all():
        return math.nan
    return measures.spectral_decay(unit_length_spectrum(embeddings))


def _classmates(labels: Tensor) -> Tensor:
    _, classes, sizes = labels.unique(return_inverse=True, return_counts=True)
    return sizes[classes] - 1


def _mean_average_precision(embeddings: Tensor, labels: Tensor, depths: Tensor) -> float:
    """Over each image's `depths` nearest neighbours. An image that is alone in its class is no query."""
    if not embeddings.isfinite().all() or not depths.any():
        return math.nan
    ranks = torch.arange(1, int(depths.max()) + 1)
    precisions = torch.empty(len(labels), dtype=torch.float64)
    for queries, neighbours in _nearest(embeddings, len(ranks)):
        hits = (labels[neighbours] == labels[queries, None]) & (ranks <= depths[queries, None])
        precisions[queries] = (hits * hits.cumsum(1, dtype=torch.float64) / ranks).sum(1)
    return 100 * (precisions / depths)[depths > 0].mean().item()


def _nearest(embeddings: Tensor, count: int) -> Iterator[tuple[slice, Tensor]]:
    """Blocks of queries, with the rows of the other images that are nearest by cosine."""
    directions = normalize(embeddings.detach().float())
    size = max(1, _BLOCK // len(directions))
    for start in range(0, len(directions), size):
        queries = slice(start, start + size)
        similarities = directions[queries] @ directions.T
        similarities.diagonal(start).fill_(-math.inf)
        neighbours = similarities.topk(count).indices
        del similarities  # before the next block is made
        yield queries, neighbours
