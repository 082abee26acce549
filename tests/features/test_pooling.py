import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from support import regularizer


def assert_pools_to(layer, inputs, expected, mask=None, **options):
    """`expected` maps the layer's output to (batch, width)."""
    reg = regularizer(layer, **options)
    output = layer(inputs.requires_grad_())
    loss, reference = reg(mask=mask), regularizer()(expected(output))
    torch.testing.assert_close(loss, reference)
    torch.testing.assert_close(*(torch.autograd.grad(value, inputs, retain_graph=True) for value in (loss, reference)))


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.Sequential(*parts)

    def forward(self, inputs):
        return self.function(self.parts(inputs))


POOLS = {
    "flatten": lambda x: x.flatten(1),
    "channels_last": lambda x: x.reshape(len(x), -1, x.shape[-1]).mean(1),
    "mean": lambda x: x.mean(1) if x.dim() == 3 else x.reshape(*x.shape[:2], -1).mean(2),
}


@given(
    shape=st.lists(st.integers(1, 5), min_size=2, max_size=5),
    dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    pool=st.sampled_from(sorted(POOLS)),
)
def test_any_shape_and_dtype(shape, dtype, pool):
    features = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()
    precise = torch.promote_types(dtype, torch.float32)
    reg = regularizer(pool=pool)
    loss = reg(features)
    torch.testing.assert_close(loss, regularizer()(POOLS[pool](features.to(precise))))
    loss.backward()
    assert loss.dtype == reg.state_dict()["discriminator"].dtype == precise
    assert features.grad.isfinite().all()


@pytest.mark.parametrize(
    ("layer", "shape", "axes"),
    [
        (nn.Conv2d(3, 8, 1), (2, 3, 5, 7), (2, 3)),
        (nn.Conv2d(3, 8, 1), (2, 3, 8, 8), (2, 3)),
        (nn.Conv2d(3, 8, 1), (2, 3, 8, 80), (2, 3)),
        (nn.Conv3d(3, 8, 1), (2, 3, 2, 4, 4), (2, 3, 4)),
        (nn.Conv1d(3, 8, 1), (2, 3, 11), 2),
        (nn.Conv1d(3, 8, 1), (2, 3, 8), 2),
        (nn.MaxPool1d(2), (2, 3, 8), 2),
        (nn.ReLU(), (2, 16, 5, 7), (2, 3)),
        (nn.ReLU(), (2, 4, 32, 32), (2, 3)),
        (nn.ReLU(), (2, 5, 16), 1),
        (nn.LayerNorm([16, 6, 6]), (2, 16, 6, 6), (2, 3)),
        (nn.Linear(3, 8), (2, 5, 3), 1),
        (nn.Linear(3, 8), (2, 8, 3), 1),
        (nn.Linear(3, 8), (2, 4, 5, 3), (1, 2)),
        (nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), (2, 5, 8), 1),
        # As in DenseNet: no part declares the output's channels, and one declares its side.
        (Apply(lambda x: torch.cat([x, x], 1), nn.Conv2d(3, 8, 1)), (2, 3, 8, 8), (2, 3)),
        # As in ConvNeXt and Swin: both kinds of part, either layout.
        (Apply(lambda x: x.permute(0, 3, 1, 2), nn.Linear(3, 8), nn.Conv2d(4, 4, 1)), (2, 4, 4, 3), (2, 3)),
        (Apply(lambda x: x, nn.LayerNorm(24)), (2, 7, 7, 24), (1, 2)),
    ],
)
def test_auto_finds_the_layout(layer, shape, axes):
    assert_pools_to(layer, torch.randn(shape), lambda output: output.mean(axes))


def test_auto_sees_through_the_activation_after_a_one_dimensional_convolution():
    activation = nn.ReLU()
    reg = regularizer(activation)
    stem = nn.Conv1d(3, 8, 1), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(2), nn.Dropout(), nn.AdaptiveAvgPool1d(1)
    output = activation(nn.Sequential(*stem)(torch.randn(2, 3, 11)))
    torch.testing.assert_close(reg(), regularizer()(output.mean(2)))


@pytest.mark.parametrize(
    ("layer", "shape", "options"),
    [
        (nn.Identity(), (2, 7, 7, 96), {}),
        (nn.TransformerEncoderLayer(8, 2, 16), (5, 2, 8), {}),
        (Apply(lambda x: x.flatten(2).transpose(1, 2), nn.Conv2d(3, 8, 1)), (2, 3, 4, 4), {}),
        (nn.TransformerEncoderLayer(8, 2, 16), (5, 2, 8), {"pool": "cls"}),
        (Apply(lambda x: x.flatten(2).transpose(1, 2), nn.Conv2d(3, 16, 1)), (2, 3, 4, 4), {}),
        (nn.LSTM(3, 8, batch_first=True), (2, 5, 3), {}),
        (Apply(lambda x: {"a": x, "b": x}), (2, 8), {}),
        (nn.Identity(), (2, 8, 3, 3), {"pool": "cls"}),
        (nn.Identity(), (2, 5, 8), {"pool": lambda output: output}),
    ],
)
def test_where_it_cannot_tell_the_error_names_pool(layer, shape, options):
    reg = regularizer(layer, **options)
    layer(torch.randn(shape, requires_grad=True))
    with pytest.raises((TypeError, ValueError), match="pool="):
        reg()


