"""What the evidence warrants: to leave a head alone, to reweight it, or to adapt it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uniform_prior.transfer import realignment as constants
from uniform_prior.transfer.confidence import familiarity, scale_from_agreement, scale_from_labels
from uniform_prior.transfer.domains import Sample, Space
from uniform_prior.transfer.realignment import Correction, Labelled, Realignment
from uniform_prior.transfer.report import Accuracy, Outcome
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
    if shift.found or len(labelled.rows):
        space = Space(source, target, neighbours=constants.NEIGHBOURS)
        lean = measure_lean(source, target, space) if shares is None else 0.0
        if len(labelled.rows):
            labelled = replace(labelled, representative=are_representative(labelled, target, space))
        if shift.found and lean > constants.LEAN and not (len(labelled.rows) and labelled.representative):
            return Decision(Outcome.ONE_CLASS, shift.size)
        adapted = _adapted(Realignment(space, target, source.score_scale, shares, lean), target, labelled)
        if shift.found:
            return replace(adapted, shift=shift.size)
        old, new = (int((each == labelled.classes).sum()) for each in (target.answers[labelled.rows], adapted.held_out))
        if labelled.representative and Accuracy.of(new, len(labelled.rows)).low > old / len(labelled.rows):
            return replace(adapted, outcome=Outcome.BETTER_WITH_LABELS, shift=shift.size)

    mix, outcome = ClassMix(source, source_shares, target), Outcome.NEW_MIX
    if shares is not None and mix.contradicts(shares):
        outcome, shares = Outcome.WRONG_SHARES, None
    elif not mix.differs_from(source_shares) or (shares is not None and torch.allclose(shares, source_shares)):
        return Decision(Outcome.NO_SHIFT, shift.size, representative=labelled.representative)
    bias = mix.bias(shares)
    correction = Correction(bias.new_ones(()), bias.new_zeros(len(bias), 0), bias)
    return Decision(outcome, shift.size, correction, representative=labelled.representative)


def _adapted(model: Realignment, target: Sample, labelled: Labelled) -> Decision:
    correction, some = model.fit(labelled), target[:_CALIBRATED_ROWS]
    typical = familiarity(some.scores).mean()
    held_out = target.scores[labelled.rows]
    folds = torch.arange(len(held_out), device=held_out.device) % _FOLDS
    for fold in range(min(_FOLDS, len(folds))):
        rows = target[labelled.rows[folds == fold]]
        held_out[folds == fold] = model.fit(labelled[folds != fold])(rows) * familiarity(rows.scores) / typical
    if len(held_out) >= _FOLDS and labelled.representative:
        scale = (scale_from_labels(held_out, labelled.classes) / constants.TEMPERATURE) ** 0.5  # few labels are noisy
    else:
        scale = scale_from_agreement(correction(some) * familiarity(some.scores) / typical, some.scores)
    return Decision(Outcome.SHIFT, -1.0, correction * scale, typical, held_out.argmax(1), labelled.representative)
