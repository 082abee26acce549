"""`adapt_head`'s model of a shifted domain, and its tuned constants. tests/transfer/ablate_adapt_head.py checks them.

Let z be a row of the target and m a class mean of the source, both as in `Space`. Each row has probabilities q over the
classes, and the model minimises

    sum over rows and classes of  q (log q - log π + |z - c m - δ|² / 2σ² - PULL z·v - e)
    + PULL / 2 * sum over classes of  (sum over rows of (z·v)² + sqrt(rows / classes) |v|²).

- π is the class mix. It is estimated, unless the user knows it.
- The source's classes reappear drawn together by a contrast c and moved by an offset δ, with noise σ.
- A shift also moves each class in a way of its own, which only the target's rows show. So without labels, σ is kept so
  large that this term gives the right class at most (LEAD + LEAD_IN_DOUBT d) log(classes) over the average class.
  d is the share of the class means' spread that is sampling noise.
- v is a ridge regression of q on the rows, so rows that are alike come to agree.
- e is the other evidence. Without labels it is 2d times the old head's log-probabilities, and the two terms before
  it count 1 - d times.
- With labels, e is t times the logits that it would give without them, plus (1 - t) LABEL_PULL times a ridge regression
  of what t times their probabilities miss of the labels. The odds t / (1 - t) are the square of the ratio of two
  accuracies on the labelled rows: that of those logits, and that of a regression on the other labels alone.

Each round solves for π, c, δ, σ and v, and then for q. Labelled rows keep their class. The result is linear in z.
What it finds without labels or a known mix is averaged with the old head, which counts half at a shift of SMALL_SHIFT.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, one_hot, pad

from uniform_prior.features.rows import probabilities_
from uniform_prior.transfer.domains import Sample, Space, inverse_root

PULL = 24.0  # the weight of the target's own rows, against the source's classes
LEAD, LEAD_IN_DOUBT = 2.0, 20.0  # the fewer the rows, the less they can stand in for the source
LABEL_PULL, LABEL_RIDGE = 42.0, 0.1
NEIGHBOURS = 3  # of each target row, whose differences from it count as noise
SLACK = 4.0  # in rows. A class whose known share is this small gets it only half-way
TEMPERATURE = 2.5  # at which the logits of the rounds are about calibrated
MOVED = 0.75  # the share of rows that must have moved one way, for a shift
SMALL_SHIFT = 2.0  # in standard deviations of one feature within a class
LEAN = 0.42  # beyond it, a shifted target cannot be told from a single class
OVERSHOOT = 1 / 3  # beyond it, a new class mix cannot be told from a shift
STANDARD_ERRORS = 2.5  # beyond which a difference is not due to chance

ROUNDS = 6  # more take longer, and change little


@dataclass(frozen=True)
class Correction:
    """The new scores are `scale * scores + features @ weight.T + bias`."""

    scale: Tensor
    weight: Tensor
    bias: Tensor

    def __call__(self, sample: Sample) -> Tensor:
        return linear(sample.rows * sample.lengths, self.weight, self.bias).addcmul_(sample.scores, self.scale)

    def __mul__(self, factor: float) -> "Correction":
        return Correction(self.scale * factor, self.weight * factor, self.bias * factor)


@dataclass(frozen=True)
class Labelled:
    """Positions in the target's sample, and among the classes that can be adapted."""

    rows: Tensor
    classes: Tensor
    representative: bool = True  # False for rows that were picked as unusual, such as the head's mistakes

    def __getitem__(self, chosen: Tensor) -> "Labelled":
        return Labelled(self.rows[chosen], self.classes[chosen], self.representative)


class _Term(NamedTuple):
    """The logits `scale * old scores + z @ weight + bias`."""

    scale: Tensor
    weight: Tensor
    bias: Tensor


