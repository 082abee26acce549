"""Recall@k, R-precision and MAP@R, by cosine similarity."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from uniform_prior._support.argument_types import Features, LabelList
from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.checks import is_count, require
from uniform_prior._support.labels import ABOUT_MINUS_ONE, NO_LABEL, as_labels, warn_of_minus_ones
from uniform_prior.features.columns import column_keys, require_same_order
from uniform_prior.features.rows import as_rows, first_copies, in_blocks, largest_entries, precise, require_finite

# Similarities held at once, so that memory does not grow with the square of the set.
_BLOCK = 2**23
_ELEMENTS_A_RANK = 32  # the room that scoring one rank of one query takes, in similarities


def retrieval(
    features: Features,
    labels: LabelList,
    *,
    gallery: Features | None = None,
    gallery_labels: LabelList | None = None,
    k: int | Sequence[int] = (1, 5, 10),
) -> dict[str, float]:
    """Scores features by how well each sample finds others of its class, by cosine similarity.

    Recall@k is the fraction of queries with a match among their k nearest neighbours. R-precision and MAP@R look at as
    many neighbours as the query has matches. A query that has no match anywhere is left out. Ties count as chance, and
    without ties the scores equal those of pytorch-metric-learning.

    Args:
        features: The queries, of shape (samples, width). Without a gallery, each is looked up among the others.
        labels: An integer, boolean or string for each query. A sample marked None, NaN or -1 matches nothing.
        gallery: Other samples to search in. It should not contain the queries, since they would match themselves.
        gallery_labels: The gallery's labels.
        k: The numbers of neighbours at which to report the recall.

    Returns:
        A dict with `"recall@1"` and so on, `"r_precision"` and `"map@r"`, each from 0 to 1.

    Examples:
        >>> import torch
        >>> from uniform_prior.evaluation import retrieval
        >>> features = torch.tensor([[1.0, 0.1], [1.0, 0.2], [0.1, 1.0], [1.0, 0.8]])
        >>> retrieval(features, labels=[0, 0, 1, 1], k=(1, 3))  # the last row lies nearer to the other class
        {'recall@1': 0.75, 'recall@3': 1.0, 'r_precision': 0.75, 'map@r': 0.75}
    """
    given = k.tolist() if hasattr(k, "tolist") else k
    depths = list(given) if isinstance(given, Sequence) else [given]
    require(all(map(is_count, depths)), "k", k, "a positive integer or several, such as (1, 5, 10)")
    if (gallery is None) != (gallery_labels is None):
        raise ValueError("gallery and gallery_labels belong together. Pass both, or neither to search in the features.")
    queries = as_rows(features).detach()
    searched = queries if gallery is None else as_rows(gallery, "gallery").detach()
    if searched.shape[1] != queries.shape[1]:
        raise ValueError(
            f"The features have width {queries.shape[1]}, and the gallery {searched.shape[1]}. "
            "Take both from the same layer, and pass both through a Uniformizer or neither."
        )
    require_same_order(column_keys(features), gallery, "gallery", "features")
    own = as_labels(labels, len(queries))
    other = own if gallery is None else as_labels(gallery_labels, len(searched), "gallery_labels")
    positions = {label: position for position, label in enumerate(other.classes)}
    classes = own.numbers.new_tensor([*(positions.get(label, NO_LABEL) for label in own.classes), NO_LABEL])[
        own.numbers
    ]
    sizes = other.numbers[other.numbers != NO_LABEL].bincount() - int(gallery is None)
    matches = torch.cat([sizes, sizes.new_zeros(1)])[classes]
    if not matches.any():
        raise ValueError(
            "No query has another sample of its class to find. Give at least one class a second sample, with a label "
            f"of the same type. {ABOUT_MINUS_ONE}"
        )
    warn_of_minus_ones(own.minus_ones + (gallery is not None) * other.minus_ones)
    require_finite(queries)
    if gallery is not None:
        require_finite(searched, "gallery")

    count = min(max([int(matches.max()), *depths]), len(searched) - int(gallery is None))
    totals = dict.fromkeys([*(f"recall@{depth}" for depth in depths), "r_precision", "map@r"], 0.0)
    scored = matches.nonzero()[:, 0]
    for rows, similarities in _similarities(queries, scored, searched.to(queries.device), count):
        if gallery is None:
            similarities.scatter_(1, rows[:, None].to(queries.device), -math.inf)
        ties = _ties(similarities, classes[rows], other.numbers, count)
        for name, scores in _scores(ties, matches[rows, None], depths).items():
            totals[name] += float(scores.sum())
    return {name: total / len(scored) for name, total in totals.items()}


class _Ties(NamedTuple):
    """For each query and rank, the group of equally similar rows that the rank falls in. Most hold one row."""

    size: Tensor
    hits: Tensor
    earlier_rows: Tensor  # in the groups before it
    earlier_hits: Tensor


def _scores(ties: _Ties, matches: Tensor, depths: list[int]) -> dict[str, Tensor]:
    """Each query's scores, as their expected values if every group is shuffled."""
    ranks = torch.arange(1, ties.size.shape[1] + 1, device="cpu")
    ahead = ranks - 1 - ties.earlier_rows  # the rows of its own group that come before this rank
    all_missed = (1 - ties.hits / (ties.size - ahead))[:, : max(depths, default=0)].clamp(min=0).cumprod(1)
    credit = ties.hits / ties.size * (ranks <= matches) / matches
    hits_if_hit = ties.earlier_hits + 1 + ahead * (ties.hits - 1) / (ties.size - 1).clamp(min=1)
    recalls = {f"recall@{depth}": 1 - all_missed[:, min(depth, len(ranks)) - 1] for depth in depths}
    return recalls | {"r_precision": credit.sum(1), "map@r": (credit * hits_if_hit / ranks).sum(1)}


