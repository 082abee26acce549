"""The networks and the data handling of the digit experiments. Every image is grey and 28 pixels wide."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from common.data import ImageSet

SIDE = 28
LENET, RESNET = "LeNet", "ResNet-18"


def network(backbone: str, resnet_width: int, device: torch.device) -> nn.Sequential:
    """An `encoder`, whose output is what the paper regularizes, and a linear `head`."""
    encoder, width = (_lenet(), 500) if backbone == LENET else (_resnet(resnet_width), 8 * resnet_width)
    model = nn.Sequential(OrderedDict(encoder=encoder, head=nn.Linear(width, 10))).to(device)
    if backbone == LENET:
        model.apply(_initialize_as_tensorflow)
    # Channels last is faster on a CPU, but there torch 2.14 corrupts memory in a very narrow ResNet's shortcuts.
    if device.type == "cpu" and (backbone == LENET or resnet_width >= 16):
        model.to(memory_format=torch.channels_last)
    return model


def _lenet() -> nn.Module:
    """ADDA's. Pooling before the ReLU gives the same values for a quarter of the work."""
    return nn.Sequential(
        *(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(800, 500), nn.ReLU()),
    )


def _initialize_as_tensorflow(layer: nn.Module) -> None:
    """The paper quotes its LeNet baselines from ADDA, whose code keeps TensorFlow's defaults."""
    if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)


def _resnet(width: int) -> nn.Module:
    import timm  # slow to import, and LeNet does not need it

    channels = (width, 2 * width, 4 * width, 8 * width)
    return timm.create_model("resnet18", in_chans=1, num_classes=0, channels=channels, zero_init_last=False)


@dataclass(frozen=True)
class Digits:
    """Images and labels on the device that trains."""

    pixels: Tensor
    labels: Tensor

    @classmethod
    def draw(cls, split: ImageSet, device: torch.device, *, count: int | None = None, seed: int = 0) -> Digits:
        """`count` images chosen by `seed`, or all."""
        if count is not None:
            split = split.sample(count, seed=seed)
        return cls(split.images.to(device), split.labels.to(device))

    def __len__(self) -> int:
        return len(self.labels)

    def images(self, indices: Tensor | slice) -> Tensor:
        return self.pixels[indices] / 255


@torch.no_grad()
def accuracy(model: nn.Module, digits: Digits, batch: int = 500) -> float:
    """In percent."""
    model.eval()
    parts = [model(digits.images(slice(start, start + batch))).argmax(1) for start in range(0, len(digits), batch)]
    model.train()
    return 100 * int((torch.cat(parts) == digits.labels).sum()) / len(digits)
