"""The default encoder of `train_encoder`."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniform_prior._support.checks import is_count, require
from uniform_prior._support.devices import trains_channels_last
from uniform_prior.transfer.uniformizer import Uniformizer

FORMAT_VERSION = 1
LONGEST_SIDE = 48
_WIDTHS = (32, 64, 64, 64)  # the usual Conv-4 starts with 64, which takes over half as long again
_CELLS = (3, 3, 2, 2)  # along each side of a block's maps, once they are pooled into features
_LAST_WEIGHT = 0.25  # its maps meet no ReLU and little pooling, and would drown the others


class ConvEncoder(nn.Module):
    """The small network that `train_encoder` trains by default: four convolutions, from images to unit-length features.

    `train_encoder` ends it with a fitted `Uniformizer`. It resizes images and converts between grey and RGB as needed,
    but refuses images of other proportions than it was trained on. Its state includes the arguments, so
    `ConvEncoder().load_state_dict(state)` restores any such encoder.

    Args:
        channels: The number of channels of the images.
        size: The (height, width) of the images. Larger ones are shrunk until their longer side is 48.
        all_blocks: Whether to use the maps of all four blocks, which gives 1,376 features and suits photographs, or
            only those of the last, which gives 256.

    Attributes:
        blocks: The part that is trained. `blocks[i]` can take a regularizer.
        uniformizer: The last step, which is skipped until it has been fitted.

    Examples:
        >>> import torch
        >>> from uniform_prior.tasks import ConvEncoder
        >>> torch.save(ConvEncoder(channels=1, all_blocks=False).state_dict(), "encoder.pt")
        >>> encoder = ConvEncoder().eval()
        >>> encoder.load_state_dict(torch.load("encoder.pt"))
        <All keys matched successfully>
        >>> encoder(torch.rand(5, 3, 40, 40)).shape  # turned grey, and resized to 28 pixels
        torch.Size([5, 256])
    """

    format_version: Tensor
    layout: Tensor
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, *, channels: int = 3, size: tuple[int, int] = (28, 28), all_blocks: bool = True) -> None:
        super().__init__()
        require(is_count(channels), "channels", channels, "a positive integer")
        valid = isinstance(size, tuple | list) and len(size) == 2 and all(map(is_count, size))
        require(valid, "size", size, "(height, width)")
        shrink = min(1, LONGEST_SIDE / max(size))
        self.channels, self.all_blocks = channels, bool(all_blocks)
        self.size = max(1, round(size[0] * shrink)), max(1, round(size[1] * shrink))
        self.register_buffer("format_version", torch.tensor(FORMAT_VERSION))
        self.register_buffer("layout", torch.tensor([channels, *self.size, self.all_blocks]))
        self.register_buffer("pixel_mean", torch.tensor(0.0))
        self.register_buffer("pixel_std", torch.tensor(1.0))
        self.blocks = nn.Sequential(
            _block(channels, _WIDTHS[0]), *(_block(*pair, nn.ReLU()) for pair in pairwise(_WIDTHS))
        )
        self.uniformizer = Uniformizer()

    def forward(self, images: Tensor) -> Tensor:
        """Maps (images, channels, height, width) to one embedding of unit length per image."""
        maps, parts = self._prepared(images), []
        for block, cells in zip(self.blocks, _CELLS, strict=True):
            maps = block(maps)
            if block is self.blocks[-1]:
                parts.append(_LAST_WEIGHT * _pooled(maps, cells))
            elif self.all_blocks:
                parts.append(_pooled(maps.relu(), cells))
        features = torch.cat(parts, 1)
        return self.uniformizer(features) if self.uniformizer.in_features else F.normalize(features)

    @property
    def _learned_size(self) -> tuple[int, int]:
        """At which `embed` reads images for it."""
        return self.size

    def _last_block(self, images: Tensor) -> Tensor:
        """What the loss sees. It ends without a ReLU, under which no two images are more than a right angle apart."""
        return self.blocks(self._prepared(images)).flatten(1)

    def _prepared(self, images: Tensor) -> Tensor:
        self._check(images)
        images = (images / 255 if images.dtype == torch.uint8 else images).to(self.pixel_mean.dtype)
        if images.shape[1] > self.channels:
            red, green, blue = images.split(1, 1)
            images = 0.299 * red + 0.587 * green + 0.114 * blue  # as Pillow does, and so ImageFiles
        if images.shape[2:] != self.size:
            images = _resized(images, self.size)
        images = ((images - self.pixel_mean) / self.pixel_std).expand(-1, self.channels, -1, -1)
        if not trains_channels_last(images.device):
            return images.clone(memory_format=torch.contiguous_format)
        # Channels last is faster. `contiguous` would leave a single channel as it is.
        return images.permute(0, 2, 3, 1).clone(memory_format=torch.contiguous_format).permute(0, 3, 1, 2)

    def _check(self, images: Tensor) -> None:
        if torch.jit.is_tracing():  # its shapes are tensors
            return
        if images.dim() != 4 or {int(images.shape[1]), self.channels} not in ({self.channels}, {1, 3}):
            raise ValueError(
                f"This encoder takes (images, {self.channels}, height, width), but got {tuple(images.shape)}. "
                "For one image, pass image[None]."
            )
        (height, width), scale = images.shape[2:], max(self.size) / max(images.shape[2:])
        if abs(height * scale - self.size[0]) + abs(width * scale - self.size[1]) > 1 + 0.1 * min(self.size):
            raise ValueError(
                f"This encoder learned from images with the proportions of {self.size}, and would distort these of "
                f"{(height, width)}. Read them as the training images were: ImageFiles(paths, size=images.size)."
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (version := int(state_dict.get(f"{prefix}format_version", FORMAT_VERSION))) > FORMAT_VERSION:
            raise ValueError(
                f"The ConvEncoder's state has format version {version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade uniform-prior to load it."
            )
        if f"{prefix}layout" in state_dict:
            channels, height, width, all_blocks = state_dict[f"{prefix}layout"].tolist()
            if channels != self.channels:
                weight = self.get_parameter("blocks.0.0.weight")
                weight.data = weight.new_empty(_WIDTHS[0], channels, 3, 3)
                self.get_submodule("blocks.0.0").in_channels = channels
            self.channels, self.size, self.all_blocks = channels, (height, width), bool(all_blocks)
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _block(channels: int, width: int, *first: nn.Module) -> nn.Sequential:
    """Pooling comes before batch norm, which then has a quarter of the work, and keeps an odd last row and column."""
    convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
    return nn.Sequential(*first, convolution, nn.MaxPool2d(2, ceil_mode=True), nn.BatchNorm2d(width))


def _resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Antialiased resizing, as products: torch 2.6 has no kernel for it on MPS."""
    identities = (torch.eye(side, dtype=torch.float32, device="cpu")[None, None] for side in images.shape[2:])
    down, across = (
        F.interpolate(identity, (new, identity.shape[3]), mode="bilinear", antialias=True)[0, 0].to(images)
        for identity, new in zip(identities, size, strict=True)
    )
    return down @ images @ across.T


def _pooled(maps: Tensor, cells: int) -> Tensor:
    """Adaptive average pooling, as products: MPS has it only for sides that divide evenly."""
    down, across = (
        F.adaptive_avg_pool1d(torch.eye(side, dtype=torch.float32, device="cpu")[None], cells)[0].to(maps)
        for side in maps.shape[2:]
    )
    return (down.T @ maps @ across).flatten(1) / cells