def _ties(similarities: Tensor, classes: Tensor, searched_classes: Tensor, count: int) -> _Ties:
    """Of the first `count` ranks, on the CPU."""
    values, nearest = (part.cpu() for part in similarities.topk(min(count + 1, similarities.shape[1])))
    groups = pad(values[:, :count].diff() != 0, (1, 0)).cumsum(1)
    found = (searched_classes[nearest[:, :count]] == classes[:, None]).double()
    size, hits = (torch.zeros_like(found).scatter_add_(1, groups, added) for added in (torch.ones_like(found), found))
    # The last group may go on past the ranks that were fetched.
    cut = (values[:, -1] == values[:, count - 1]).nonzero()[:, 0]
    for rows in cut.split(max(1, _BLOCK // 32 // similarities.shape[1])):
        tied = similarities[rows.to(similarities.device)].cpu() == values[rows, -1:]
        size[rows, groups[rows, -1]] = tied.sum(1).double()
        hits[rows, groups[rows, -1]] = (tied & (searched_classes == classes[rows, None])).sum(1).double()
    return _Ties(*(part.gather(1, groups) for part in (size, hits, size.cumsum(1) - size, hits.cumsum(1) - hits)))


def _similarities(queries: Tensor, chosen: Tensor, searched: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Blocks of the chosen queries, with multiples of their cosines. Each block overwrites the one before.

    Rounding must not break ties. So lengths are divided out last, which is exact for binary codes, and copies take
    their original's value, since a matrix product may round each column in its own way.
    """
    like, parts = precise(queries[:0]), in_blocks(searched, elements=2**18)
    largest = [largest_entries(part.to(like)) for part in parts]

    def scaled_parts() -> Iterator[Tensor]:
        return (part.to(like) / divisor for part, divisor in zip(parts, largest, strict=True))

    lengths = torch.cat([part.norm(dim=1) for part in scaled_parts()]).clamp(min=1)
    originals = first_copies(scaled_parts()).to(like.device)
    copies = (originals != torch.arange(len(searched), device=like.device)).nonzero()[:, 0]
    blocks = chosen.split(max(1, _BLOCK // max(len(searched), searched.shape[1], _ELEMENTS_A_RANK * count)))
    memory = like.new_empty(len(blocks[0]), len(searched))
    for rows in blocks:
        block, similarities = queries.index_select(0, rows.to(like.device)).to(like), memory[: len(rows)]
        block /= largest_entries(block)
        with without_autocast(like.device):
            for part, columns in zip(scaled_parts(), similarities.split(len(parts[0]), 1), strict=True):
                columns.addmm_(block, part.T, beta=0)
        similarities /= lengths
        similarities[:, copies] = similarities[:, originals[copies]]
        yield rows, similarities
