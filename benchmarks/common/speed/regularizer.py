"""A regularizer's call beside plain code and lightly's losses, its growth, and what it adds to a training step."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from common.speed.plain import PlainAdversarial
from common.speed.timing import HEAD, OURS, STEP, Bench, Row, Work
from uniform_prior import Adversarial, Divergence, SampleQuantile, UniformityRegularizer

_IN_A_STEP = {"default": None, "Adversarial": Adversarial(), "SampleQuantile": SampleQuantile()}


def calls(bench: Bench) -> Iterator[Row]:
    from lightly.loss import lejepa_loss, vicreg_loss  # slow to import, and no other section needs it

    for batch, width in [(6, 16)] if bench.smoke else [(64, 512), (112, 2048)]:
        features = _features(bench, batch, width)
        plain = partial(PlainAdversarial(Adversarial(), features).backward, features, weight=0.1)
        works: dict[str, Work] = {OURS: _ours(Adversarial(), features), "plain": plain}
        yield bench.time(f"Adversarial, {batch}×{width}", works, memory=True)

    def vicreg(rows: Tensor) -> Tensor:
        return vicreg_loss.variance_loss(rows) + vicreg_loss.covariance_loss(rows)

    others = {"lightly's SIGReg": lejepa_loss.SIGReg().to(bench.device), "lightly's VICReg": vicreg}
    works = {OURS: _ours(SampleQuantile(), features)} | {name: _call(loss, features) for name, loss in others.items()}
    yield bench.time(f"SampleQuantile, {batch}×{width}", works, memory=True)


def growth(bench: Bench) -> Iterator[Row]:
    batch, width = (2, 4) if bench.smoke else (64, 512)
    shapes = [(batch, width), (10 * batch, width), (batch, 10 * width)]
    for divergence in (Adversarial(), SampleQuantile()):
        base, longer, wider = (_ours(divergence, _features(bench, *shape)) for shape in shapes)
        grown = {"10× the batch": longer, "10× the width": wider}
        yield bench.growth(f"{type(divergence).__name__}, growth from {batch}×{width}", base, grown)


def _features(bench: Bench, batch: int, width: int) -> Tensor:
    return torch.randn(batch, width, device=bench.device).relu().requires_grad_()


def _ours(divergence: Divergence, features: Tensor) -> Work:
    return _call(UniformityRegularizer(divergence=divergence), features)


def _call(loss: Callable[[Tensor], Tensor], features: Tensor) -> Work:
    return lambda: loss(features).backward()


def steps(bench: Bench) -> Iterator[Row]:
    if bench.smoke:
        yield _step(bench, "Tiny ResNet", "test_resnet", batch=4, side=32)
    elif bench.cuda:
        yield _step(bench, "ResNet-18", "resnet18", batch=128, side=224)
        yield _step(bench, "ResNet-50", "resnet50", batch=128, side=224)
    else:
        yield _step(bench, "ResNet-18", "resnet18", batch=64, side=32)


def _step(bench: Bench, title: str, architecture: str, *, batch: int, side: int) -> Row:
    """On a CPU a step varies by more than a regularizer costs, so there the cost is taken from the head's part."""
    model: Any = timm.create_model(architecture, num_classes=10)
    model.to(bench.device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    images = torch.randn(batch, 3, side, side).to(bench.device, memory_format=torch.channels_last)
    labels = torch.randint(10, (batch,), device=bench.device)
    with torch.no_grad():
        stored_maps = model.forward_features(images)

    def step(layer: nn.Module, reg: UniformityRegularizer | None = None, *, whole: bool = bench.cuda) -> None:
        optimizer.zero_grad()
        with torch.autocast(bench.device.type, torch.bfloat16, enabled=bench.cuda):
            maps = model.forward_features(images) if whole else stored_maps.detach().requires_grad_().clone()
            loss = cross_entropy(model.forward_head(layer(maps)), labels)
            loss = loss if reg is None else loss + reg()
        loss.backward()
        optimizer.step()

    works = {STEP: partial(step, nn.Identity(), whole=True)}
    works |= {} if bench.cuda else {HEAD: partial(step, nn.Identity())}
    for name, divergence in _IN_A_STEP.items():
        layer = nn.Identity()  # one for each regularizer, so that one model serves all and one hook runs in a step
        works[f"with {name}"] = partial(step, layer, UniformityRegularizer(layer, divergence=divergence))
    precision = "bfloat16" if bench.cuda else "float32"
    row = bench.time(f"{title} step, {side} px, batch {batch}, {precision}", works, rounds=4 if bench.cuda else 10)
    if bench.cuda:
        waits = "; ".join(f"{name}, {_waits(work)}" for name, work in works.items())
        row.note = f"Synchronizations with the GPU in one step: {waits}."
    return row


def _waits(work: Work) -> int:
    """How often the work makes the CPU wait for the GPU, as torch reports it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)
