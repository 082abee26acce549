"""What the evidence warrants: to leave a head alone, to reweight it, or to adapt it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uniform_prior.transfer import realignment as constants
from uniform_prior.transfer.confidence import familiarity, scale_from_accuracy, scale_from_agreement, scale_from_labels
from uniform_prior.transfer.domains import Sample, Space
from uniform_prior.transfer.realignment import Correction, Labelled, Realignment
from uniform_prior.transfer.report import MIN_UNLABELLED_ROWS, Accuracy, Outcome
from uniform_prior.transfer.shifts import ClassMix, are_representative, measure_lean, measure_shift

_FOLDS = 5
_CALIBRATED_ROWS = 2048


@dataclass(frozen=True)
class Decision:
    outcome: Outcome
    shift: float = -1.0
    correction: Correction | None = None
    familiarity: Tensor | None = None  # its mean on the target, where it scales the logits
    held_out: Tensor | None = None  # the answer for each labelled row when its label was left out
    representative: bool = True


def decide(
    source: Sample, source_shares: Tensor, target: Sample, distinct: Tensor, shares: Tensor | None, labelled: Labelled
) -> Decision:
    """`distinct` are the target's rows without copies, which would add no evidence of a shift."""
    shift = measure_shift(source, target if len(distinct) == len(target.rows) else target[distinct])
    count, found = len(labelled.rows), None
    was_right = target.answers[labelled.rows] == labelled.classes
    if shift.found or count:
        space = Space(source, target, neighbours=constants.NEIGHBOURS)
        lean, size = (measure_lean(source, target, space), shift.size) if shares is None else (0.0, math.inf)
        labelled = replace(labelled, representative=are_representative(labelled, target, space))
        unguided = shift.found and shares is None and not labelled.representative
        if unguided and len(distinct) < MIN_UNLABELLED_ROWS:
            return Decision(Outcome.FEW_TARGET_ROWS, shift.size)
        model = Realignment(space, target, source.score_scale, shares, lean, size)
        if unguided and model.is_ambiguous:
            return Decision(Outcome.ONE_CLASS, shift.size)
        found = _adapted(model, target, labelled, space.doubt)
        if not shift.found and found.held_out is not None:
            right = int((labelled.classes == found.held_out).sum())
            is_better = labelled.representative and Accuracy.of(right, count).low > was_right.sum() / count
            found = replace(found, outcome=Outcome.BETTER_WITH_LABELS) if is_better else None
    found = found or _reweighted(source, source_shares, target, shares, labelled)

    if found.held_out is not None and is_clearly_better(was_right, found.held_out == labelled.classes):
        found = Decision(Outcome.WORSE_WITH_LABELS)
    if count and labelled.representative and found.familiarity is None:
        found = _recalibrated(found, target.scores[labelled.rows], labelled.classes)
    return replace(found, shift=shift.size, representative=labelled.representative)


def is_clearly_better(right: Tensor, other_right: Tensor) -> bool:
    """Whether one head is right on more of the same rows than another, by over a standard error."""
    changes = right.float() - other_right.float()
    return bool(changes.sum() > changes.norm())


def _recalibrated(found: Decision, scores: Tensor, classes: Tensor) -> Decision:
    """A head that was not adapted keeps its confidence, unless that lies outside the interval of its accuracy."""
    zeros = torch.zeros_like(scores[0])
    correction = found.correction or Correction(zeros.new_ones(()), zeros.new_zeros(len(zeros), 0), zeros)
    logits = scores + correction.bias
    accuracy = Accuracy.of(int((logits.argmax(1) == classes).sum()), len(classes))
    if accuracy.low <= logits.softmax(1).amax(1).mean().clamp(max=1) <= accuracy.high:
        return found
    outcome = Outcome.RECALIBRATED if found.correction is None else found.outcome
    return replace(found, outcome=outcome, correction=correction * scale_from_labels(logits, classes))


def _reweighted(
    source: Sample, source_shares: Tensor, target: Sample, shares: Tensor | None, labelled: Labelled
) -> Decision:
    mix, outcome = ClassMix(source, source_shares, target), Outcome.NEW_MIX
    if shares is not None and mix.contradicts(shares):
        outcome, shares = Outcome.WRONG_SHARES, None
    elif not mix.differs_from(source_shares) or (shares is not None and torch.allclose(shares, source_shares)):
        return Decision(Outcome.NO_SHIFT)
    if shares is None and mix.overshoots():
        return Decision(Outcome.MIX_OR_SHIFT)
    bias = mix.bias(shares)
    correction = Correction(bias.new_ones(()), bias.new_zeros(len(bias), 0), bias)
    return Decision(outcome, correction=correction, held_out=(target.scores[labelled.rows] + bias).argmax(1))


def _adapted(model: Realignment, target: Sample, labelled: Labelled, doubt: Tensor) -> Decision:
    correction, some = model.fit(labelled), target[:_CALIBRATED_ROWS]
    held_out = torch.empty_like(labelled.classes)
    folds = torch.arange(len(held_out), device=held_out.device) % _FOLDS
    for fold in range(min(_FOLDS, len(folds))):
        held_out[folds == fold] = model.fit(labelled[folds != fold])(target[labelled.rows[folds == fold]]).argmax(1)
    typical = familiarity(some.scores).mean()
    logits = correction(some) * familiarity(some.scores) / typical
    if labelled.representative:
        scale = scale_from_accuracy(logits, some.scores, held_out, labelled.classes)
    else:
        scale = scale_from_agreement(logits, some.scores, doubt)
    return Decision(Outcome.SHIFT, correction=correction * scale, familiarity=typical, held_out=held_out)
