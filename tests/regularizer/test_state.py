import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load_model, save_model

from support import Net, assert_identical, assert_same_state, batch, regularizer, train
from uniform_prior import Adversarial, UniformityRegularizer

A, B = batch(0)[0], batch(1)[0]


def saved_and_loaded(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only)


def regularized_net(**options):
    """With the regularizer before the head, so that a change in its keys would shift the head's."""
    model = Net()
    head = model.head
    del model.head
    model.reg = regularizer(model.body, **options)
    model.head = head
    return model


def train_regularized(model, steps):
    train(model, lambda *_: model.reg(), steps)
    return model


@pytest.mark.parametrize("stop", [0, 1, 4])
def test_a_resumed_run_continues_bit_for_bit(stop):
    divergence = Adversarial(lr=1e-2, update_every=3)
    unbroken = train_regularized(regularized_net(divergence=divergence), range(stop))
    checkpoint = saved_and_loaded(unbroken.state_dict())
    train_regularized(unbroken, range(stop, 8))
    resumed = regularized_net(divergence=divergence, seed=99)
    with torch.inference_mode():
        resumed.reg.load_state_dict({key[4:]: value for key, value in checkpoint.items() if key.startswith("reg.")})
    resumed.load_state_dict({key: value for key, value in checkpoint.items() if not key.startswith("reg.")})
    assert_same_state(train_regularized(resumed, range(stop, 8)), unbroken)


def test_a_state_dict_is_a_snapshot_that_loading_does_not_share():
    model = train_regularized(regularized_net(), range(1))
    state = model.reg.state_dict()
    snapshot = copy.deepcopy(state)
    model.reg.load_state_dict(state)
    train_regularized(model, range(1))
    assert_identical(state, snapshot)


def test_a_state_of_format_1_still_opens():
    """For features of width 2 and one hidden layer of 2."""
    stored = {
        "format_version": 1,
        "seed": 5,
        "width": 2,
        "steps": 3,
        "layer_sizes": [2, 2, 1],
        "discriminator": [1.0, 0.0, 0.0, 2.0, 0.0, 1.0, 1.0, -1.0, 0.5],
        "adam_mean": [0.25] * 9,
        "adam_variance": [0.5] * 9,
        "adam_steps": 3.0,
    }
    state = {name: torch.tensor(value) for name, value in stored.items()}
    reg = UniformityRegularizer(weight=1, divergence=Adversarial(hidden=(2,)))
    reg.load_state_dict(state)
    assert_identical(reg.state_dict(), state | {"format_version": torch.tensor(2)})
    logit = torch.tensor(3.0 - (2 * 2.0 + 1) + 0.5)
    torch.testing.assert_close(reg(torch.tensor([[3.0, 2.0]], requires_grad=True)), -logit.sigmoid().log())


def state_after_a_batch(width=8, **options):
    reg = regularizer(**options)
    reg(torch.randn(4, width, requires_grad=True))
    return reg.state_dict()


