"""The Universal Representation Transformer layer of Liu et al. (2020), and its cosine-prototype classifier."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.meta.varying_episodes import Episode

HEAD_PENALTY = 0.1


def prototypes(features: Tensor, episode: Episode) -> Tensor:
    """The mean of each class's support rows of `(images, width)`."""
    classes = torch.arange(episode.ways, device=features.device)
    membership = (classes[:, None] == episode.labels[: episode.support]).to(features.dtype)
    return F.normalize(membership, p=1) @ features[: episode.support]


def cosine_logits(features: Tensor, episode: Episode) -> Tensor:
    """The cosine between each query and each prototype."""
    return F.normalize(features[episode.support :]) @ F.normalize(prototypes(features, episode)).T


def accuracy(features: Tensor, episode: Episode) -> Tensor:
    return 100 * (cosine_logits(features, episode).argmax(1) == episode.labels[episode.support :]).float().mean()


def head_penalty(attention: Tensor) -> Tensor:
    """The squared distance of the heads' Gram matrix from the identity, which keeps them apart."""
    return (attention @ attention.T - torch.eye(len(attention), device=attention.device)).square().sum()


class Urt(nn.Module):
    """Each head weighs the backbones for a task, by attending from the support set's prototypes."""

    def __init__(self, backbones: int, width: int, *, key_width: int, heads: int = 2) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(backbones * width, heads * key_width)
        self.key = nn.Linear(width, heads * key_width)
        self.scale = nn.Parameter(torch.tensor(10.0))

    def attention(self, class_means: Tensor) -> Tensor:
        """`(heads, backbones)` from the prototypes `(ways, backbones, width)`."""
        queries = self.query(class_means.flatten(1)).unflatten(-1, (self.heads, -1))
        keys = self.key(class_means).unflatten(-1, (self.heads, -1))
        scores = (queries[:, None] * keys).sum(-1) / math.sqrt(class_means.shape[-1])
        return scores.softmax(dim=1).mean(dim=0).T

    def forward(self, features: Tensor, episode: Episode) -> tuple[Tensor, Tensor]:
        """The heads' weighted sums of `(images, backbones, width)`, concatenated, and their attention."""
        attention = self.attention(prototypes(features.flatten(1), episode).unflatten(1, features.shape[1:]))
        return (attention @ features).flatten(1), attention

    def loss(self, features: Tensor, episode: Episode) -> tuple[Tensor, Tensor]:
        """The training loss, and the metric space in which it is measured."""
        adapted, attention = self(features, episode)
        error = F.cross_entropy(self.scale * cosine_logits(adapted, episode), episode.labels[episode.support :])
        return error + HEAD_PENALTY * head_penalty(attention), adapted
