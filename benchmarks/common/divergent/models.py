"""The two networks of Reptile's code, with TensorFlow's initialization and batch norm."""

import math

import torch
from torch import nn

from common.divergent.settings import WAYS


def reptile_network(dataset: str, side: int) -> nn.Sequential:
    strided = dataset == "omniglot"
    channels, width = (1, 64) if strided else (3, 32)
    layers: list[nn.Module] = []
    for _ in range(4):
        layers += [
            nn.Conv2d(channels, width, 3, stride=2 if strided else 1, padding=1, bias=False),  # batch norm cancels one
            nn.BatchNorm2d(width, eps=1e-3, track_running_stats=False),
            *([] if strided else [nn.MaxPool2d(2, ceil_mode=True)]),
            nn.ReLU(inplace=True),
        ]
        channels, side = width, math.ceil(side / 2)
    head = nn.Linear(width * side**2, WAYS)
    nn.init.zeros_(head.bias)
    network = nn.Sequential(*layers, nn.Flatten(), head)
    for weight in network.parameters():
        if weight.dim() > 1:
            nn.init.xavier_uniform_(weight)
    return network


def placed(network: nn.Module, device: torch.device) -> nn.Module:
    """Channels last is faster on a CPU."""
    layout = torch.channels_last if device.type == "cpu" else torch.contiguous_format
    return network.to(device, memory_format=layout)  # type: ignore[call-overload]