@pytest.mark.parametrize(
    ("make_state", "message"),
    [
        (lambda: state_after_a_batch() | {"format_version": torch.tensor(3)}, "version 3.*Upgrade"),
        (lambda: state_after_a_batch(width=9), "width 9.*width 8.*new regularizer"),
        (lambda: state_after_a_batch(divergence=Adversarial(hidden=(4, 4))), r"\[8, 4, 4, 1\], not \[8, 16, 16, 1\]"),
        (lambda: state_after_a_batch() | {"adam_mean": torch.zeros(3)}, "'adam_mean' does not have the shape"),
        (lambda: state_after_a_batch() | {"adam_steps": torch.tensor(torch.nan)}, "not finite"),
        (lambda: state_after_a_batch() | {"extra": torch.zeros(1)}, "whole state"),
        (lambda: dict(list(state_after_a_batch().items())[:-1]), "whole state"),
        (dict, "format_version.*unchanged"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_whole(make_state, message):
    reg = train_regularized(regularized_net(), range(2)).reg
    before = reg.state_dict()
    with pytest.raises(ValueError, match=message):
        reg.load_state_dict(make_state())
    assert_identical(reg.state_dict(), before)


def test_a_host_checkpoint_from_before_the_regularizer_loads():
    old, model = Net(), regularized_net()
    model.load_state_dict(old.state_dict(), strict=True)
    assert_identical(model.head.weight, old.head.weight)


@pytest.mark.parametrize("steps", [0, 2])
def test_safetensors(tmp_path, steps):
    model, loaded = train_regularized(regularized_net(), range(steps)), regularized_net(seed=3)
    save_model(model, tmp_path / "model.safetensors")
    load_model(loaded, tmp_path / "model.safetensors")
    assert_same_state(train_regularized(loaded, range(2)), train_regularized(model, range(2)))


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_timms_ema_of_a_model_that_holds_the_regularizer(foreach, steps_before):
    from timm.utils import ModelEmaV3

    model = train_regularized(regularized_net(), range(steps_before))
    ema = ModelEmaV3(model, decay=0.5, foreach=foreach)
    expected = model.head.weight.detach().clone()
    for step in range(3):
        ema.update(train_regularized(model, [step]))
        expected = (expected + model.head.weight) / 2
    torch.testing.assert_close(ema.module.head.weight, expected)
    regularized_net().load_state_dict(saved_and_loaded(ema.module.state_dict()))


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    "torch.save": lambda value: saved_and_loaded(value, weights_only=False),
}


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_a_copy_of_the_model_made_mid_step_never_feeds_the_original(duplicate):
    model = Net()
    reg = regularizer(model.body, pool=lambda maps: maps.mean((2, 3)))  # a lambda cannot be pickled
    output = model(A)
    teacher = duplicate(model)
    assert_identical(teacher(A), output)
    assert_identical(reg(), regularizer()(model.features(A)))


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("order", [1, -1])
def test_a_copy_of_both_is_a_working_pair(duplicate, order):
    model = Net()
    reg = regularizer(model.body)
    train(model, lambda *_: reg(), range(2))
    model(B)
    twin_model, twin_reg = duplicate((model, reg)[::order])[::order]
    model.eval()(B)  # drops the original's pending pass, which a copy does not have
    for net, its_reg in ((model.train(), reg), (twin_model, twin_reg)):
        train(net, lambda *_, its_reg=its_reg: its_reg(), range(3))
    assert_same_state(twin_model, model)
    assert_same_state(twin_reg, reg)
    twin_reg.remove()
    assert (len(twin_model.body._forward_hooks), len(model.body._forward_hooks)) == (0, 1)


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_a_copy_of_a_model_that_hooks_itself_works(duplicate):
    model = Net()
    model.reg = regularizer(model)
    twin = duplicate(model)
    assert_same_state(train_regularized(twin, range(2)), train_regularized(model, range(2)))


@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("source", ["output", "input"])
@pytest.mark.parametrize("lost", ["by copying", "by deletion"])
def test_a_regularizer_without_its_model_can_be_copied_again_and_again(duplicate, source, lost):
    model = Net()
    reg = regularizer(model.body, source=source)
    train(model, lambda *_: reg(), range(2))
    if lost == "by deletion":
        del model
    twin = reg
    for _ in range(3):
        twin = duplicate(twin)
    features = torch.randn(4, int(reg.state_dict()["width"]), requires_grad=True)
    assert_identical(twin(features), reg(features))
    twin.remove()


def test_a_regularizer_that_0_2_pickled_without_its_model_can_be_copied_and_removed():
    reg = regularizer(Net().body)
    hook, *_, pooling = reg._capture.__getstate__()
    reg._capture.__setstate__((hook, None, pooling))  # as 0.2 stored it
    twin = copy.deepcopy(reg)
    twin.remove()
    with pytest.raises(RuntimeError, match="hook has been removed"):
        twin()


def test_copies_of_an_unused_regularizer_may_see_different_widths():
    template = regularizer()
    for width, reg in ((3, copy.deepcopy(template)), (5, copy.deepcopy(template)), (7, template)):
        features = torch.randn(4, width, requires_grad=True)
        assert_identical(reg(features), regularizer()(features))


def test_a_model_built_on_the_meta_device_works_once_it_has_weights():
    with torch.device("meta"):
        late = regularized_net()
    model = regularized_net()
    late.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert_same_state(train_regularized(late, range(2)), train_regularized(model, range(2)))


def test_part_of_a_state_inside_a_host_is_reported_and_not_loaded():
    state = train_regularized(regularized_net(), range(1)).state_dict()
    del state["reg.discriminator"]
    model = regularized_net()
    assert model.load_state_dict(state, strict=False).missing_keys == ["reg.discriminator"]
    assert_same_state(model.reg, regularizer())
    with pytest.raises(RuntimeError, match=r"reg\.discriminator"):
        model.load_state_dict(state)


def test_an_average_of_state_dicts_loads():
    state = state_after_a_batch()
    reg = regularizer()
    reg.load_state_dict({name: 0.9 * tensor + 0.1 * tensor for name, tensor in state.items()})
    torch.testing.assert_close(reg.state_dict() | {"seed": state["seed"]}, state)


def test_a_state_cast_to_half_starts_afresh_with_a_warning():
    state = {
        name: value.half() if value.is_floating_point() else value for name, value in state_after_a_batch().items()
    }
    reg = regularizer()
    with pytest.warns(UserWarning, match="half precision"):
        reg.load_state_dict(state)
    assert_same_state(reg, regularizer())
