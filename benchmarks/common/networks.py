"""Conv-4's blocks, a residual layer for frozen features, and running any network on uint8 images."""

import copy
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from common.data import ImageSet
from uniform_prior import embed


def conv_blocks(
    channels: int,
    widths: Sequence[int],
    *,
    stride: int,
    ending: Sequence[nn.Module],
    conv: Callable[..., nn.Module] = nn.Conv2d,
    norm: Callable[[int], nn.Module] = nn.BatchNorm2d,
) -> list[nn.Module]:
    """For each width a 3×3 convolution, batch norm, which would cancel a bias, and copies of the `ending` layers."""
    layers = []
    for width in widths:
        layers += [conv(channels, width, 3, stride, padding=1, bias=False), norm(width), *copy.deepcopy(ending)]
        channels = width
    return layers


def as_input(images: Tensor) -> Tensor:
    """uint8 `(N, C, H, W)` as floats in [0, 1], in the layout in which convolutions and pooling run fastest."""
    return images.to(torch.float32, memory_format=torch.channels_last).div_(255)


def outputs_of(model: nn.Module, images: Tensor, prepare: Callable[[Tensor], Tensor] = as_input) -> Tensor:
    """In eval mode, on the model's device."""
    device = next(model.parameters()).device
    return embed(model, (prepare(batch.to(device)) for batch in images.split(256)), progress=False)[0]


def accuracy(model: nn.Module, split: ImageSet, prepare: Callable[[Tensor], Tensor] = as_input) -> float:
    """In percent. A model that diverged scores NaN."""
    logits = outputs_of(model, split.images, prepare).to(split.labels.device)
    return 100 * int((logits.argmax(1) == split.labels).sum()) / len(split) if logits.isfinite().all() else math.nan


class Residual(nn.Module):
    """A layer on frozen features that starts as the identity. It collapses them as fine-tuning does, but sooner."""

    def __init__(self, width: int, *, rectified: bool) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(width, 256), nn.Linear(256, width, bias=False)
        self.ending = nn.ReLU() if rectified else nn.Identity()
        nn.init.zeros_(self.up.weight)

    def forward(self, features: Tensor) -> Tensor:
        return self.ending(features + self.up(self.down(features).relu()))
