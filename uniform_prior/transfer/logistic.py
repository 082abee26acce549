"""A calibrated logistic regression on a few labelled points, whose weights are drawn to those of self-training."""

import math

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from uniform_prior.features.rows import probabilities_
from uniform_prior.transfer.neighbours import nearest_rows
from uniform_prior.transfer.self_training import SelfTraining

# Chosen on the tuning cases of benchmarks/few_labels.py.
PENALTY, ENOUGH_VARIANCE = 0.05, 0.5  # see _penalty
PULL = 0.8  # the share of self-training's weights at which the penalty is centred
EXTRA_LABELS = 20  # added to each class's count, since a few labels say little about how common a class is
USUAL_LENGTH, LENGTH_GROWTH, LENGTH_SPREAD = 6.0, 0.15, 0.2  # see _usual_length. The spread is of its logarithm
USUAL_AGREEMENT, AGREEMENT_POWER, NEIGHBOURS, ROWS_A_CLASS = 0.45, 0.7, 5, 10  # see _clarity
FEW_CLASSES = 4  # up to which answers agree so easily that this is no reason for more confidence

_FOLDS, _ENOUGH_ROWS = 4, 1000


def fit_logistic(points: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """The weight (classes, width) and the bias. The first points have these classes, and the rest are unlabelled."""
    labelled, targets = points[: len(classes)], one_hot(classes).to(points)
    teacher, penalty = SelfTraining(points, len(classes)), _penalty(points)
    log_shares = (targets.sum(0) + EXTRA_LABELS).log().log_softmax(0)

    def fit(kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        own = targets[kept]
        centre = ((own / own.sum(0)).T @ labelled[kept]).mean(0)
        weights = _minimise(labelled[kept] - centre, own, PULL * teacher.weights(targets * kept[:, None]), penalty)
        weights = weights - weights.mean(1, keepdim=True)
        length = weights.square().sum(0).mean().sqrt().clamp(min=1e-3)  # labels may contradict each other
        weights = weights * _usual_length(own.sum(0)) / length
        return weights, centre, _offsets(labelled[kept] - centre, own, weights)

    weights, centre, offsets = fit(torch.ones_like(classes, dtype=torch.bool))

    # The temperature. The unlabelled rows suggest a factor, and cross-validation moves it as far as its evidence goes.
    log_factors = torch.linspace(-3, 2, 101)
    suggested = _clarity(points[len(classes) :] - centre, weights, (labelled - centre).T @ (targets / targets.sum(0)))
    costs = ((log_factors - suggested) / LENGTH_SPREAD).square() / 2
    evidence = 1 - 1 / targets.sum(0)[classes]  # two rows of a class only test each other, and so count as one
    for held in _folds(targets):
        fold_weights, fold_centre, fold_offsets = fit(~held)
        logits = (labelled[held] - fold_centre) @ fold_weights + fold_offsets
        for step, factor in enumerate(log_factors.exp()):
            costs[step] += cross_entropy(factor * logits + log_shares, classes[held], reduction="none") @ evidence[held]
    factor = ((-costs).softmax(0) @ log_factors).exp()
    weights = weights * factor
    return weights.T, log_shares + factor * offsets - centre @ weights


def _penalty(points: Tensor) -> float:
    """Lower if narrow points stay bunched after uniformizing, as a table's rows do, since they need longer weights."""
    if len(points) <= points.shape[1]:
        return PENALTY
    return PENALTY * min(float(points.var(0).sum()) / ENOUGH_VARIANCE, 1) ** 3


def _offsets(points: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    """What fresh rows of each class lack in score, beside those of the class with the most labels.

    The mean of n points holds noise of squared length variance / n, which the weights learn and fresh rows do not
    share. Through the centre, it would count against the classes with few labels.
    """
    counts = targets.sum(0)
    means = (targets / counts).T @ points
    variance = (points - targets @ means).square().sum() / max(len(points) - len(counts), 1)
    slope = (means.T * weights).sum() / means.square().sum().clamp(min=1e-12)
    return slope * variance * (1 / counts - 1 / counts.max()) / len(counts)


def _minimise(points: Tensor, targets: Tensor, start: Tensor, penalty: float) -> Tensor:
    """The W with the least cross-entropy + penalty / 2 * |W - start|², in which every class counts the same."""
    importance = targets @ (targets.sum(0).mean() / targets.sum(0))[:, None]
    weights = start.clone(memory_format=torch.contiguous_format)

    def loss() -> Tensor:
        log_chances, moved = (points @ weights).log_softmax(1), weights - start
        weights.grad = points.T @ (importance * (probabilities_(log_chances.clone()) - targets)) + penalty * moved
        return penalty / 2 * moved.square().sum() - (importance * targets * log_chances).sum()

    settings = {"max_iter": 200, "history_size": 5, "tolerance_grad": 1e-3, "tolerance_change": 1e-5}
    torch.optim.LBFGS([weights], line_search_fn="strong_wolfe", **settings).step(loss)  # type: ignore[arg-type]
    return weights


def _usual_length(counts: Tensor) -> Tensor:
    """Of a class's weights, when they are calibrated. It varies little between data sets, as points are uniformized."""
    return USUAL_LENGTH * (len(counts) * counts.log().mean().exp() ** 2) ** LENGTH_GROWTH


def _clarity(unlabelled: Tensor, weights: Tensor, means: Tensor) -> float:
    """The logarithm of a factor: answers are more often right if neighbours share them, and the labelled means do."""
    if len(unlabelled) < 2:
        return 0.0
    rows, chance = unlabelled[:: 1 + len(unlabelled) // _ENOUGH_ROWS], 1 / weights.shape[1]
    answers = (rows @ weights).argmax(1)
    matches = answers[nearest_rows(rows, NEIGHBOURS)] == answers[:, None], (rows @ means).argmax(1) == answers
    agreement = math.prod(max((float(match.float().mean()) - chance) / (1 - chance), 0.1) for match in matches)
    clarity = AGREEMENT_POWER * math.log(agreement / USUAL_AGREEMENT) * min(len(rows) * chance / ROWS_A_CLASS, 1)
    return clarity if weights.shape[1] > FEW_CLASSES else min(clarity, 0.0)


def _folds(targets: Tensor) -> list[Tensor]:
    """Masks of the rows to hold out. The rows of a class take turns, and a class's only row is never held out."""
    turns = (targets.cumsum(0) * targets).sum(1) % _FOLDS
    folds = [(turns == fold) & (targets @ targets.sum(0) > 1) for fold in range(_FOLDS)]
    return [held for held in folds if held.any()][: 1 + _FOLDS * _ENOUGH_ROWS // len(targets)]
