"""3x3 convolution of tiny maps, on which a CPU's usual kernel spends half its time rearranging the weights."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)
LARGEST_HEIGHT = len(_POINTS) - 1


class SmallMapConv(nn.Module):
    """Winograd's algorithm down the maps, with a whole column as its tile, and one matrix product across them."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.weight = nn.Parameter(conv.weight.detach().permute(2, 3, 1, 0).contiguous())

    def forward(self, maps: Tensor) -> Tensor:
        batch, channels, height, width = maps.shape
        of_maps, of_kernels, back = (matrix.to(maps) for matrix in _transforms(height))
        values = (of_maps @ maps.permute(2, 3, 0, 1).flatten(1)).view(-1, width, batch, channels)
        padded = pad(values, (0, 0, 0, 0, 1, 1))
        windows = torch.cat([padded[:, shift : shift + width] for shift in range(3)], -1).flatten(1, 2)
        kernels = (of_kernels @ self.weight.flatten(1)).view(len(values), 3 * channels, -1)
        return (back @ (windows @ kernels).flatten(1)).view(height, width, batch, -1).permute(2, 3, 0, 1).contiguous()


def speed_up_small_maps(block: nn.Module, height: int) -> None:
    """Swap the plain 3x3 convolutions of a residual block whose maps have this height."""
    for name, layer in block.named_children():
        if height <= LARGEST_HEIGHT and _is_plain(layer):
            setattr(block, name, SmallMapConv(layer))  # type: ignore[arg-type]


def _is_plain(layer: nn.Module) -> bool:
    if type(layer) is not nn.Conv2d or layer.bias is not None or (layer.groups, layer.padding_mode) != (1, "zeros"):
        return False
    return (layer.kernel_size, layer.stride, layer.padding, layer.dilation) == ((3, 3), (1, 1), (1, 1), (1, 1))


@cache
def _transforms(height: int) -> tuple[Tensor, Tensor, Tensor]:
    """Convolving multiplies polynomials: evaluate both at `height + 2` points, and interpolate their product."""
    points = torch.tensor(_POINTS[: height + 1], dtype=torch.float64)

    def evaluation(terms: int) -> Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64)[-1:]
        return torch.cat([points[:, None] ** torch.arange(terms), at_infinity])

    return evaluation(height), evaluation(3).flip(1), evaluation(height + 2).inverse()[1:-1]
