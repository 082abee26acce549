"""Times and peak memory, on the CPU and on CUDA, and the rows that hold them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from torch.autograd.profiler import profile
from torch.utils import benchmark
from torch.utils.flop_counter import FlopCounterMode

Work = Callable[[], object]

OURS = "ours"
STEP, HEAD = "the step alone", "its head alone"


@dataclass(frozen=True)
class Timing:
    seconds: float  # the median of one call
    quartiles: tuple[float, float]
    peak_bytes: int | None


@dataclass
class Row:
    """One piece of work, done in several ways. The others are shown relative to the first."""

    work: str
    timings: dict[str, Timing] = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True)
class Bench:
    """Where and how work is timed. At the smoke scale, callers shrink their work and it is timed once."""

    device: torch.device
    smoke: bool = False
    cpu_time: bool = False

    @property
    def cuda(self) -> bool:
        return self.device.type == "cuda"

    def time(
        self, title: str, works: Mapping[str, Work], *, rounds: int = 3, seconds: float = 0.3, memory: bool = False
    ) -> Row:
        """Each round warms up every work in turn and repeats it for `seconds`, so that a drift reaches all alike."""
        clock = time.process_time if self.cpu_time else benchmark.timer
        samples: dict[str, list[float]] = {name: [] for name in works}
        for _ in range(1 if self.smoke else rounds):
            for name, work in works.items():
                timer = benchmark.Timer("work()", globals={"work": work}, timer=clock)
                samples[name] += timer.blocked_autorange(min_run_time=0 if self.smoke else seconds).times
        row = Row(title)
        for name, work in works.items():
            low, median, high = np.quantile(samples[name], [0.25, 0.5, 0.75]).tolist()
            row.timings[name] = Timing(median, (low, high), self.peak_bytes(work) if memory else None)
        return row

    def growth(self, title: str, base: Work, grown: Mapping[str, Work], *, rounds: int = 3) -> Row:
        return self.time(title, {"base": base, **grown}, rounds=rounds, memory=True)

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


def counted_operations(work: Work) -> int:
    """Of the matrix products and convolutions in one call, forward and backward. A multiply-add counts as two."""
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()
