"""The baselines that change layers below the head: AdaBN, TENT, SHOT and ADDA.

SHOT and ADDA train the layers that the source trained. On frozen features there are none, so they get a linear layer
that starts as the identity.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize, one_hot, pad

from common.digits import LENET
from common.harness import Batches
from common.shift.batch_norms import batch_norms
from common.shift.models import in_batches
from common.shift.settings import FROZEN
from common.shift.task import Task
from uniform_prior.adapters.adda import Adda

_TENT_BATCH, _TENT_LR = 200, 1e-3
_SHOT_BATCH, _SHOT_LR, _SHOT_PARTIAL_THRESHOLD = 64, 1e-2, 10


@dataclass(frozen=True)
class ShotSettings:
    """The defaults are those of object/image_target.py in tim-learn/SHOT."""

    epochs: int = 15
    backbone_lr: float = 1e-3
    label_weight: float = 0.3
    partial_set: bool = False  # as `--da pda --threshold 10` in object/run.sh


_SHOT_FOR_LENET = ShotSettings(epochs=30, backbone_lr=1e-2, label_weight=0.1)  # those of digit/digit.sh


def entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1)


@torch.no_grad()
def adabn(task: Task) -> Sequence[Tensor]:
    """Li et al. (2017). The rows adapted on get their batch's statistics, and fresh rows the mean over the batches."""
    network, (adapted, fresh) = task.own_network(), task.parts(task.target.inputs)
    for norm in batch_norms(network):
        norm.reset_running_stats()
        norm.train().momentum = None
    logits = torch.cat([network(batch.to(task.device)) for batch in _even_batches(adapted)])
    return logits, in_batches(network.eval(), fresh, task.device)


def tent(task: Task) -> Sequence[Tensor]:
    """Wang et al. (2021), as in cfgs/tent.yaml of DequanWang/tent: each batch is predicted, then gives one step."""
    network, (adapted, fresh) = task.own_network().requires_grad_(False), task.parts(task.target.inputs)
    norms = nn.ModuleList(batch_norms(network)).train().requires_grad_()
    optimizer = torch.optim.Adam(norms.parameters(), _TENT_LR)
    online = []
    for batch in _even_batches(adapted):
        logits = network(batch.to(task.device))
        optimizer.zero_grad()
        entropy(logits).mean().backward()
        optimizer.step()
        online.append(logits.detach())
    with torch.no_grad():
        return torch.cat(online), torch.cat([network(batch.to(task.device)) for batch in _even_batches(fresh)])


def shot(task: Task, *, partial_set: bool = False) -> Sequence[Tensor]:
    run, (backbone, _, *parts) = task.source.run, _trainable(task)
    settings = replace(_SHOT_FOR_LENET if run.settings.backbone == LENET else ShotSettings(), partial_set=partial_set)
    model = train_shot(backbone, task.head, task.source_rows, parts[0], settings, seed=run.seed)
    return [in_batches(model, part, task.device) for part in parts]


def train_shot(
    backbone: nn.Module, head: nn.Module, source: Tensor, inputs: Tensor, settings: ShotSettings, *, seed: int
) -> nn.Module:
    """Liang et al. (2020), as in tim-learn/SHOT, without augmentation.

    Its bottleneck, a linear layer and a batch norm, starts as the identity on the `source` features.
    """
    norm = nn.BatchNorm1d(source.shape[1], device=source.device)
    mean, variance = source.mean(0), source.var(0)
    initial = {"running_mean": mean, "running_var": variance, "bias": mean, "weight": (variance + norm.eps).sqrt()}
    norm.load_state_dict(norm.state_dict() | initial)
    bottleneck = nn.Sequential(_identity_layer(source), norm)
    encoder = nn.Sequential(backbone, bottleneck)
    groups: list[dict[str, Any]] = [
        {"params": backbone.parameters(), "lr": settings.backbone_lr},
        {"params": bottleneck.parameters()},
    ]
    optimizer = torch.optim.SGD(groups, _SHOT_LR, momentum=0.9, weight_decay=1e-3, nesterov=True, fused=True)
    batches = Batches(len(inputs), _SHOT_BATCH, seed=seed, device=source.device)
    steps = settings.epochs * batches.per_epoch
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + 10 * (step + 1) / steps) ** -0.75)
    for step in range(steps):
        if step % batches.per_epoch == 0:
            features = in_batches(encoder.eval(), inputs, source.device).to(source.device)
            labels = _pseudo_labels(features, head, _SHOT_PARTIAL_THRESHOLD if settings.partial_set else 0)
            encoder.train()
        logits = head(encoder(inputs[batches[step]]))
        mix = logits.softmax(1).mean(0)
        diversity = 0.0 if settings.partial_set else -(mix * (mix + 1e-5).log()).sum()
        information = entropy(logits).mean() - diversity
        optimizer.zero_grad()
        (information + settings.label_weight * cross_entropy(logits, labels[batches[step]])).backward()
        optimizer.step()
        schedule.step()
    return nn.Sequential(encoder, head).eval()


def adda(task: Task) -> Sequence[Tensor]:
    """Ours, at its defaults. The discriminator sees the features."""
    run, (encoder, source, *parts) = task.source.run, _trainable(task)
    if run.settings.features == FROZEN:
        encoder = _identity_layer(source)
    adaptation = Adda(encoder, seed=run.seed)
    of_source, of_target = (
        Batches(len(rows), run.settings.batch, seed=run.seed, device=task.device, stream=stream)
        for stream, rows in enumerate((source, parts[0]))
    )
    for step in range(1 if run.dry_run else run.settings.adda_steps):
        adaptation.step(source[of_source[step]], parts[0][of_target[step]])
    return [in_batches(nn.Sequential(encoder, task.head), part, task.device) for part in parts]


@torch.no_grad()
def _pseudo_labels(features: Tensor, head: nn.Module, threshold: int) -> Tensor:
    """Two rounds of class means, by cosine, among the classes predicted for over `threshold` rows, or the commonest."""
    members, rows = head(features).softmax(1), normalize(pad(features, (0, 1), value=1.0))
    for _ in range(2):
        counts = members.argmax(1).bincount(minlength=members.shape[1])
        absent = (counts <= threshold) & (counts < counts.max())
        labels = (rows @ normalize(members.T @ rows).T).masked_fill(absent, -math.inf).argmax(1)
        members = one_hot(labels, members.shape[1]).to(rows)
    return labels


def _trainable(task: Task) -> tuple[nn.Module, Tensor, Tensor, Tensor]:
    """A copy of the layers that the source trained, and their inputs: the source's, the adapted and the fresh."""
    if task.source.run.settings.features == FROZEN:
        return nn.Identity(), *task.features()
    maps = task.source.maps
    source, (adapted, fresh) = task.source.training_rows(maps), task.parts(maps[task.target.name])
    return task.own_network().late, source.to(task.device), adapted.to(task.device), fresh.to(task.device)


def _identity_layer(like: Tensor) -> nn.Linear:
    layer = nn.Linear(like.shape[1], like.shape[1], device=like.device)
    nn.init.eye_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _even_batches(images: Tensor) -> Sequence[Tensor]:
    """So that no last batch is too small for statistics."""
    return images.tensor_split(math.ceil(len(images) / _TENT_BATCH))