class Realignment:
    """Holds what does not depend on the labels, so that cross-validation can fit again cheaply."""

    def __init__(
        self, space: Space, target: Sample, score_scale: Tensor, shares: Tensor | None, lean: float, shift: float
    ) -> None:
        self._space, self._scores, self._shares = space, target.scores, shares
        self._root = _ridge_root(space.gram, (len(space.rows) / len(space.means)) ** 0.5)
        self._leverage = (space.rows @ self._root).square_().sum(1, keepdim=True)
        zeros = torch.zeros_like(space.means.T)
        self._without_labels = _Term(score_scale, zeros, zeros[0])  # the old head
        self.is_ambiguous = lean >= LEAN
        if not self.is_ambiguous:
            # The less the target leans to one class, the more of its mean score is put down to the shift.
            start = _Term(score_scale, zeros, -(1 - lean / LEAN) * score_scale * target.scores.mean(0))
            found = self._solve(start, _Term(*(2 * space.doubt * part for part in start)), None)
            # A shift towards one class hides many others. Where only a few turn up, they may be parts of that one.
            mix = self._logits(found).argmax(1).bincount() / len(space.rows)
            self.is_ambiguous = bool(lean > LEAN * (1 - mix @ mix) / (1 - 1 / len(space.means)))
            # A small shift costs the old head less than the rounds can lose where classes overlap.
            kept = 1 / (1 + (shift * len(zeros) ** 0.5 / SMALL_SHIFT) ** 4)
            scale, weight, bias = ((1 - kept) * part for part in found)
            self._without_labels = _Term(scale + kept * TEMPERATURE * score_scale, weight, bias)

    def fit(self, labelled: Labelled) -> Correction:
        found = self._without_labels
        if len(labelled.rows):
            evidence = self._evidence(labelled)
            found = self._solve(evidence, evidence, labelled)
        return Correction(found.scale, *self._space.on_features(found.weight, found.bias))

    def _logits(self, term: _Term, rows: Tensor | slice = slice(None)) -> Tensor:
        return torch.addmm(term.bias, self._space.rows[rows], term.weight).addcmul_(self._scores[rows], term.scale)

    def _solve(self, start: _Term, evidence: _Term, labelled: Labelled | None) -> _Term:
        rows, logits, (scale, weight, bias) = self._space.rows, self._logits(start), evidence
        if self._shares is not None:
            logits += (prior := _balanced(logits, self._shares, self._shares.clamp(min=1e-30).log()))
        pull = (1 - self._space.doubt) * PULL
        lead = (LEAD + LEAD_IN_DOUBT * self._space.doubt) * math.log(len(bias)) if labelled is None else math.inf
        for _ in range(ROUNDS):
            beliefs = probabilities_(logits)
            if labelled is not None:
                beliefs[labelled.rows] = one_hot(labelled.classes, len(bias)).to(beliefs)
            mix, sums = beliefs.mean(0), rows.T @ beliefs
            of_source, offsets = self._source_classes(mix, sums, lead)
            votes = pull * self._root @ (self._root.T @ sums)
            # A row must not vote for itself. Leaving it out of the regression takes only its leverage.
            logits = beliefs.sub_(mix).mul_(-pull * self._leverage).addmm_(rows, votes).div_(1 - self._leverage)
            logits.addmm_(rows, of_source + weight).addcmul_(self._scores, scale).add_(offsets + bias)
            prior = _log_shares(mix) if self._shares is None else _balanced(logits, self._shares, prior)
            logits += prior
        return _Term(scale, of_source + votes + weight, offsets + bias + prior)

    def _source_classes(self, mix: Tensor, sums: Tensor, lead: Tensor | float) -> tuple[Tensor, Tensor]:
        """The weight and bias of -|z - c m - δ|² / 2σ². Only directions that part the classes count for c and σ."""
        space = self._space
        means = space.means - mix @ space.means  # δ is where this mix puts the mean row
        weighed = means @ space.between
        covariance = (sums.T * weighed).sum() / len(space.rows)
        spread = (mix @ (means * weighed).sum(1)).clamp(min=1e-6 * space.variance + 1e-30)
        contrast = (covariance / spread).clamp(0, 1)
        noise = (space.variance - 2 * contrast * covariance + contrast**2 * spread).clamp(min=1e-3 * spread)
        slope = (1 - space.doubt) * contrast * space.between.trace() / noise
        squares = contrast * means.square().sum(1)
        slope = slope.minimum(lead / (mix @ squares))
        return slope * means.T, -slope * squares / 2

    def _evidence(self, labelled: Labelled) -> _Term:
        scores = self._logits(self._without_labels, labelled.rows)
        truth = one_hot(labelled.classes, scores.shape[1]).to(scores)
        # Unusual rows cannot discredit the head, and tell nothing of the class mix.
        ridge, constant = (LABEL_RIDGE, LABEL_RIDGE**0.5) if labelled.representative else (1.0, 0.0)
        rows = pad(self._space.rows[labelled.rows], (0, 1), value=constant)
        root = _ridge_root(rows.T @ rows, ridge)
        rows = rows @ root
        trust, pull = 1.0, PULL
        if labelled.representative:  # labels that cannot predict each other would not predict the other rows either
            by_others = rows @ (rows.T @ truth) - rows.square().sum(1, keepdim=True) * truth
            right = [int((each.argmax(1) == labelled.classes).sum()) + 1 for each in (scores, by_others)]
            trust = right[0] ** 2 / (right[0] ** 2 + right[1] ** 2)
            pull = (1 - trust) * LABEL_PULL
        missed = truth - trust * scores.softmax(1)
        weight = pull * root @ (rows.T @ (missed - missed.mean(1, keepdim=True)))
        before = _Term(*(trust * part for part in self._without_labels))
        return _Term(before.scale, before.weight + weight[:-1], before.bias + constant * weight[-1])


def _log_shares(mix: Tensor) -> Tensor:
    return (mix + 1e-5).log()  # so that a class can come back


def _ridge_root(gram: Tensor, ridge: float) -> Tensor:
    return inverse_root(gram.diagonal_scatter(gram.diagonal() + ridge))


def _balanced(logits: Tensor, shares: Tensor, bias: Tensor) -> Tensor:
    """Sinkhorn steps towards the bias that gives each class its share. A share of a few rows is met only loosely."""
    wanted, prior = shares * len(logits), shares.clamp(min=1e-30).log()
    for _ in range(ROUNDS // 2):
        bias = bias + ((wanted + 1e-6) / (probabilities_(logits + bias).sum(0) + 1e-6)).log()
        bias = prior + (bias - prior - shares @ (bias - prior)) * wanted / (wanted + SLACK)
    return bias
