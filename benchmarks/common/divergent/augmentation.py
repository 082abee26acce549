"""The low augmentation of the paper's UMTRA baseline (section 4.4)."""

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional


def low_augmentation(images: Tensor) -> Tensor:
    """Applies each of the four changes with probability one half, anew for each image."""
    return torch.stack([_augment(image) for image in images])


def _augment(image: Tensor) -> Tensor:
    flip, recolour, rotate, crop = (torch.rand(4) < 0.5).tolist()
    grey = len(image) == 1
    if flip:
        image = image.flip(-1)
    if recolour:
        if not grey:
            image = functional.adjust_hue(image, _between(-0.08, 0.08))
            image = functional.adjust_saturation(image, _between(0.6, 1.6))
        image = functional.adjust_contrast((image + _between(-0.05, 0.05)).clamp(0, 1), _between(0.7, 1.3))
    if rotate:
        paper = float(image.max()) if grey else 0.0  # Omniglot's corners stay blank
        image = functional.rotate(image, _between(-45, 45), InterpolationMode.BILINEAR, fill=[paper])
    if crop:
        side = image.shape[-1]
        image = functional.resize(v2.RandomCrop(round(side * (1 - _between(0.01, 0.2))))(image), [side, side])
    return image


def _between(low: float, high: float) -> float:
    return float(torch.empty(()).uniform_(low, high))
