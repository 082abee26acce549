"""One call of a regularizer with its backward pass, beside plain code and lightly's losses."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from common.speed.contenders import RECOMMENDED, features_of, name_of, ours, peers, plain
from common.speed.rows import OURS, Row, Target
from common.speed.timing import Bench, Work, counted_operations
from uniform_prior import Adversarial


def rows(bench: Bench) -> Iterator[Row]:
    small, large = ((4, 8), (6, 16)) if bench.smoke else ((64, 512), (112, 2048))
    # These targets are a CPU core's. At these sizes a GPU only waits for the host to launch kernels.
    yield _adversarial(bench, small, speedup=None if bench.cuda else 2)
    yield _adversarial(bench, large, over_floor=None if bench.cuda else 1.5)
    yield _recommended(bench, large)


def _adversarial(
    bench: Bench, shape: tuple[int, int], *, speedup: float | None = None, over_floor: float | None = None
) -> Row:
    features = features_of(shape, bench.device)
    works = {OURS: ours(Adversarial(), features), "plain": plain(features), **_kernels(features.detach())}
    operations, own_operations = _two_pass_operations(shape), counted_operations(works[OURS])
    row = bench.time(f"Adversarial, {shape[0]}×{shape[1]}", works, rounds=40, calls=5, warm_up=5, operations=operations)
    row.speedup("plain", at_least=speedup).over_floor(at_most=over_floor)
    return row.add(Target("time over the one-pass floor", row.targets[-1].value * operations / own_operations))


def _kernels(features: Tensor) -> dict[str, Work]:
    """The two largest parts of our call, each alone, to show where its time goes."""
    points, samples = torch.cat([features, features]), torch.empty_like(features)
    matrix = features.new_ones(Adversarial().hidden[0], features.shape[1])

    def products() -> None:
        summed = matrix @ points.T
        torch.mm(summed.T[: len(features)], matrix)
        torch.mm(summed, points)

    return {"the first layer's products alone": products, "the prior's samples alone": lambda: samples.uniform_(-1, 1)}


def _two_pass_operations(shape: tuple[int, int]) -> int:
    """Eq. 5 forward and back to the features, and Eq. 4 forward and back to the weights, each with its own pass."""
    rows, width = shape
    first, second = Adversarial().hidden
    to_first, after_first = 2 * rows * width * first, 2 * rows * (first * second + second)
    return (2 + 4) * to_first + (2 + 6) * after_first


def _recommended(bench: Bench, shape: tuple[int, int]) -> Row:
    features = features_of(shape, bench.device)
    others = peers(features)
    works = {OURS: ours(RECOMMENDED, features), **others}
    row = bench.time(f"{name_of(RECOMMENDED)}, {shape[0]}×{shape[1]}", works, rounds=15, calls=2, warm_up=2)
    for name in others:
        row.speedup(name, at_least=1)
    if not others:
        row.note = "lightly is not installed, so its losses were not timed."
    return row
