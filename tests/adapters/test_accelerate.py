import pytest
import torch
from accelerate import Accelerator

from adapters.host_checks import (
    assert_same_state,
    assert_same_vector,
    batches,
    flat,
    isolated_accelerate,  # noqa: F401
    mlp,
    plain_training,
    strong,
)


def train(data, *, accumulate=2, precision="no", load=None, save=None):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate, mixed_precision=precision)
    model = mlp()
    reg = strong(model[0])
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
    accelerator.register_for_checkpointing(reg)
    if load:
        accelerator.load_state(load)
    for points, labels in data:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.cross_entropy(model(points), labels) + reg())
            optimizer.step()
            optimizer.zero_grad()
    if save:
        accelerator.save_state(save)
    return model, reg


@pytest.mark.parametrize("accumulate", [1, 3])
def test_accumulation_equals_a_plain_loop(accumulate):
    model, _ = train(batches(6), accumulate=accumulate)
    reference = mlp()
    plain_training(reference, batches(6), accumulate=accumulate)
    assert_same_vector(flat(model.parameters()), flat(reference.parameters()), 1e-6)


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_a_resumed_run_equals_an_unbroken_one(precision, tmp_path):
    data = batches(8)
    unbroken = train(data, precision=precision)
    train(data[:4], precision=precision, save=tmp_path)
    resumed = train(data[4:], precision=precision, load=tmp_path)
    for actual, expected in zip(resumed, unbroken, strict=True):
        assert_same_state(actual.state_dict(), expected.state_dict())
