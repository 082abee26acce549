import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import Net, assert_identical, batch, gradients, regularizer
from uniform_prior.diagnostics import gradient_ratio

IMAGES, LABELS = batch(0)


def losses(model, forward=None, **options):
    reg = regularizer(model.body, **options)
    task_loss = F.cross_entropy((model if forward is None else forward)(IMAGES), LABELS)
    return reg(), task_loss


def test_it_is_the_ratio_of_what_backward_gives_below_the_head():
    model = Net()
    term, task_loss = losses(model)
    ratio, lengths = gradient_ratio(term, task_loss, model), []
    assert gradients(model) == [None] * 6
    for loss in (term, task_loss):
        model.zero_grad()
        loss.backward(retain_graph=True)
        lengths.append(torch.cat([part.flatten() for part in gradients(model)[:4]]).norm().item())
    assert ratio == pytest.approx(lengths[0] / lengths[1], rel=1e-5)
    assert gradient_ratio(*losses(model, weight=6.0), model) == pytest.approx(3 * ratio, rel=1e-5)
    assert gradient_ratio(*losses(model, weight=0), model) == 0


@pytest.mark.parametrize("checkpointed", [False, True])
def test_training_goes_on_bit_for_bit(checkpointed):
    def trained(measured):
        torch.manual_seed(0)
        model = Net()
        model.body.extend([nn.BatchNorm2d(8), nn.Dropout(0.2)])
        model.reg = regularizer(model.body)
        for _ in range(3):  # accumulating
            logits = checkpoint(model, IMAGES, use_reentrant=False) if checkpointed else model(IMAGES)
            task_loss, term = F.cross_entropy(logits, LABELS), model.reg()
            assert not measured or gradient_ratio(term, task_loss, model) > 0
            (task_loss + term).backward()
        return model.state_dict(), gradients(model), torch.get_rng_state()

    assert_identical(trained(True), trained(False))


@pytest.mark.slow
def test_a_compiled_model_gives_the_same():
    torch.compiler.reset()
    model = Net()
    compiled = gradient_ratio(*losses(model, torch.compile(model, backend="aot_eager")), model)
    assert compiled == pytest.approx(gradient_ratio(*losses(model), model), rel=1e-4)


def test_sparse_half_precision_and_gradients_that_vanish_or_overflow():
    table = nn.Embedding(5, 4, sparse=True)
    total = table(torch.tensor([1, 1, 3])).sum()
    assert gradient_ratio(total, 4 * total, table) == pytest.approx(0.25)
    assert gradient_ratio(total, 0 * total, table) == math.inf
    assert math.isnan(gradient_ratio(total, math.inf * total, table))
    half = nn.Linear(100, 1).half()
    total = half(torch.ones(100).half()).sum()
    assert gradient_ratio(total, 2**14 * total, half) == pytest.approx(2**-14)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"term": 0.5}, "term must be a scalar tensor"),
        ({"task_loss": torch.ones(3)}, r"task_loss.*shape \(3,\)"),
        ({"term": torch.ones(())}, "term has no gradient"),
        ({"model": [torch.ones(3)]}, "must be an nn.Module"),
        ({"model": nn.ReLU()}, "no trainable parameters"),
        ({"model": nn.Linear(2, 2)}, "does not depend on this model"),
    ],
)
def test_bad_input_is_named(change, message):
    model = Net()
    term, task_loss = losses(model)
    with pytest.raises((TypeError, ValueError), match=message):
        gradient_ratio(**{"term": term, "task_loss": task_loss, "model": model} | change)


def test_a_part_after_the_regularized_layer_is_refused():
    model = Net()
    with pytest.raises(ValueError, match="at or before the regularized layer"):
        gradient_ratio(*losses(model), model.head)


def test_after_backward_the_error_says_when_to_call_it():
    model = Net()
    both = losses(model)
    sum(both).backward()
    with pytest.raises(RuntimeError, match=r"before backward\(\)"):
        gradient_ratio(*both, model)
