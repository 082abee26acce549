"""Which rows are worth labelling first."""

from collections.abc import Iterable
from operator import index
from typing import Any

import torch
from torch import Tensor

from uniform_prior._support.argument_types import Features
from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.checks import is_count, require
from uniform_prior._support.randomness import generator_from, permutation
from uniform_prior.features.rows import as_rows, first_copies, in_blocks, require_finite, unit_length
from uniform_prior.transfer.neighbours import nearest_rows
from uniform_prior.transfer.uniformizer import MIN_ROWS, Uniformizer

_CANDIDATES, _MOST_CHOSEN = 2048, 512  # the time is cubic in the first. Beyond the second, random rows do as well
_NEIGHBOURS, _DIFFUSION, _NOISE = 10, 0.95, 0.3


def rows_to_label(features: Features, count: int, *, labelled: Iterable[int] = ()) -> list[int]:
    """Picks the samples that are most worth labelling, and returns their positions with the most useful first.

    Each is typical of a part of the data that the earlier ones leave unexplained. Give their labels to `adapt_head` or
    to a `FewShotClassifier`. The same features always give the same choice, which never includes duplicates.

    The first 512 are chosen greedily among 2,048 random candidates, to reduce the variance of a Gaussian process on
    the graph of nearest neighbours. Any further ones are random.

    Args:
        features: The model's features, of shape (samples, width).
        count: How many samples to pick.
        labelled: The positions of samples that you have already seen, such as the keys of `adapt_head`'s `labels`.

    Examples:
        >>> import torch
        >>> from uniform_prior import rows_to_label
        >>> classes = torch.arange(400) % 4
        >>> features = 5 * torch.eye(16)[classes] + 0.5 * torch.randn(400, 16)
        >>> sorted(classes[rows_to_label(features, 4)].tolist())
        [0, 1, 2, 3]
    """
    rows = as_rows(features).detach()
    require(is_count(count), "count", count, "a positive integer")
    require_finite(rows)
    first = first_copies(in_blocks(rows))
    seen = first[row_numbers(labelled, len(rows), "labelled")].unique()
    order = permutation(len(rows), generator_from("rows to label"))
    order = order[(first[order] == order) & ~torch.isin(order, seen)]
    if count > len(order):
        raise ValueError(f"Only {len(order):,} distinct samples are left to label, but count is {count:,}. Lower it.")
    seen = seen[permutation(len(seen), generator_from("rows to label"))[:_MOST_CHOSEN]]
    pool = torch.cat([seen, order[:_CANDIDATES]])
    chosen = []
    if len(pool) > MIN_ROWS:  # one may be a row of zeros, which a Uniformizer does not count
        with without_autocast("cpu"):
            points = unit_length(rows[pool].cpu().double()).float()
            points = Uniformizer().fit(points, across_ranks=False)(points)
            chosen = pool[_most_telling(_kernel(points), len(seen), min(count, _MOST_CHOSEN))].tolist()
    return list(dict.fromkeys(chosen + order[: 2 * count].tolist()))[:count]


def row_numbers(given: Iterable[Any], rows: int, name: str) -> Tensor:
    try:
        listed = given.tolist() if hasattr(given, "tolist") else list(given)
        numbers = [-1 if isinstance(row, bool) else index(row) for row in listed]
    except TypeError as error:
        raise TypeError(f"{name} must name samples by their positions, counted from 0 ({error}).") from error
    for row, number in zip(listed, numbers, strict=True):
        if not 0 <= number < rows:
            raise ValueError(f"{name} names sample {row!r}, but the samples are numbered from 0 to {rows - 1:,}.")
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _kernel(points: Tensor) -> Tensor:
    """How much each row tells of each other: diffusion on the graph of neighbours, plus a linear kernel."""
    links = points.new_zeros(len(points), len(points)).scatter_(1, nearest_rows(points, _NEIGHBOURS), 1.0)
    links = links + links.T
    scales = links.sum(1).rsqrt()
    system = (-_DIFFUSION * scales.outer(scales) * links).fill_diagonal_(1)
    kernel = torch.cholesky_inverse(torch.linalg.cholesky(system.double()))  # float32 would meet denormal numbers
    scales = kernel.diagonal().rsqrt()
    return (kernel * scales.outer(scales)).float().addmm_(points, points.T, alpha=_NOISE)


def _most_telling(kernel: Tensor, seen: int, count: int) -> list[int]:
    """In a Gaussian process, each row in turn removes the most variance from all. The first `seen` rows are given."""
    chosen: list[int] = []
    for step in range(seen + count):
        row = step
        if step >= seen:
            removed = kernel.norm(dim=1).square() / (kernel.diagonal() + _NOISE)
            removed[chosen] = -1
            row = int(removed.argmax())
        chosen.append(row)
        known = kernel[row].clone()
        kernel.addr_(known, known, alpha=-1 / float(known[row] + _NOISE))
    return chosen[seen:]
