import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, vmap

from support import Net, batch, regularizer

(SUPPORT, LABELS), (QUERY, _) = batch(0), batch(1)


def adapted_features(weights, images):
    stem = F.conv2d(images, weights["stem.weight"], weights["stem.bias"], padding=1)
    return F.conv2d(stem.tanh(), weights["body.1.weight"], weights["body.1.bias"], padding=1).mean((2, 3))


@pytest.mark.parametrize("inner", ["autograd", "torch.func"])
def test_second_order_gradients_flow_through_the_adapted_features(inner):
    model = Net()
    reg = regularizer(model.body)
    weights = dict(model.named_parameters())

    def inner_loss(weights):
        return F.cross_entropy(functional_call(model, weights, SUPPORT), LABELS)

    if inner == "autograd":
        with reg.paused():
            steps = torch.autograd.grad(inner_loss(weights), list(weights.values()), create_graph=True)
    else:
        steps = grad(inner_loss)(weights).values()
    adapted = {name: weight - 0.4 * step for (name, weight), step in zip(weights.items(), steps, strict=True)}
    functional_call(model, adapted, QUERY)

    losses = reg(), regularizer()(adapted_features(adapted, QUERY))
    got, expected = (torch.autograd.grad(loss, list(weights.values()), retain_graph=True) for loss in losses)
    torch.testing.assert_close(got, expected)
    assert got[-2].abs().sum() > 0  # the head reaches the features only through the inner step


def test_transforms_are_named():
    model = Net()
    reg = regularizer(model.body)
    vmap(model)(torch.stack([SUPPORT, QUERY]))
    with pytest.raises(RuntimeError, match="outside grad and vmap"):
        reg()
    with pytest.raises(RuntimeError, match=r"torch\.func transform.*Call it outside"):
        grad(reg)(torch.randn(4, 8))
