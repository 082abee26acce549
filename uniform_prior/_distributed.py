"""Collectives over the default process group that do nothing in a single process."""

import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def average_over_ranks(tensor: Tensor) -> Tensor:
    """In place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
        tensor /= world_size()
    return tensor


def from_first_rank(tensor: Tensor) -> Tensor:
    received = tensor.clone()
    dist.broadcast(received, src=0)
    return received
