"""A prototypical network (Snell et al., 2017), which takes the same batches as `Reptile`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from common.divergent.settings import WAYS


class Prototypes:
    """The first image of each class is its prototype, and the others are queries."""

    def __init__(self, encoder: nn.Module) -> None:
        self.encoder = encoder
        self.optimizer = torch.optim.Adam(encoder.parameters())
        self.state_dict, self.load_state_dict = self.optimizer.state_dict, self.optimizer.load_state_dict

    def step(self, batch: Mapping[str, Any]) -> Tensor:
        images = batch["train"][0].to(next(self.encoder.parameters()))
        features = self.encoder(images.flatten(0, 1)).unflatten(0, (len(images), WAYS, -1))
        distances = (features[:, :, 1:, None] - features[:, None, None, :, 0]).square().sum(-1)
        labels = torch.arange(WAYS, device=images.device)[:, None].expand(distances.shape[:3])
        loss = cross_entropy(-distances.flatten(0, 2), labels.flatten())
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()
