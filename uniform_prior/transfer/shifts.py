"""How a target differs from the source: whether it has moved, and what its class mix is."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from uniform_prior.features.rows import probabilities_
from uniform_prior.transfer import realignment as constants
from uniform_prior.transfer.domains import Sample, Space
from uniform_prior.transfer.realignment import Labelled
from uniform_prior.transfer.report import MIN_LABELS

_MIX_ROUNDS = 20


@dataclass(frozen=True)
class Shift:
    size: float  # as a share of the distance between a source row and the mean of its class
    found: bool


def measure_shift(source: Sample, target: Sample) -> Shift:
    """Whether most rows have moved one way, in the directions in which no change of the class mix can move them.

    Rows of unknown classes move the mean too, but they leave the other rows where they were.
    """
    means, spread = source.means, source.residuals()
    # With about as many classes as features no direction would be left, so at most half are given up.
    directions = torch.linalg.svd((means - means.mean(0)).cpu(), full_matrices=False).Vh
    directions = directions[: min(len(means) - 1, means.shape[1] // 2)].to(means.device)
    moves = means[target.answers].neg_().add_(target.rows)
    moves.addmm_(moves @ directions.T, directions, alpha=-1)
    freedom = len(spread) - (source.counts > 0).sum()
    variance = (spread.norm() ** 2 - (spread @ directions.T).norm() ** 2) / freedom
    # How far each row goes with the mean of the others, less what the errors of the source's means would give.
    along = (moves @ moves.sum(0) - moves.norm(dim=1) ** 2) / (len(moves) - 1)
    along -= variance * (target.counts / len(moves) / source.counts.clamp(min=1))[target.answers]
    size = math.sqrt(max(float(along.median()), 0) / max(float(variance), 1e-12))
    return Shift(size, float((along > 0).float().mean()) > constants.MOVED)


def measure_lean(source: Sample, target: Sample, space: Space) -> float:
    """How much of the way to one class the target's mean has gone, by the head and by the class means.

    A shift towards a class looks like a target of that class, unless the rows vary more than one class would. So the
    result is divided by their spread, in units of a source class's, and is 0 once that is nearer to the whole source's.
    """
    zero = source.scores.mean(0)
    by_head = (target.scores.mean(0) - zero) / (source.mean_scores.diagonal() - zero).clamp(min=1e-30)
    by_means = space.means @ space.offset / space.means.square().sum(1).clamp(min=1e-30)
    lean = (by_head.max() + by_means.max()).clamp(min=0) / 2
    between_classes = (space.between.square().sum() / len(space.means)).clamp(min=1e-30)
    variety = (2 * (space.variance - space.variance_of_a_class) / between_classes).clamp(0, 1)
    return float(lean * (1 - variety) * (space.variance_of_a_class / space.variance.clamp(min=1e-30)).sqrt())


def are_representative(labelled: Labelled, target: Sample, space: Space) -> bool:
    """False for a handful of rows, rows from one corner of the target, and rows of which the head is unusually unsure.

    Where it is wrong on all of them, they may have been picked for that, and any unsureness counts.
    """
    if (count := len(labelled.rows)) < MIN_LABELS:
        return False
    freedom = float(space.gram.trace() ** 2 / space.gram.square().sum().clamp(min=1e-30))
    lopsided = _beyond_chance(float(space.rows[labelled.rows].mean(0).square().sum()), 1 / count, freedom)
    margins = -target.scores.topk(2).values.diff()[:, 0]
    rank = torch.searchsorted(margins.sort().values, margins[labelled.rows], right=True).float().mean() / len(margins)
    unsureness = (0.5 - float(rank)) * math.sqrt(12 * count)  # in standard errors, since a rank's variance is 1/12
    all_wrong = (target.answers[labelled.rows] != labelled.classes).all() and len(labelled.classes.unique()) > 1
    return not (lopsided or unsureness > (0 if all_wrong else constants.STANDARD_ERRORS))


class ClassMix:
    """Where nothing has moved: the head's view of the target's class mix, and the bias that makes up for it."""

    def __init__(self, source: Sample, source_shares: Tensor, target: Sample) -> None:
        self._source, self._target = source, target
        # A head leans to the source's mix, unless it was trained on a balanced one or is a NearestMean.
        self._priors = (source_shares, torch.full_like(source_shares, 1 / len(source_shares)))
        likelihoods = probabilities_(source.score_scale * target.scores)
        self._estimates = [_estimate(likelihoods, prior) for prior in self._priors]

    def differs_from(self, shares: Tensor) -> bool:
        """Whether the head's answers depart from `shares` by more than sampling explains."""
        # The square root of a count has a variance of 1/4, whatever its mean.
        rows, source_rows = len(self._target.rows), len(self._source.rows)
        differences = (self._target.counts + 3 / 8).sqrt() - (rows * shares + 3 / 8).sqrt()
        freedom = len(shares) - 1
        return _beyond_chance(4 * float(differences.square().sum()), freedom * (1 + rows / source_rows), freedom)

    def contradicts(self, shares: Tensor) -> bool:
        """The head's own mistakes blur a mix, so a small difference does not count."""
        misplaced = min(float((estimate - shares).abs().sum()) / 2 for estimate in self._estimates)
        return self.differs_from(shares) and misplaced > 1 - constants.MOVED

    def overshoots(self) -> bool:
        """Whether the mean score has gone much further than its answers explain, as in a shift towards some classes."""
        source, mean = self._source, self._target.scores.mean(0)
        moved, unexplained = mean - source.scores.mean(0), mean - source.mean_scores[self._target.answers].mean(0)
        return bool(unexplained @ moved > constants.OVERSHOOT * moved @ moved)

    def bias(self, shares: Tensor | None) -> Tensor:
        """In the head's units, towards these shares or the estimated ones. It goes only as far as both priors agree."""
        wanted = self._estimates if shares is None else [shares, shares]
        first, second = ((each.clamp(min=1e-9) / prior).log() for each, prior in zip(wanted, self._priors, strict=True))
        return (first.minimum(second).clamp(min=0) + first.maximum(second).clamp(max=0)) / self._source.score_scale


def _estimate(likelihoods: Tensor, prior: Tensor) -> Tensor:
    """By expectation maximization. Half a row is added to each class, so that none is ruled out."""
    shares = prior
    for _ in range(_MIX_ROUNDS):
        ratios = shares / prior
        counts = ratios * ((likelihoods @ ratios).reciprocal() @ likelihoods) + 0.5
        shares = counts / counts.sum()
    return shares


def _beyond_chance(observed: float, expected: float, freedom: float) -> bool:
    """For a sum of squares with these degrees of freedom. Its cube root is close to normal."""
    variance = 2 / (9 * max(freedom, 1))
    return observed > expected * (1 - variance + constants.STANDARD_ERRORS * math.sqrt(variance)) ** 3
