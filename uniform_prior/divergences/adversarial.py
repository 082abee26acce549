"""The adversarial divergence of "Uniform Priors for Data-Efficient Transfer" (Eq. 4-6)."""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from uniform_prior._checks import is_count, is_number, require
from uniform_prior._distributed import average_over_ranks
from uniform_prior.divergences.base import Divergence, Measurement
from uniform_prior.prior import PriorSampler

_ACTIVATIONS = {"relu": F.relu, "leaky_relu": F.leaky_relu}


def discriminator_loss(feature_logits: Tensor, prior_logits: Tensor) -> Tensor:
    """Eq. 4, negated: -E[log(1 - D(z))] - E[log D(z~)], where D is the sigmoid of the logit."""
    return F.softplus(feature_logits).mean() + F.softplus(-prior_logits).mean()


def saturating_loss(feature_logits: Tensor) -> Tensor:
    """Eq. 5 as printed: E[log(1 - D(z))]."""
    return -F.softplus(feature_logits).mean()


def non_saturating_loss(feature_logits: Tensor) -> Tensor:
    """Eq. 5 as the paper's text describes it: -E[log D(z)]."""
    return F.softplus(-feature_logits).mean()


@dataclass(frozen=True, kw_only=True)
class Adversarial(Divergence):
    """A discriminator learns to tell features from prior samples, and the loss is low where it is fooled.

    Args:
        hidden: Widths of the discriminator's hidden layers.
        activation: `"relu"` or `"leaky_relu"`, after each hidden layer.
        lr: The rate of the discriminator's Adam.
        betas: Its betas.
        saturating: Minimise the printed Eq. 5, `log(1 - D(z))`, in place of `-log D(z)`.
        chunk: Cut the features into pieces this wide, which share the discriminator.
        update_every: Update the discriminator on the first call and then on every n-th.
        tanh: Pass the features through tanh first, as URM does.
    """

    hidden: tuple[int, ...] = (100, 100)
    activation: Literal["relu", "leaky_relu"] = "relu"
    lr: float = 1e-5
    betas: tuple[float, float] = (0.9, 0.999)
    saturating: bool = False
    chunk: int | None = None
    update_every: int = 1
    tanh: bool = False

    # All weights form one vector, so an update is one all-reduce and one Adam kernel.
    state_names = ("layer_sizes", "discriminator", "adam_mean", "adam_variance", "adam_steps")

    def __post_init__(self) -> None:
        hidden_ok = isinstance(self.hidden, tuple | list) and all(map(is_count, self.hidden))
        require(hidden_ok, "hidden", self.hidden, "a tuple of positive layer widths, such as (100, 100)")
        require(self.activation in tuple(_ACTIVATIONS), "activation", self.activation, '"relu" or "leaky_relu"')
        require(is_number(self.lr) and self.lr > 0, "lr", self.lr, "a positive, finite number, such as 1e-5")
        betas_ok = isinstance(self.betas, tuple | list) and len(self.betas) == 2
        betas_ok = betas_ok and all(is_number(beta) and 0 <= beta < 1 for beta in self.betas)
        require(betas_ok, "betas", self.betas, "two numbers in [0, 1), such as (0.9, 0.999)")
        require(self.chunk is None or is_count(self.chunk), "chunk", self.chunk, "a positive integer or None")
        require(is_count(self.update_every), "update_every", self.update_every, "a positive integer")
        require(isinstance(self.saturating, bool), "saturating", self.saturating, "True or False")
        require(isinstance(self.tanh, bool), "tanh", self.tanh, "True or False")
        object.__setattr__(self, "hidden", tuple(self.hidden))
        object.__setattr__(self, "betas", tuple(self.betas))

    def initial_state(self, width: int, generator: torch.Generator) -> dict[str, Tensor]:
        if self.chunk and width % self.chunk:
            raise ValueError(
                f"Features of width {width} cannot be cut into chunks of {self.chunk}. "
                f"Choose a chunk= that divides {width}, or chunk=None."
            )
        sizes = (self.chunk or width, *self.hidden, 1)
        layers = []
        for fan_in, fan_out in pairwise(sizes):
            bound = 1 / math.sqrt(fan_in)  # nn.Linear's default, drawn without the global generator
            layer = torch.empty((fan_in + 1) * fan_out, dtype=torch.float32, device="cpu")
            layers.append(layer.uniform_(-bound, bound, generator=generator))
        weights = torch.cat(layers)
        return {
            "layer_sizes": torch.tensor(sizes, device="cpu"),
            "discriminator": weights,
            "adam_mean": torch.zeros_like(weights),
            "adam_variance": torch.zeros_like(weights),
            "adam_steps": weights.new_zeros(()),
        }

    def measure(self, features: Tensor, prior: PriorSampler, state: dict[str, Tensor], step: int) -> Measurement:
        """One round of Eq. 6: the model's loss against the current discriminator, then the discriminator's step."""
        if self.tanh:
            features = features.tanh()
        if self.chunk:
            features = features.reshape(-1, self.chunk)
        logits = self._logits(features, state["discriminator"])
        loss = saturating_loss(logits) if self.saturating else non_saturating_loss(logits)
        if step % self.update_every:
            return Measurement(loss, state, {})

        weights = state["discriminator"].detach().requires_grad_()
        both = torch.cat([features.detach(), prior.sample_like(features)])
        feature_logits, prior_logits = self._logits(both, weights).chunk(2)
        critic_loss = discriminator_loss(feature_logits, prior_logits)
        (gradient,) = torch.autograd.grad(critic_loss, weights)
        stats = {
            "discriminator_loss": critic_loss.detach(),
            "discriminator_accuracy": torch.cat([feature_logits < 0, prior_logits >= 0]).float().mean(),
        }
        return Measurement(loss, self._adam_step(state, average_over_ranks(gradient)), stats)

    def _logits(self, points: Tensor, weights: Tensor) -> Tensor:
        shapes = list(pairwise((points.shape[1], *self.hidden, 1)))
        pieces = iter(weights.split([size for fan_in, fan_out in shapes for size in (fan_out * fan_in, fan_out)]))
        for depth, (fan_in, fan_out) in enumerate(shapes):
            if depth:
                points = _ACTIVATIONS[self.activation](points)  # type: ignore[operator]
            points = F.linear(points, next(pieces).view(fan_out, fan_in), next(pieces))
        return points.squeeze(1)

    def _adam_step(self, state: dict[str, Tensor], gradient: Tensor) -> dict[str, Tensor]:
        weights, mean, variance = (state[name].clone() for name in ("discriminator", "adam_mean", "adam_variance"))
        steps = state["adam_steps"].to(torch.float32, copy=True)
        # Adam stores the square, so that must be finite too. The kernel skips the step: the host need not wait.
        overflowed = ~gradient.dot(gradient).isfinite()
        adam(
            [weights],
            [gradient],
            [mean],
            [variance],
            [],
            [steps],
            fused=True,
            found_inf=overflowed.float(),
            lr=self.lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            eps=1e-8,
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
        )
        return {**state, "discriminator": weights, "adam_mean": mean, "adam_variance": variance, "adam_steps": steps}
