"""Double MNIST, built from MNIST: the hundred numbers from 00 to 99, in torchmeta's 64, 16 and 20 classes."""

import torch
import torch.nn.functional as F
from torch import Tensor

from common.data import ImageSet
from uniform_prior.adapters.torchmeta import load

SIDE, DIGIT = 64, 28


def double_mnist(digits: ImageSet, split: str, *, per_class: int, side: int = SIDE) -> ImageSet:
    """The same images every time: each digit lies at a random place in its half of the picture."""
    names = load().datasets.utils.get_asset("doublemnist", f"{split}.json")
    members = {name: (digits.labels == label).nonzero()[:, 0] for label, name in enumerate(digits.class_names)}
    classes = []
    for name in names:
        generator = torch.Generator().manual_seed(int(name))
        halves = []
        for digit in name:
            chosen = members[digit][torch.randint(len(members[digit]), (per_class,), generator=generator)]
            halves.append(_scatter(digits.images[chosen, 0], generator))
        pictures = torch.cat(halves, dim=2)[:, None]
        classes.append(F.adaptive_avg_pool2d(pictures.float(), side).round().byte())
    return ImageSet(torch.cat(classes), torch.arange(len(names)).repeat_interleave(per_class), tuple(names))


def _scatter(digits: Tensor, generator: torch.Generator) -> Tensor:
    count = len(digits)
    rows, columns = (
        torch.randint(room - DIGIT + 1, (count, 1), generator=generator) + torch.arange(DIGIT)
        for room in (SIDE, SIDE // 2)
    )
    half = digits.new_zeros(count, SIDE, SIDE // 2)
    half[torch.arange(count)[:, None, None], rows[:, :, None], columns[:, None]] = digits
    return half
