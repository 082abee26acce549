"""The adversarial regularizer as one would write it from the paper. The tests hold our code to its results."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

from uniform_prior import Adversarial


def uniform_like(points: Tensor) -> Tensor:
    return 2 * torch.rand_like(points) - 1


class PlainAdversarial:
    def __init__(self, settings: Adversarial, like: Tensor, prior: Callable[[Tensor], Tensor] = uniform_like) -> None:
        activation = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU}[settings.activation]
        layers: list[nn.Module] = []
        for fan_in, fan_out in pairwise([settings.chunk or like.shape[1], *settings.hidden, 1]):
            layers += [nn.Linear(fan_in, fan_out), activation()]
        self.discriminator = nn.Sequential(*layers[:-1], nn.Sigmoid()).to(like)
        self.optimizer = torch.optim.Adam(self.discriminator.parameters(), lr=settings.lr, betas=settings.betas)
        self.settings, self.prior, self.calls = settings, prior, 0

    def backward(self, features: Tensor, weight: float) -> tuple[Tensor, Tensor | None]:
        """Back-propagates the model's loss, and then trains D. Returns that loss, and D's objective if it stepped."""
        D, settings = self.discriminator, self.settings
        z = features.tanh() if settings.tanh else features
        if settings.chunk:
            z = torch.cat(z.split(settings.chunk, dim=1))
        loss = weight * (torch.log(1 - D(z)) if settings.saturating else -torch.log(D(z))).mean()  # Eq. 5
        loss.backward()

        objective = None
        if self.calls % settings.update_every == 0:
            objective = torch.log(1 - D(z.detach())).mean() + torch.log(D(self.prior(z))).mean()  # Eq. 4
            self.optimizer.zero_grad()
            (-objective).backward()
            self.optimizer.step()
        self.calls += 1
        return loss, objective
