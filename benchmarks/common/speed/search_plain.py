"""Divergent Search as one would first write it, on three modules. The tests hold the library's search to it."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def plain_search(
    model: nn.Sequential, x: Tensor, generator: torch.Generator, *, steps: int = 20, repaired: bool = True
) -> tuple[Tensor, float]:
    """Sections 3.1 and 3.2: the teacher's log-probabilities, and the task's value.

    `repaired` adds the balanced teacher and its random head, as `DivergentSearch(anchors=False, views=1)` has them.
    """
    teacher, archive, robust = _mutated(model, x, generator), copy.deepcopy(model), copy.deepcopy(model)
    head = teacher[-1]
    assert isinstance(head, nn.Linear)
    if repaired:
        bound = math.sqrt(6 / (head.in_features + head.out_features))
        with torch.no_grad():
            head.weight.copy_((torch.rand(head.weight.shape, generator=generator) * 2 - 1) * bound)
            head.bias.zero_()
    teacher_adam = torch.optim.Adam(teacher.parameters(), 1e-3)
    index_adam = torch.optim.Adam(archive[-1].parameters(), 1e-3, betas=(0.0, 0.999))
    robust_adam = torch.optim.Adam(robust.parameters(), 1e-3, betas=(0.0, 0.999))

    def scores(logits: Tensor) -> Tensor:
        return _balanced(logits) if repaired else logits.log_softmax(1)

    for _ in range(steps):
        _minimise(index_adam, F.cross_entropy(archive(x), scores(teacher(x)).argmax(1)))
        kept = (torch.rand(len(x), head.in_features, generator=generator) >= 0.5).to(x.device)
        _minimise(robust_adam, F.cross_entropy(robust(x), scores(head(2 * kept * teacher[:-1](x))).argmax(1)))
        p, q = archive(x).softmax(1).detach(), scores(teacher(x)).exp()
        m = (p + q) / 2
        _minimise(teacher_adam, -(0.5 * p * (p / m).log() + 0.5 * q * (q / m).log()).sum(1).mean())
    final = scores(teacher(x)).detach()
    robustness, novelty = ((net(x).argmax(1) == final.argmax(1)).double().mean() for net in (robust, archive))
    return final, float(robustness - novelty)


def _mutated(model: nn.Sequential, x: Tensor, generator: torch.Generator) -> nn.Sequential:
    weights, logits = list(model.parameters()), model(x)
    squares = torch.zeros(sum(weight.numel() for weight in weights), dtype=x.dtype, device=x.device)
    for output in logits.sum(0):
        gradients = torch.autograd.grad(output, weights, retain_graph=True)
        squares += torch.cat([gradient.flatten() for gradient in gradients]) ** 2
    scale = torch.where(squares == 0, 1, squares.sqrt().clamp(min=0.01))
    noise = torch.randn(len(scale), generator=generator).to(x)
    teacher = copy.deepcopy(model)
    with torch.no_grad():
        for doublings in range(24):
            changes = (1e-3 * 2**doublings * noise / scale).clamp(-0.2, 0.2).split([w.numel() for w in weights])
            for mutated, weight, change in zip(teacher.parameters(), weights, changes, strict=True):
                mutated.copy_(weight + change.view(weight.shape))
            if not torch.equal(teacher(x).argmax(1), logits.argmax(1)):
                break
    return teacher


def _balanced(logits: Tensor) -> Tensor:
    shares = (2 * (logits - logits.mean(0)) / logits.std(0)).exp()
    for _ in range(3):
        shares = shares / shares.sum(1, keepdim=True)
        shares = shares / shares.sum(0, keepdim=True)
    return (shares / shares.sum(1, keepdim=True)).log()


def _minimise(adam: torch.optim.Optimizer, loss: Tensor) -> None:
    adam.zero_grad()
    loss.backward()
    adam.step()
