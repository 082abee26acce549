"""Interleaved timing, peak memory and the floor, on the CPU and on CUDA."""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch.autograd.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from common.speed.rows import Row, Timing

Work = Callable[[], object]

_MATRIX = "matrix product"


@dataclass(frozen=True)
class Bench:
    """Where and how work is timed. At the smoke scale, callers shrink their work and `time` runs it once."""

    device: torch.device
    smoke: bool = False
    clock: Callable[[], float] = time.perf_counter

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    def time(
        self,
        title: str,
        works: Mapping[str, Work],
        *,
        rounds: int,
        calls: int = 1,
        warm_up: int = 1,
        operations: float | None = None,
        memory: bool = True,
    ) -> Row:
        """Each round times `calls` calls of every work in turn, so that a drift of the machine reaches all alike.

        With `operations`, a large matrix product takes its turn too, and its rate gives the floor.
        """
        side = 32 if self.smoke else 4096 if self.cuda else 768
        timed = {name: (work, 1 if self.smoke else calls) for name, work in works.items()}
        if operations is not None:
            left, right, product = torch.ones(3, side, side, device=self.device)
            timed[_MATRIX] = (lambda: torch.mm(left, right, out=product), 1)
        for work, _ in timed.values():
            for _ in range(min(warm_up, 1) if self.smoke else warm_up):
                work()
        samples: dict[str, list[float]] = {name: [] for name in timed}
        for index in range(1 if self.smoke else rounds):
            for name in reversed(timed) if index % 2 else timed:
                samples[name].append(self.seconds(*timed[name]))

        row = Row(title)
        for name, work in works.items():
            row.timings[name] = summary(samples[name], self.peak_bytes(work) if memory else None)
        if operations is not None:
            row.matrix_rate = 2 * side**3 / statistics.median(samples[_MATRIX])
            row.floor_seconds = operations / row.matrix_rate
        return row

    def seconds(self, work: Work, calls: int = 1) -> float:
        """The mean of these calls, until the device has finished them."""
        start = self.now()
        for _ in range(calls):
            work()
        return (self.now() - start) / calls

    def now(self) -> float:
        if self.cuda:
            torch.cuda.synchronize(self.device)
        return self.clock()

    def peak_bytes(self, work: Work) -> int:
        """The most that torch's allocator holds during one call, above what it held before."""
        if self.cuda:
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            work()
            return torch.cuda.max_memory_allocated(self.device) - before
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces every start and stop
        with profile(profile_memory=True) as recording:
            work()
        changes = [event for event in recording.kineto_results.events() if event.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        return max(accumulate((event.nbytes() for event in changes), initial=0))


def summary(samples: list[float], peak_bytes: int | None = None) -> Timing:
    low, median, high = map(float, np.quantile(samples, [0.25, 0.5, 0.75]))
    return Timing(median, (low, high), peak_bytes)


def counted_operations(work: Work) -> int:
    """Of the matrix products and convolutions in one call, forward and backward. A multiply-add counts as two."""
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()
