"""The test-time shifts, rotations and scaling of section 4.5 of Uniform Priors."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from common.data import ImageSet

SHIFT, ROTATION, SCALING = 4.0, 30.0, 0.25  # the limits: pixels, degrees, and a share of the size


def draw_distortions(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Shifts (right, down), angles and zooms, from a seed of their own."""
    draws = 2 * torch.rand(count, 4, generator=torch.Generator().manual_seed(0)) - 1
    return SHIFT * draws[:, :2], ROTATION * draws[:, 2], 1 + SCALING * draws[:, 3]


def distort(images: Tensor, shifts: Tensor, degrees: Tensor, zooms: Tensor) -> Tensor:
    """Turn each square uint8 image clockwise and zoom it about its centre, then shift it. The gaps are black."""
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    inverse = torch.stack([cos, sin, -sin, cos], 1).view(-1, 2, 2) / zooms.view(-1, 1, 1)
    offsets = -inverse @ (2 * shifts / images.shape[-1]).unsqueeze(2)
    grid = affine_grid(torch.cat([inverse, offsets], 2), list(images.shape), align_corners=False)
    return grid_sample(images.float(), grid, align_corners=False).round().to(torch.uint8)


def distorted(split: ImageSet) -> ImageSet:
    """The same images for every model."""
    return replace(split, images=distort(split.images, *draw_distortions(len(split))))
