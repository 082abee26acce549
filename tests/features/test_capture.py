import gc
import tracemalloc

import pytest
import torch
from torch import nn

from support import Net, assert_identical, batch, gradients, regularizer

A, B, C = (batch(seed)[0] for seed in range(3))


@pytest.fixture
def model():
    return Net()


@pytest.fixture
def reg(model):
    return regularizer(model.body)


def assert_pending(model, reg, *batches):
    loss, expected = reg(), regularizer()(torch.cat([model.features(images) for images in batches]))
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(value, model.stem.weight) for value in (loss, expected)))


def test_all_passes_of_a_step_count(model, reg):
    model(A), model(B), model(C)
    assert_pending(model, reg, A, B, C)


def test_a_skipped_step_leaves_nothing_behind(model, reg):
    model(A).sum().backward()
    model(B)
    assert_pending(model, reg, B)


def test_backward_drops_only_its_own_pass(model, reg):
    first, _ = model(A), model(B)
    first.sum().backward()
    assert_pending(model, reg, B)


def test_a_kept_graph_stays_pending(model, reg):
    model(A).sum().backward(retain_graph=True)
    assert_pending(model, reg, A)


def test_a_gradient_that_stops_at_the_head_leaves_the_pass_pending(model, reg):
    torch.autograd.grad(model(A).sum(), model.head.weight)
    assert_pending(model, reg, A)


def test_a_skipped_step_is_noticed_through_a_view_changed_in_place():
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.Flatten(), nn.ReLU(inplace=True))
    reg = regularizer(model[1])
    model(A).sum().backward()
    with pytest.raises(RuntimeError, match="back-propagated"):
        reg()


def test_a_skipped_step_is_noticed_when_the_loss_bypasses_the_layer(model, reg):
    stem = model.stem(A)
    model.body(stem)
    stem.sum().backward()
    model(B)
    assert_pending(model, reg, B)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_validation_reaches_no_loss(model, reg, context):
    model(A)
    model.eval()
    with context():
        for _ in range(20):
            model(B)
    model.train()
    model(C)
    assert_pending(model, reg, C)


def test_fine_tuning_in_eval_mode_is_captured(model, reg):
    model.eval()
    model(A), model(B)
    assert_pending(model, reg, A, B)


def test_a_teacher_pass_without_gradients_is_left_out(model, reg):
    model(A)
    with torch.no_grad():
        model(B)
    assert_pending(model, reg, A)


def test_paused_passes_change_nothing(model, reg):
    model(A)
    with reg.paused():
        with reg.paused():
            model(B)
        model.eval()(B)
    with pytest.raises(KeyError), reg.paused():
        raise KeyError
    model.train()(C)
    assert_pending(model, reg, A, C)


def test_explicit_features_leave_the_passes_pending(model, reg):
    model(A)
    twin = regularizer()
    assert_identical(reg(model.features(B)), twin(model.features(B)))
    torch.testing.assert_close(reg(), twin(model.features(A)))


def test_two_calls_before_one_backward_equal_two_backwards():
    def accumulate(together):
        torch.manual_seed(0)
        model = Net()
        reg = regularizer(model.body)
        losses = (model(images).sum() + reg() for images in (A, B))
        for loss in [sum(losses)] if together else losses:
            loss.backward()
        return gradients(model)

    torch.testing.assert_close(accumulate(True), accumulate(False))


def run_without_gradients(model, _):
    with torch.no_grad():
        model(A)


def run_paused(model, reg):
    with reg.paused():
        model(A)


@pytest.mark.parametrize(
    ("history", "message"),
    [
        (lambda model, reg: None, "never ran. Call the model before"),
        (lambda model, reg: (model(A), reg()), "not run since the last reg"),
        (lambda model, reg: model(A).sum().backward(), r"before backward\(\)"),
        (run_without_gradients, "without gradients"),
        (run_paused, "paused"),
        (lambda model, reg: (model(A), reg.remove()), "removed"),
    ],
)
def test_with_nothing_pending_the_error_says_why(model, reg, history, message):
    history(model, reg)
    before = reg.state_dict()
    with pytest.raises(RuntimeError, match=message):
        reg()
    assert_identical(reg.state_dict(), before)


@pytest.mark.parametrize(("training", "limit"), [(True, 64), (False, 8)])
def test_pending_passes_are_bounded_and_an_overflow_warns(model, reg, training, limit):
    model.train(training)
    for images in [A] + [B] * limit:
        model(images)
    with pytest.warns(UserWarning, match=f"only the last {limit} passes"):
        assert_pending(model, reg, *[B] * limit)


@pytest.mark.parametrize("source", ["output", "input"])
def test_remove_restores_the_layer(model, source):
    before = {name: value.copy() if isinstance(value, dict) else value for name, value in vars(model.body).items()}
    reg = regularizer(model.body, source=source)
    reg.remove()
    reg.remove()
    assert vars(model.body) == before


def live_tensors():
    gc.collect()
    return sum(type(item) is torch.Tensor for item in gc.get_objects())


def test_a_forgotten_regularizer_holds_nothing(model):
    before = live_tensors()
    regularizer(model.body)
    model(A), model(B)
    assert live_tensors() == before


@pytest.mark.parametrize("use", ["called", "never called", "never back-propagated", "validated"])
@pytest.mark.parametrize("steps", [2000, pytest.param(10_000, marks=pytest.mark.slow)])
def test_memory_is_flat(use, steps):
    layer = nn.Linear(2, 2).train(use != "validated")
    reg = regularizer(layer)
    inputs = torch.ones(2, 2)

    def run(steps):
        for _ in range(steps):
            loss = layer(inputs).sum()
            if use == "called":
                loss = loss + reg()
            if use in ("called", "never called"):
                loss.backward()

    run(200)
    tensors = live_tensors()
    run(steps - 1200)
    tracemalloc.start()  # slow, so only for the last steps
    run(200)
    gc.collect()  # also empties Python's free lists
    memory, _ = tracemalloc.get_traced_memory()
    run(800)
    gc.collect()
    growth = tracemalloc.get_traced_memory()[0] - memory
    tracemalloc.stop()
    assert abs(live_tensors() - tensors) <= 140 * (use == "called")  # the monitor collects 128 calls, then joins them
    assert growth < 32 * 800  # less than the smallest object a step


def test_a_frozen_warm_up_leaves_nothing_behind(model, reg):
    model.stem.requires_grad_(False), model.body.requires_grad_(False)
    for _ in range(5):
        model(A).sum().backward()
    model.requires_grad_(True)(B)
    assert_pending(model, reg, B)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("trace", [lambda model: torch.jit.trace(model, A), torch.fx.symbolic_trace])
def test_tracing_leaves_the_regularizer_out(model, reg, trace):
    traced = trace(model)
    assert_identical(traced(B), model(B))
    assert_pending(model, reg, B)
