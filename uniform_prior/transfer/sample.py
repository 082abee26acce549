"""A bounded sample of any number of rows, taken in one pass over a matrix, a stream, or every rank's shard."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from uniform_prior._support.distributed import rank, world_size
from uniform_prior._support.labels import NO_LABEL, Labels, as_labels, warn_of_minus_ones
from uniform_prior._support.seeds import derive_seed
from uniform_prior.features.columns import column_keys, require_same_order
from uniform_prior.features.rows import as_rows, in_blocks, precise, require_finite

_CLASSMATES = 8  # taken together, so that a sample of very many classes still shows how rows vary within one


@dataclass(frozen=True)
class Sample:
    rows: Tensor
    labels: Tensor | None  # a key for each row's class that is the same in every batch and rank, or NO_LABEL
    lots: Tensor  # a number for each row that follows from its position alone. Low ones are kept

    def __getitem__(self, kept: Tensor) -> "Sample":
        labels = None if self.labels is None else self.labels[kept]
        return Sample(self.rows[kept.to(self.rows.device)], labels, self.lots[kept])

    def without_rows(self) -> "Sample":
        return Sample(torch.empty(len(self.rows), 0, device="cpu"), self.labels, self.lots)

    def to(self, device: torch.device | str) -> "Sample":
        return Sample(self.rows.to(device), self.labels, self.lots)


def draw_sample(
    features: Any, labels: Any, size: int, *, across_ranks: bool, check_width: Callable[[int], None]
) -> Sample:
    """At most `size` rows that are not all zeros, however they are cut into batches. Every row is checked."""
    if not across_ranks or world_size() == 1:
        return _local_sample(features, labels, size, check_width, shard=0)
    try:
        mine = _local_sample(features, labels, size, check_width, shard=rank())
    except Exception as error:
        from_each_rank(f"Rank {rank()} could not read its features: {error}")  # or the others would wait for ever
        raise
    outlines = from_each_rank(mine.without_rows())
    if failures := [outline for outline in outlines if isinstance(outline, str)]:
        raise ValueError(failures[0])
    # Only the chosen rows travel, so that memory does not grow with the ranks.
    kept = _lowest(_joined(outlines, "rank"), size) - sum(len(outline.lots) for outline in outlines[: rank()])
    whole = _joined(from_each_rank(mine[kept[(kept >= 0) & (kept < len(mine.lots))]].to("cpu")), "rank")
    return whole[_lowest(whole, size)].to(mine.rows.device)


def from_each_rank(value: Any) -> list[Any]:
    values = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def _local_sample(features: Any, labels: Any, size: int, check_width: Callable[[int], None], *, shard: int) -> Sample:
    held, seen, unsorted, minus_ones = [], 0, 0, 0
    for rows, given in _batches(features, labels):
        check_width(rows.shape[1])  # before any row is read
        classes = None
        if given is not None:
            read = as_labels(given, len(rows))
            classes, minus_ones = _keys(read), minus_ones + read.minus_ones
        require_finite(rows, first_row=seen)
        batch = Sample(rows, classes, _scrambled(torch.arange(seen, seen + len(rows), device="cpu") + (shard << 40)))
        usable = torch.cat([block.any(1) for block in in_blocks(rows)]).cpu().nonzero()[:, 0]  # zeros have no direction
        # Indexing copies, which matters for a stream that reuses its buffer.
        batch = batch[usable[_lowest(batch.without_rows()[usable], size)]]
        held.append(Sample(precise(batch.rows), batch.labels, batch.lots))
        _require_alike([held[0], held[-1]], "batch")
        seen, unsorted = seen + len(rows), unsorted + len(batch.rows)
        if unsorted > size:
            whole = _joined(held, "batch")
            held, unsorted = [whole[_lowest(whole, size)]], 0
    whole = _joined(held, "batch")
    # Beside other negative labels, or only 0 and 1, -1 may well be a class.
    if whole.labels is not None and (whole.labels.min() < NO_LABEL or 0 <= whole.labels.max() <= 1):
        warn_of_minus_ones(minus_ones, stacklevel=5)
    return whole[_lowest(whole, size)]


def _keys(labels: Labels) -> Tensor:
    keys = [derive_seed(label) if isinstance(label, str) else label for label in labels.classes]
    return torch.tensor([*keys, NO_LABEL], device="cpu")[labels.numbers]


def _batches(features: Any, labels: Any) -> Iterator[tuple[Tensor, Any]]:
    whole = hasattr(features, "__array__") or isinstance(features, nn.Module | Mapping | str)
    if whole or not isinstance(features, Iterable):
        yield as_rows(features).detach(), labels
        return
    if labels is not None:
        raise TypeError("A stream carries its own labels. Let each batch be a pair (features, labels), or join them.")
    if isinstance(features, tuple) and len(features) == 2 and getattr(features[1], "ndim", 1) == 1:
        raise TypeError("Unpack what embed returns: features, labels = embed(...), then fit(features, labels).")
    columns = None
    for batch in features:
        paired = isinstance(batch, tuple | list) and len(batch) in (1, 2) and hasattr(batch[0], "__array__")
        given, classes = (*batch, None)[:2] if paired else (batch, None)
        require_same_order(columns, given, "a batch", "the one before it")
        columns = column_keys(given)
        yield as_rows(given, "A stream's batches of features").detach(), classes


def _lowest(sample: Sample, size: int) -> Tensor:
    """The numbers of the rows to keep, in the order of their lots. Classes take turns, the unlabelled rows as one."""
    order = sample.lots.argsort(stable=True)
    if sample.labels is None or len(order) <= size:
        return order[:size]
    by_class = order[sample.labels[order].argsort(stable=True)]
    labels = sample.labels[by_class]
    turn = (torch.arange(len(labels), device="cpu") - torch.searchsorted(labels, labels)) // _CLASSMATES
    kept = by_class[((turn << 32) + _scrambled(labels)).argsort(stable=True)[:size]]
    return kept[sample.lots[kept].argsort(stable=True)]


def _scrambled(numbers: Tensor) -> Tensor:
    """A hash of 31 bits. Unlike a generator's draws, it does not depend on how the rows were batched."""
    mixed = (numbers ^ (numbers >> 31) * 7919) & 0x7FFFFFFF
    for _ in range(3):
        mixed = ((mixed ^ (mixed >> 15)) * 0x2C1B3C6D + 1) & 0x7FFFFFFF
    return mixed


def _joined(parts: list[Sample], part: str) -> Sample:
    parts = [sample for sample in parts if len(sample.lots)]
    if not parts:
        return Sample(torch.empty(0, 0), None, torch.empty(0, dtype=torch.int64, device="cpu"))
    _require_alike(parts, part)
    labels = [sample.labels for sample in parts if sample.labels is not None]
    rows, lots = torch.cat([sample.rows for sample in parts]), torch.cat([sample.lots for sample in parts])
    return Sample(rows, torch.cat(labels) if labels else None, lots)


def _require_alike(parts: list[Sample], part: str) -> None:
    parts = [sample for sample in parts if len(sample.lots)]
    if len(widths := {sample.rows.shape[1] for sample in parts}) > 1:
        raise ValueError(f"The features' width differs from one {part} to another: {sorted(widths)}. Use one layer.")
    if len({sample.labels is None for sample in parts}) > 1:
        raise ValueError(f"One {part} has labels and another has none. Give labels with all, or with none.")
