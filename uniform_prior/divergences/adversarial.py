"""The adversarial divergence of "Uniform Priors for Data-Efficient Transfer" (Eq. 4-6)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adam import adam

from uniform_prior._support.checks import is_count, is_number, require, require_betas
from uniform_prior._support.distributed import average_over_ranks
from uniform_prior.divergences.base import Divergence, DivergenceContext

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "leaky_relu": F.leaky_relu}


def discriminator_loss(logits: Tensor) -> Tensor:
    """Eq. 4, negated: -E[log(1 - D(z))] - E[log D(z~)]. D is the sigmoid of the logits: of z, then of as many z~."""
    feature_logits, prior_logits = logits.chunk(2)
    return F.softplus(feature_logits).mean() + F.softplus(-prior_logits).mean()


def saturating_loss(feature_logits: Tensor) -> Tensor:
    """Eq. 5 as printed: E[log(1 - D(z))]."""
    return -F.softplus(feature_logits).mean()


def non_saturating_loss(feature_logits: Tensor) -> Tensor:
    """Eq. 5 as the paper's text describes it: -E[log D(z)]."""
    return F.softplus(-feature_logits).mean()


@dataclass(frozen=True, kw_only=True)
class Adversarial(Divergence):
    """The first paper's divergence: as in a GAN, the features must fool a small discriminator.

    The discriminator learns to tell features from samples of the prior. It trains itself inside `reg()`, so you need no
    second optimizer. Its pull never ends, so in a long run it can wreck pretrained features. The method is from
    *Uniform Priors for Data-Efficient Transfer*, whose weight of 0.1 is the regularizer's default.

    In our long metric-learning runs on birds, at the default `lr`, the harm began after 400 to 500 updates of the
    discriminator, and no gain came before it. Validate often from the start, and keep the best checkpoint.

    `stats()` reports `discriminator_loss` and `discriminator_accuracy`. An accuracy of 1 is normal after a ReLU, whose
    outputs cannot match the default prior. The discriminator skips any batch that would make its weights non-finite.

    Args:
        hidden: Widths of the discriminator's hidden layers.
        activation: `"relu"` or `"leaky_relu"`, after each hidden layer.
        lr: The learning rate of the discriminator's Adam optimizer.
        betas: The betas of that optimizer.
        saturating: Minimise `log(1 - D(z))`, the paper's Eq. 5 as printed, in place of `-log D(z)`.
        chunk: Cut the features into pieces of this width, which share the discriminator. It must divide their width.
        update_every: Update the discriminator on the first call and then on every n-th.
        tanh: Pass the features through tanh first, as DomainBed's URM does.

    Examples:
        >>> import torch
        >>> from uniform_prior import Adversarial, UniformityRegularizer
        >>> reg = UniformityRegularizer(divergence=Adversarial(lr=1e-2))
        >>> features = torch.full((64, 8), 3.0, requires_grad=True)  # far outside the prior's (-1, 1)
        >>> losses = [reg(features).item() for _ in range(20)]
        >>> losses[-1] > losses[0], reg.stats()["discriminator_accuracy"] > 0.9  # it has learned to spot them
        (True, True)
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
    _setting_names = ("layer_sizes",)
    _keeps_ranks_equal = True

    def __post_init__(self) -> None:
        hidden_ok = isinstance(self.hidden, tuple | list) and all(map(is_count, self.hidden))
        require(hidden_ok, "hidden", self.hidden, "a tuple of positive layer widths, such as (100, 100)")
        require(self.activation in tuple(_ACTIVATIONS), "activation", self.activation, '"relu" or "leaky_relu"')
        require(is_number(self.lr) and self.lr > 0, "lr", self.lr, "a positive, finite number, such as 1e-5")
        require_betas(self.betas)
        require(self.chunk is None or is_count(self.chunk), "chunk", self.chunk, "a positive integer or None")
        require(is_count(self.update_every), "update_every", self.update_every, "a positive integer")
        require(isinstance(self.saturating, bool), "saturating", self.saturating, "True or False")
        require(isinstance(self.tanh, bool), "tanh", self.tanh, "True or False")
        object.__setattr__(self, "hidden", tuple(self.hidden))
        object.__setattr__(self, "betas", tuple(self.betas))

    @classmethod
    def for_metric_learning(cls, *, chunk: int = 128) -> "Adversarial":
        """The recipe in the authors' later code, for a pretrained network. Its recommended weight is 0.2.

        It updates the discriminator only every tenth step, which delays the harm of a long run but does not prevent it.

        Args:
            chunk: The width of the pieces that the discriminator sees. It must divide the width of the features.

        Examples:
            >>> from uniform_prior import Adversarial, UniformityRegularizer
            >>> UniformityRegularizer(divergence=Adversarial.for_metric_learning(), weight="recommended").weight
            0.2
        """
        return cls(chunk=chunk, update_every=10, betas=(0.5, 0.999))

    @property
    def recommended_weight(self) -> float | None:  # type: ignore[override]
        """The tuned weight: for the defaults, `for_metric_learning()` and URM's settings, and otherwise None.

        A quicker discriminator pulls much harder, so a weight does not carry over to other settings.
        """
        if self.chunk and self == self.for_metric_learning(chunk=self.chunk):
            return 0.2
        return {Adversarial(): 0.005, Adversarial(tanh=True, activation="leaky_relu", lr=1e-3): 0.001}.get(self)

    def initial_state(self, width: int, generator: torch.Generator) -> dict[str, Tensor]:
        if self.chunk and width % self.chunk:
            raise ValueError(
                f"Features of width {width} cannot be cut into chunks of {self.chunk}. "
                f"Choose a chunk= that divides {width}, or chunk=None."
            )
        sizes = self._layer_sizes(self.chunk or width)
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

    def measure(self, features: Tensor, context: DivergenceContext) -> Tensor:
        """One round of Eq. 6: the model's loss against the current discriminator, then the discriminator's step."""
        if self.tanh:
            features = features.tanh()
        if self.chunk:
            features = features.reshape(-1, self.chunk)
        logits = self._logits(features, context.state["discriminator"])
        if context.step % self.update_every == 0:
            self._train_discriminator(features.detach(), context)
        return saturating_loss(logits) if self.saturating else non_saturating_loss(logits)

    def _layer_sizes(self, width: int) -> tuple[int, ...]:
        return (width, *self.hidden, 1)

    def _logits(self, points: Tensor, weights: Tensor) -> Tensor:
        """The discriminator, a perceptron whose matrices and biases lie in one vector."""
        shapes = [(fan_out, fan_in) for fan_in, fan_out in pairwise(self._layer_sizes(points.shape[1]))]
        pieces = iter(weights.split([size for rows, columns in shapes for size in (rows * columns, rows)]))
        for shape in shapes[:-1]:
            points = _ACTIVATIONS[self.activation](F.linear(points, next(pieces).view(shape), next(pieces)))
        return F.linear(points, next(pieces).view(shapes[-1]), next(pieces))

    def _train_discriminator(self, features: Tensor, context: DivergenceContext) -> None:
        """One step of Adam on Eq. 4, with the gradient averaged over ranks."""
        state = context.state
        weights = state["discriminator"].clone().requires_grad_()  # the model's loss still needs the old ones
        logits = self._logits(torch.cat([features, context.prior_samples(*features.shape)]), weights)
        loss = discriminator_loss(logits)
        gradient = average_over_ranks(torch.autograd.grad(loss, weights)[0])
        state["discriminator"], state["adam_steps"] = weights.detach(), state["adam_steps"].float()
        adam(
            [state["discriminator"]], [gradient], [state["adam_mean"]], [state["adam_variance"]], [],
            [state["adam_steps"]], lr=self.lr, beta1=self.betas[0], beta2=self.betas[1], eps=1e-8, weight_decay=0,
            amsgrad=False, maximize=False, fused=True,  # only the fused kernel counts its steps on the device
        )  # fmt: skip
        context.stats |= {"discriminator_loss": loss, "discriminator_accuracy": _accuracy(logits)}


def _accuracy(logits: Tensor) -> Tensor:
    feature_logits, prior_logits = logits.chunk(2)
    return torch.cat([feature_logits < 0, prior_logits >= 0]).float().mean()
