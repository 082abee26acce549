"""Recall@1 over a test set as large as Stanford Online Products'."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from common.dml.scores import recall_at_1
from common.speed.rows import Row, Target
from common.speed.timing import Bench, summary

_WIDTH, _CLASS_SIZE = 128, 5


def rows(bench: Bench) -> Iterator[Row]:
    if bench.cuda:
        return  # the scores are always worked out on the CPU
    sizes = (20, 200) if bench.smoke else (6_000, 60_000)
    (seconds, peak), (grown_seconds, grown_peak) = measured = [_once(bench, size) for size in sizes]
    timings = {f"{size:,} images": summary([once[0]], once[1]) for size, once in zip(sizes, measured, strict=True)}
    targets = [
        Target("time at 10× the images, and 100× the pairs", grown_seconds / seconds, at_most=125),
        Target("memory at 10× the images", grown_peak / peak, at_most=10),
        Target(f"memory at {sizes[1]:,} images", grown_peak / 2**20, "MiB", at_most=256),
    ]
    yield Row(f"Recall@1, width {_WIDTH}", timings, targets=targets, note="one call each, on random embeddings.")


def _once(bench: Bench, size: int) -> tuple[float, int]:
    """Seconds and peak bytes from one call. Its operations are so few and large that the profiler costs nothing."""
    embeddings, labels = torch.randn(size, _WIDTH), torch.arange(size) // _CLASS_SIZE
    seconds = []
    peak = bench.peak_bytes(lambda: seconds.append(bench.seconds(lambda: recall_at_1(embeddings, labels))))
    return seconds[0], peak
