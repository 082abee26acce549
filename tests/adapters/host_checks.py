"""Models, data and comparisons that the tests of the hosts share."""

import os
from unittest import mock

import pytest
import torch
from torch import nn

from uniform_prior import Adversarial, UniformityRegularizer

# A heavy term and a quick discriminator, so that a wrong scale or a lost state shows in the weights.
STRONG = {"weight": 5.0, "seed": 0, "divergence": Adversarial(hidden=(16,), lr=1e-2)}


def strong(layer=None, **options):
    return UniformityRegularizer(layer, **STRONG, **options)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Sequential(nn.Linear(6, 12), nn.Tanh()), nn.Linear(12, 4))


def batches(count, *, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [(torch.randn(8, 6, generator=generator), torch.arange(8) % 4) for _ in range(count)]


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def gradient(loss, model):
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return flat(torch.autograd.grad(loss, parameters, materialize_grads=True))


def assert_same_vector(actual, expected, tolerance=1e-4):
    """Compares relative to the vector's length, which a default absolute tolerance would swallow."""
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


def assert_same_state(actual, expected):
    assert expected
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def plain_training(model, data, *, accumulate=1):
    """The reference for `mlp()`: no host, no hook. Returns the regularizer."""
    reg = strong()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, (points, labels) in enumerate(data, start=1):
        features = model[0](points)
        ((nn.functional.cross_entropy(model[1](features), labels) + reg(features)) / accumulate).backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
    return reg


@pytest.fixture(autouse=True)
def isolated_accelerate():
    """Accelerate keeps its settings in singletons and in the environment."""
    from accelerate.state import AcceleratorState, GradientState

    with mock.patch.dict(os.environ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
