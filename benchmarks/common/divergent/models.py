"""The two networks of Reptile's code, with TensorFlow's initialization and batch norm."""

import math
from functools import partial

import torch
from torch import nn

from common.divergent.settings import WAYS
from common.networks import conv_blocks


def reptile_network(dataset: str, side: int, width: int | None = None) -> nn.Sequential:
    norm, relu = partial(nn.BatchNorm2d, eps=1e-3, track_running_stats=False), nn.ReLU(inplace=True)
    channels, usual_width, stride = (1, 64, 2) if dataset == "omniglot" else (3, 32, 1)
    width = width or usual_width
    ending = [relu] if stride == 2 else [nn.MaxPool2d(2, ceil_mode=True), relu]
    layers = conv_blocks(channels, [width] * 4, stride=stride, ending=ending, norm=norm)
    head = nn.Linear(width * math.ceil(side / 2**4) ** 2, WAYS)
    nn.init.zeros_(head.bias)
    network = nn.Sequential(*layers, nn.Flatten(), head)
    for weight in network.parameters():
        if weight.dim() > 1:
            nn.init.xavier_uniform_(weight)
    return network


def placed(network: nn.Sequential, device: torch.device) -> nn.Sequential:
    """Channels last is faster on a CPU."""
    layout = torch.channels_last if device.type == "cpu" else torch.contiguous_format
    return network.to(device, memory_format=layout)  # type: ignore[call-overload]
