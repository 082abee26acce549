"""The classes, head and shift that adapt_head's tests share."""

import numpy as np
import torch
from torch import nn

WIDTH, CLASSES = 48, 8
EVEN, FEW = [80] * CLASSES, [200, 200] + [0] * (CLASSES - 2)
LONG_TAIL = np.geomspace(300, 15, CLASSES).round().astype(int).tolist()


class World:
    """Gaussian classes. Its shift draws the rows towards the last class, and moves them off the classes' plane."""

    def __init__(self, classes=CLASSES, width=WIDTH, gap=3.5):
        self.centres = gap * nn.functional.normalize(torch.randn(classes, width))
        self.move = self.centres[-1] - 0.5 * self.centres[0] + 0.6 * torch.randn(width)

    def draw(self, counts, *, shifted=False):
        labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        return self.centres[labels] + torch.randn(len(labels), len(self.move)) + shifted * self.move, labels

    def head(self):
        return linear(self.centres, -self.centres.square().sum(1) / 2)


def linear(weight, bias):
    head = nn.Linear(*weight.shape[::-1], bias=bias is not None)
    head.load_state_dict({"weight": weight} | ({} if bias is None else {"bias": bias}))
    return head


def accuracy(head, rows, labels):
    logits = head(rows)
    return float(((logits.argmax(1) if logits.shape[1] > 1 else logits[:, 0] > 0) == labels).float().mean())