@pytest.mark.parametrize(
    "wrap", [lambda x: (x, None), lambda x: {"out": x}, lambda x: {"last_hidden_state": x, "b": 1}]
)
def test_a_container_with_one_clear_tensor_is_opened(wrap):
    inputs = torch.randn(2, 5, 8)
    assert_pools_to(Apply(wrap), inputs, lambda _: inputs.mean(1))


@pytest.mark.parametrize("side", [1, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("pool", "axes"), [("mean", (2, 3)), ("channels_last", (1, 2))])
def test_maps_pool_to_their_mean_and_its_gradient_beyond_the_reach_of_in_place_changes(pool, axes, dtype, side):
    layer = nn.Identity()
    reg = regularizer(layer, pool=pool)
    maps = torch.randn(4, 8, side, side).movedim(1, 1 if pool == "mean" else 3).to(dtype).requires_grad_()
    layer(maps.clone()).relu_()
    losses = reg(), regularizer()(maps.mean(axes, dtype=torch.float32))
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, maps) for loss in losses))


def test_cls_and_callables():
    assert_pools_to(nn.Linear(3, 8), torch.randn(2, 5, 3), lambda output: output[:, 0], pool="cls")

    def last_step(output):
        return output[0][:, -1]

    assert_pools_to(nn.LSTM(3, 8, batch_first=True), torch.randn(2, 5, 3), last_step, pool=last_step)


def test_a_callable_that_saves_its_input_survives_an_in_place_relu():
    layer = nn.Conv2d(3, 8, 1)
    reg = regularizer(layer, pool=lambda maps: maps.amax((2, 3)))
    images = torch.randn(2, 3, 4, 4)
    layer(images).relu_()
    reference = regularizer()(layer.forward(images).amax((2, 3)))
    torch.testing.assert_close(*(torch.autograd.grad(loss, layer.weight) for loss in (reg(), reference)))


MASK = torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1], [0, 0, 0, 0]])
pytestmark = pytest.mark.filterwarnings("ignore:Some sequences of the mask")


def test_a_mask_of_the_wrong_polarity_draws_a_warning():
    with pytest.warns(UserWarning, match="invert"):
        regularizer()(torch.randn(2, 2, 8, requires_grad=True), mask=torch.tensor([[False, False], [False, True]]))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("pool", ["auto", lambda output: output])
def test_padding_does_not_count(dtype, pool):
    tokens = torch.randn(3, 4, 8)
    tokens[MASK == 0] = float("nan")
    assert_pools_to(
        nn.Identity(), tokens, lambda x: torch.stack([x[0, :2].mean(0), x[1, 1:].mean(0)]), MASK.to(dtype), pool=pool
    )


def test_cls_is_the_first_real_token():
    assert_pools_to(nn.Identity(), torch.randn(3, 4, 8), lambda x: torch.stack([x[0, 0], x[1, 1]]), MASK, pool="cls")


@pytest.mark.parametrize("form", [lambda masks: masks, torch.cat, lambda masks: masks[0]])
def test_masks_for_several_passes(form):
    layer = nn.Identity()
    reg = regularizer(layer)
    views = [layer(torch.randn(3, 4, 8, requires_grad=True)) for _ in range(2)]
    masks = [MASK, MASK.flip(1)]
    given_mask = form(masks)
    whole = torch.cat([MASK, MASK] if given_mask is MASK else masks)
    torch.testing.assert_close(reg(mask=given_mask), regularizer()(torch.cat(views), mask=whole))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (MASK[:, :3], r"\(3, 4\), but has shape \(3, 3\)"),
        ((MASK - 1) * 1e9, "1 for real tokens"),
        (MASK * 0, "at least one"),
        ([MASK, MASK], "2 masks for 1 passes"),
    ],
)
def test_a_bad_mask_loses_no_pass(mask, message):
    layer = nn.Identity()
    reg = regularizer(layer)
    tokens = layer(torch.randn(3, 4, 8, requires_grad=True))
    with pytest.raises(ValueError, match=message):
        reg(mask=mask)
    assert reg(mask=MASK) == regularizer()(tokens, mask=MASK)


def test_a_mask_is_never_ignored():
    with pytest.raises(ValueError, match="already pooled"):
        regularizer(pool=lambda tokens: tokens.mean(1))(torch.randn(3, 4, 8), mask=MASK)
