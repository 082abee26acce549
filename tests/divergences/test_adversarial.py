from itertools import pairwise

import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import Normal, Uniform

from support import assert_identical
from uniform_prior import Adversarial, UniformityRegularizer


class RecordedPrior:
    """Any object with an icdf is a prior; this one shows the samples that it gave."""

    def __init__(self):
        self.samples = None

    def icdf(self, levels):
        self.samples = 2 * levels - 1
        return self.samples


def naive_discriminator(settings, width, weights):
    activation = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU}[settings.activation]
    layers = []
    for fan_in, fan_out in pairwise([settings.chunk or width, *settings.hidden]):
        layers += [nn.Linear(fan_in, fan_out), activation()]
    network = nn.Sequential(*layers, nn.Linear(settings.hidden[-1], 1), nn.Sigmoid()).double()
    nn.utils.vector_to_parameters(weights.clone(), network.parameters())
    return network


@pytest.mark.parametrize(
    "settings",
    [
        Adversarial(),
        Adversarial(saturating=True, lr=1e-2),
        Adversarial(hidden=(7, 5, 3), lr=1e-2, betas=(0.3, 0.9)),
        Adversarial(chunk=4, update_every=3, betas=(0.5, 0.999), lr=1e-2),
        Adversarial(tanh=True, activation="leaky_relu", lr=1e-3),
    ],
    ids=["paper", "printed", "sized", "authors", "urm"],
)
def test_losses_gradients_and_updates_follow_the_equations(settings):
    prior = RecordedPrior()
    reg = UniformityRegularizer(weight=0.3, prior=prior, divergence=settings)
    reg(torch.randn(9, 12, dtype=torch.float64, requires_grad=True))
    start = reg.state_dict()
    for name in ("steps", "adam_mean", "adam_variance", "adam_steps"):
        start[name].zero_()
    reg.load_state_dict(start)
    D = naive_discriminator(settings, 12, start["discriminator"])
    optimizer = torch.optim.Adam(D.parameters(), lr=settings.lr, betas=settings.betas)

    for step in range(8):
        features = torch.randn(9, 12, dtype=torch.float64, requires_grad=True)
        loss = reg(features)

        z = features.tanh() if settings.tanh else features
        z = torch.cat(z.split(settings.chunk or 12, dim=1))
        expected = 0.3 * (torch.log(1 - D(z)) if settings.saturating else -torch.log(D(z))).mean()  # Eq. 5
        close = {"rtol": 1e-9, "atol": 1e-12}
        torch.testing.assert_close(loss, expected, **close)
        torch.testing.assert_close(*(torch.autograd.grad(value, features) for value in (loss, expected)), **close)

        if step % settings.update_every == 0:
            objective = torch.log(1 - D(z.detach())).mean() + torch.log(D(prior.samples)).mean()  # Eq. 4
            right = torch.cat([D(z) < 0.5, D(prior.samples) >= 0.5]).double().mean()
            assert reg.stats()["discriminator_loss"] == pytest.approx(-objective.item())
            assert reg.stats()["discriminator_accuracy"] == pytest.approx(right.item())
            optimizer.zero_grad()
            (-objective).backward()
            optimizer.step()
        weights = nn.utils.parameters_to_vector(D.parameters())
        torch.testing.assert_close(reg.state_dict()["discriminator"], weights, **close)


def test_the_default_is_the_papers():
    reg = UniformityRegularizer()
    reg(torch.randn(4, 32, requires_grad=True))
    assert reg.state_dict()["layer_sizes"].tolist() == [32, 100, 100, 1]
    assert reg.weight == 0.1
    assert Adversarial() == Adversarial(lr=1e-5, saturating=False, update_every=1, chunk=None, tanh=False)


def fit_free_features(prior, weight):
    """The worst p-value, over coordinates, of the Kolmogorov-Smirnov test against the prior."""
    features = (0.5 + 0.1 * torch.randn(256, 2)).requires_grad_()
    divergence = Adversarial(hidden=(32, 32), lr=3e-3, betas=(0.5, 0.999))
    reg = UniformityRegularizer(weight=weight, prior=prior, divergence=divergence)
    optimizer = torch.optim.Adam([features], lr=1e-2, betas=(0.5, 0.999))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, 1200)
    for _ in range(1200):
        optimizer.zero_grad()
        reg(features).backward()
        optimizer.step()
        schedule.step()
    return min(stats.kstest(prior.cdf(column).numpy(), "uniform").pvalue for column in features.detach().T)


@pytest.mark.parametrize("prior", [Uniform(-1.0, 1.0, validate_args=False), Normal(0.0, 0.5)], ids=str)
def test_free_features_converge_to_the_prior(prior):
    assert fit_free_features(prior, weight=1.0) > 0.01


def test_the_same_check_fails_with_the_regularizer_off():
    assert fit_free_features(Uniform(-1.0, 1.0, validate_args=False), weight=0.0) < 1e-20


@pytest.mark.parametrize("saturating", [False, True])
def test_a_discriminator_that_always_wins_stays_stable(saturating):
    reg = UniformityRegularizer(divergence=Adversarial(hidden=(16, 16), lr=0.1, saturating=saturating))
    for _ in range(600):
        features = (5 + torch.rand(16, 8)).requires_grad_()
        loss = reg(features)
    loss.backward()
    assert reg.stats()["discriminator_accuracy"] == 1
    assert loss.isfinite()
    assert features.grad.isfinite().all()
    assert (features.grad.abs().sum() > 0) or saturating


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_bad_batch_leaves_the_discriminator_alone(bad):
    reg = UniformityRegularizer()
    reg(torch.randn(4, 8, requires_grad=True))
    before = reg.state_dict()
    features = torch.randn(4, 8)
    features[1] = bad
    reg(features.requires_grad_())
    assert_identical(reg.state_dict(), before | {"steps": torch.tensor(2)})
    assert reg(torch.randn(4, 8, requires_grad=True)).isfinite()
    assert reg.state_dict()["adam_steps"] == 2


def test_a_gradient_whose_square_overflows_is_skipped():
    reg = UniformityRegularizer()
    reg((1e30 * torch.randn(64, 8)).requires_grad_())
    assert reg.state_dict()["adam_steps"] == 0
    assert reg.state_dict()["adam_variance"].isfinite().all()


@pytest.mark.parametrize(
    "option",
    [
        {"hidden": 100},
        {"hidden": (100, 0)},
        {"activation": "gelu"},
        {"lr": 0},
        {"lr": float("nan")},
        {"betas": (0.9, 1.0)},
        {"betas": 0.9},
        {"chunk": 1.5},
        {"update_every": 0},
        {"saturating": "no"},
        {"tanh": None},
    ],
    ids=str,
)
def test_bad_settings_are_named(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        Adversarial(**option)


def test_chunks_must_divide_the_width():
    reg = UniformityRegularizer(divergence=Adversarial(chunk=128))
    with pytest.raises(ValueError, match="divides 500"):
        reg(torch.randn(4, 500, requires_grad=True))
    assert reg(torch.randn(4, 256, requires_grad=True)) > 0
