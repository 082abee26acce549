"""The default term's gradient is capped by the task's, however the features reach it."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import BertConfig, BertForSequenceClassification

from support import Net, assert_identical, gradients, needs_one_graph
from uniform_prior import Adversarial, FeatureL2, UniformityRegularizer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
SMALL = 1e-5


def crowded(*shape):
    """Samples around two points, on which the default acts."""
    return torch.randn(2, *shape)[torch.arange(32) % 2] + 0.02 * torch.randn(32, *shape)


def naive(model, features, task, term):
    """The weights' gradients, from one backward pass for each loss."""
    of_task, of_term = (torch.autograd.grad(loss, features, retain_graph=True)[0] for loss in (task, term))
    assert of_term.any()
    joined = of_task + of_term * min(1, of_task.norm() / of_term.norm() / 2)
    return torch.autograd.grad(features, list(model.parameters()), joined)


def assert_close(found, expected):
    for first, second in zip(found, expected, strict=True):
        assert (first - second).norm() < 1e-3 * second.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale", [SMALL, 100])
@pytest.mark.parametrize("way", ["output", "input", "features", "callable"])
def test_it_equals_a_naive_reference(way, scale, device):
    body, head, inputs = nn.Linear(8, 16).to(device), nn.Linear(16, 3).to(device), crowded(8).to(device)
    features = body(inputs)
    expected = naive(body, features, scale * head(features).square().mean(), UniformityRegularizer()(features))
    layer, options = {"input": (head, {"source": "input"}), "features": (None, {})}.get(way, (body, {}))
    reg = UniformityRegularizer(layer, pool=torch.clone if way == "callable" else "auto", **options)
    features = body(inputs)
    (scale * head(features).square().mean() + reg(None if layer else features)).backward()
    assert_close(gradients(body), expected)


def test_a_tensor_inside_a_tuple():
    lstm, inputs = nn.LSTM(4, 16, batch_first=True), crowded(5, 4)
    tokens = lstm(inputs)[0]
    expected = naive(lstm, tokens, SMALL * tokens.square().mean(), UniformityRegularizer()(tokens[:, -1]))
    reg = UniformityRegularizer(lstm, pool=lambda output: output[0][:, -1])
    (SMALL * lstm(inputs)[0].square().mean() + reg()).backward()
    assert_close(gradients(lstm), expected)


def compiled(backend):
    torch.compiler.reset()
    return torch.compile(backend=backend, fullgraph=True)


WRAPPERS = [
    pytest.param(lambda model: model, id="plain"),
    pytest.param(lambda model: lambda images: checkpoint(model, images, use_reentrant=False), id="checkpointed"),
    pytest.param(lambda model: torch.compile(model, backend="eager"), id="compiled"),
    pytest.param(lambda model: compiled("aot_eager")(model), id="one graph", marks=needs_one_graph),
    pytest.param(lambda model: compiled("inductor")(model), id="inductor", marks=[needs_one_graph, pytest.mark.slow]),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("source", ["output", "input"])
def test_maps_before_an_in_place_operation(wrap, source):
    torch.compiler.reset()
    model, images = Net(), crowded(3, 6, 6)
    early = nn.Sequential(model.stem, model.body) if source == "output" else model.stem
    maps = early(images)
    logits = model.head((maps if source == "output" else model.body(maps)).relu().mean((2, 3)))
    expected = naive(early, maps, SMALL * logits.square().mean(), UniformityRegularizer()(maps))
    reg = UniformityRegularizer(model.body, source=source)
    (SMALL * wrap(model)(images).square().mean() + reg()).backward()
    assert_close(gradients(early), expected)


@needs_one_graph
def test_the_classifiers_input_is_capped_in_a_compiled_transformers_model():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 16}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, **sizes)).eval()
    tokens, found = torch.randint(9, (2, 5))[torch.arange(32) % 2], []
    reg = UniformityRegularizer(model.classifier, source="input")
    for run in (model, compiled("aot_eager")(model)):
        task = SMALL * run(tokens).logits.square().mean()
        found.append(torch.autograd.grad(task + reg(), model.bert.pooler.dense.weight))
    assert reg.stats()["acting"]
    assert found[0][0].norm() < 100 * SMALL
    assert_close(*found)


def test_a_loss_scaler_and_a_second_backward_pass_change_nothing():
    layer = nn.Linear(8, 16)
    reg = UniformityRegularizer(layer)
    loss = SMALL * layer(crowded(8)).square().mean() + reg()
    first, scaled = (torch.autograd.grad(factor * loss, layer.weight, retain_graph=True)[0] for factor in (1, 1024))
    assert_identical(1024 * first, scaled)


def test_without_a_gradient_from_the_task_the_term_is_whole():
    features = crowded(16).requires_grad_()
    whole = torch.autograd.grad(UniformityRegularizer()(features), features)
    later = features * 1
    assert whole[0].any()
    assert_identical(torch.autograd.grad(UniformityRegularizer()(later), later), whole)
    assert_identical(torch.autograd.grad(UniformityRegularizer()(later) + 0 * later.sum(), features), whole)


@pytest.mark.parametrize("made", ["FeatureL2", "from a state of the first default"])
def test_other_divergences_are_left_whole(made):
    layer, inputs = nn.Linear(8, 16), crowded(8)
    if made == "FeatureL2":
        reg = UniformityRegularizer(layer, divergence=FeatureL2())
    else:
        reg, earlier = UniformityRegularizer(layer), UniformityRegularizer(divergence=Adversarial())
        earlier(layer(inputs))
        reg.discard()
        reg.load_state_dict(earlier.state_dict() | {"format_version": torch.tensor(1)})
    task, term = SMALL * layer(inputs).square().mean(), reg()
    parts = [torch.autograd.grad(loss, layer.weight, retain_graph=True)[0] for loss in (task, term, task + term)]
    assert_close([parts[2]], [parts[0] + parts[1]])


def test_a_copy_keeps_the_cap():
    layer, inputs = nn.Linear(8, 16), crowded(8)
    pair = layer, UniformityRegularizer(layer)
    pairs = [pair, copy.deepcopy(pair)]
    assert_identical(*(torch.autograd.grad(SMALL * each(inputs).sum() + reg(), each.weight) for each, reg in pairs))


@pytest.mark.parametrize(("width", "scale", "batch"), [(2, 1, 64), (2, 0.01, 64), (2, 0.01, 16), (1, 0.01, 64)])
def test_a_regression_is_unharmed_by_a_floor_that_is_out_of_reach(width, scale, batch):
    inputs = 3 * torch.rand(1000, width) - 1.5
    targets = (2 * inputs[:, :1]).sin() * (2 * inputs[:, -1:]).cos()
    targets = scale * (targets - targets.mean()) / targets.std()
    model = nn.Sequential(nn.Linear(width, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    reg, optimizer = UniformityRegularizer(model[3]), torch.optim.Adam(model.parameters(), fused=True)
    for step, rows in enumerate(torch.randint(750, (600, batch))):
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 4 * (1 - step / 600))
        optimizer.zero_grad()
        (F.mse_loss(model(inputs[rows]), targets[rows]) + (term := reg())).backward()
        optimizer.step()
        assert step or term > 0
    assert F.mse_loss(model(inputs[750:]), targets[750:]) < 0.06 * scale**2
