import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal

from support import assert_identical, assert_same_state
from uniform_prior import Adversarial, EntropyFloor, FeatureL2, UniformityRegularizer

pytestmark = pytest.mark.filterwarnings("error::UserWarning:uniform_prior")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def collapsed(rows, width, classes=2, dtype=torch.float32):
    centres = torch.eye(classes, width, dtype=dtype) * width**0.5
    return centres[torch.arange(rows) % classes] + 0.02 * torch.randn(rows, width, dtype=dtype)


def term_and_gradient(features, **options):
    features = features.clone().requires_grad_()
    term = UniformityRegularizer(**options)(features)
    return term.detach(), torch.autograd.grad(term, features)[0]


def naive(features, share=0.35, shrinkage=1.0):
    rows, width = features.shape
    variances = torch.linalg.svdvals(features - features.mean(0)).square()
    entropy = sum((1 + rows * variance / variances.sum() / 0.1).log() for variance in variances) / rows
    rank = share * min(rows, width)
    shortfall = rank * math.log(1 + rows / rank / 0.1) / rows - entropy
    assert shortfall > 0
    return 0.1 * (shortfall + shrinkage * (features.square().mean() / 0.03).log().relu())


@pytest.mark.parametrize("shape", [(16, 40), (64, 20), (64, 300)])
@pytest.mark.parametrize("options", [{}, {"share": 0.8, "shrinkage": 0.0}])
def test_the_default_equals_a_naive_reference(shape, options):
    features = collapsed(*shape, dtype=torch.float64).requires_grad_()
    expected = naive(features, **options)
    found = term_and_gradient(features.detach(), **{"divergence": EntropyFloor(**options)} if options else {})
    torch.testing.assert_close(found, (expected, torch.autograd.grad(expected, features)[0]))


def test_second_derivatives_are_right():
    reg = UniformityRegularizer()
    assert torch.autograd.gradgradcheck(reg, collapsed(12, 10, dtype=torch.float64).requires_grad_())


@pytest.mark.parametrize("rows", [1, 2, 3, 8, 64, 65, 200, 4096])
@pytest.mark.parametrize("width", [1, 2, 16, 2048])
def test_it_is_silent_on_spread_features_of_any_size(rows, width):
    for features in (torch.randn(rows, width), 1e-4 * torch.rand(rows, width), 300 + 50 * torch.randn(rows, width)):
        term, gradient = term_and_gradient(features)
        assert term == 0
        assert not gradient.any()


@pytest.mark.parametrize("rows", [16, 64, 65, 200, 4096])
@pytest.mark.parametrize("width", [16, 2048])
def test_it_acts_on_every_row_of_a_collapsed_batch(rows, width):
    term, gradient = term_and_gradient(collapsed(rows, width))
    assert term > 0
    assert gradient.isfinite().all()
    assert gradient.any(1).all()


def test_the_term_does_not_depend_on_the_size_of_a_large_batch():
    features = collapsed(4096, 128, classes=5)
    terms = torch.stack([term_and_gradient(features[:rows])[0] for rows in (64, 100, 4096)])
    torch.testing.assert_close(terms, terms[:1].expand(3), rtol=0.02, atol=0)


@pytest.mark.parametrize("layout", ["sorted by class", "one view after another"])
def test_the_order_of_a_large_batch_is_not_taken_for_a_collapse(layout):
    centres = torch.randn(64, 128)
    features = centres.repeat_interleave(8, 0) if layout == "sorted by class" else centres.repeat(8, 1)
    assert term_and_gradient(features + 0.01 * torch.randn(512, 128))[0] == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("rows", [1, 2, 64, 130])
def test_zero_repeated_tiny_and_huge_rows_give_a_bounded_gradient(rows, dtype, device):
    one, near = torch.rand(1, 32).expand(rows, -1), collapsed(rows, 32)
    for features in (0 * one, one, one + 1e-6 * near, 1e-5 * near, 5000 * near, near * (near[:, :1] > 1)):
        with torch.autocast(device, dtype=torch.bfloat16):
            term, gradient = term_and_gradient(features.to(device, dtype))
        assert term.dtype == torch.float32
        assert 0 <= term < 3
        assert gradient.float().norm() < 0.5


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_batch_shows_in_the_loss_and_leaves_no_trace(bad):
    reg, features = UniformityRegularizer(), collapsed(64, 32).requires_grad_()
    assert reg(features * bad).isnan()
    assert_identical(reg(features).detach(), term_and_gradient(features.detach())[0])


def trained(inputs, labels, *, regularized, steps, run=lambda model: model):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, int(labels.max()) + 1))
    reg, optimizer = (
        UniformityRegularizer(model[1], weight=0.1 * regularized),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    forward = run(model)
    for rows in torch.randint(len(inputs), (steps, 64)):
        (F.cross_entropy(forward(inputs[rows]), labels[rows]) + reg()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, reg.stats()


def test_a_run_that_never_collapses_is_bit_for_bit_the_plain_one():
    inputs, labels = torch.randn(500, 64), torch.arange(500) % 100
    (plain, _), (ours, stats) = (trained(inputs, labels, regularized=each, steps=50) for each in (False, True))
    assert_same_state(ours, plain)
    assert stats["acting"] == 0


def test_a_run_that_collapses_is_held_at_the_floor_also_when_compiled():
    labels = torch.arange(500) % 2
    inputs = torch.randn(2, 64)[labels] + 2 * torch.randn(500, 64)  # noisy, so that the task keeps a gradient
    (_, plain), (model, ours) = (trained(inputs, labels, regularized=each, steps=100) for each in (False, True))
    assert plain["entropy"] < 0.8 * plain["entropy_floor"]
    assert ours["entropy"] > 0.9 * ours["entropy_floor"]
    assert torch.equal(model(inputs).argmax(1), labels)
    torch.compiler.reset()
    compiled, _ = trained(inputs, labels, regularized=True, steps=100, run=torch.compile(backend="eager"))
    assert_same_state(compiled, model)


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [64, 500])
def test_a_gpu_gives_the_cpus_numbers_without_a_wait(rows):
    features = collapsed(rows, 512)
    reg, on_gpu = UniformityRegularizer(), features.cuda().requires_grad_()
    torch.autograd.grad(reg(on_gpu), on_gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        (term := reg(on_gpu)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close((term.cpu(), on_gpu.grad.cpu()), term_and_gradient(features), rtol=0.01, atol=1e-5)


def test_a_prior_is_never_ignored_in_silence():
    features, prior = collapsed(8, 4), Normal(0.0, 2.0)
    with pytest.warns(UserWarning, match=r"prior= selects the paper's Adversarial\(\)"):
        alone = term_and_gradient(features, prior=prior)
    assert_identical(alone, term_and_gradient(features, prior=prior, divergence=Adversarial()))
    for divergence in (EntropyFloor(), FeatureL2()):
        with pytest.warns(UserWarning, match="does not pull towards a prior"):
            UniformityRegularizer(prior=prior, divergence=divergence)


@pytest.mark.parametrize("options", [{"share": 0}, {"share": 1}, {"share": "0.3"}, {"shrinkage": -1}])
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        EntropyFloor(**options)
