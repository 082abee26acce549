"""Small shifts, over which the teacher's features are averaged.

Without them its labels hinge on an image's exact position. The model learns that, and passes it on to the next teacher.
"""

import torch
from torch import Tensor

LARGEST_SHIFT = 0.07  # of the side: 2 pixels of 28


def can_shift(images: Tensor) -> bool:
    """Only (images, C, H, W) has a known geometry."""
    return images.dim() == 4 and round(LARGEST_SHIFT * max(images.shape[2:])) > 0


def shifted(images: Tensor, generator: torch.Generator) -> Tensor:
    """Each image moves by whole pixels, and its edges fill the gaps."""
    for axis in (2, 3):
        side = images.shape[axis]
        reach = round(LARGEST_SHIFT * side)
        offsets = torch.randint(-reach, reach + 1, (len(images), 1), generator=generator, device="cpu")
        sources = (torch.arange(side, device="cpu") + offsets).clamp(0, side - 1).to(images.device)
        images = images.gather(axis, sources[:, None].unsqueeze(5 - axis).expand_as(images))
    return images
