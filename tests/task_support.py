"""Small models and images for the tests of uniform_prior.tasks."""

import torch
from torch import nn


def images(count=200, seed=0):
    """Distinct 6x6 images."""
    return torch.randn(count, 1, 6, 6, generator=torch.Generator().manual_seed(seed))


def encoder():
    return nn.Sequential(nn.Conv2d(1, 8, 3, stride=2, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten())


def classifier(ways=3):
    return nn.Sequential(*encoder(), nn.Linear(32, ways))


def positions(found, among):
    """Where each of the images `found` lies."""
    same = (found.flatten(1)[:, None] == among.flatten(1)).all(2)
    assert (same.sum(1) == 1).all()
    return same.int().argmax(1).tolist()


def labelled_batch(tasks, seed=0, ways=3, shots=4):
    """Classes are noisy copies of a pattern."""
    generator = torch.Generator().manual_seed(seed)
    patterns = torch.randn(tasks, ways, 1, 6, 6, generator=generator).repeat(1, shots, 1, 1, 1)
    inputs = patterns + 0.5 * torch.randn(patterns.shape, generator=generator)
    return {"train": [inputs, torch.arange(ways).repeat(tasks, shots)]}


def tensors(episode):
    return {name: part[:] for name, part in episode.items()}


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
