"""Keeping a GPU busy: a small model's step is hundreds of kernels, and launching one takes longer than running it."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

Step = Callable[[], None]


def upload(tensor: Tensor, like: Tensor) -> Tensor:
    """To the device and type of `like`, without waiting for the GPU."""
    if like.is_cuda and tensor.is_cpu:
        return tensor.pin_memory().to(like.device, non_blocking=True).to(like.dtype)
    return tensor.to(like)


class Recorder:
    """Turns steps into CUDA graphs. They share their memory, so only the newest may still be called."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._newest: torch.cuda.CUDAGraph | None = None  # keeps the memory for the next

    def replayed(self, step: Step) -> Step:
        """`step` must leave its results in tensors that exist already. One that cannot be recorded runs as it is."""

        def calls() -> Iterator[None]:
            waits = self._rehearse(step)
            yield
            graph = None if waits else self._record(step)
            repeat = step if graph is None else graph.replay
            while True:
                repeat()
                yield

        return calls().__next__

    def _rehearse(self, step: Step) -> bool:
        """Runs it, and tells whether it waits for the GPU. That would break a recording, and torch's generator too."""
        mode = torch.cuda.get_sync_debug_mode()
        with self._aside(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode(mode or "warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        return any("called a synchronizing" in str(warning.message) for warning in caught)

    def _record(self, step: Step) -> torch.cuda.CUDAGraph | None:
        graph, pool = torch.cuda.CUDAGraph(), self._newest.pool() if self._newest else None
        try:
            with self._aside(), _without_garbage_collection():
                graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads may use the GPU
                try:
                    step()
                finally:
                    graph.capture_end()
        except RuntimeError:  # recording runs nothing, so nothing is half done
            return None
        self._newest = graph
        return graph

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """CUDA cannot record the default stream."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Freeing some old graph would break a recording."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
