"""Carrying a trained classifier to a new domain, without labels and without gradient steps."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from uniform_prior._support.autocast import without_autocast
from uniform_prior.features.rows import as_rows, first_copies, in_blocks, require_finite
from uniform_prior.transfer.adapted_head import MIN_CLASS_ROWS, MIN_TARGET_ROWS, AdaptedHead, Outcome
from uniform_prior.transfer.class_mix import ClassMix
from uniform_prior.transfer.classifier import best_classes, class_tensors
from uniform_prior.transfer.domains import Sample, compressed, measure_shift
from uniform_prior.transfer.heads import LinearHead, read_head, read_shares
from uniform_prior.transfer.realignment import Correction, realign

MAX_WIDTH = 8192
MAX_SCORES = 2**27  # sampled rows times classes. It holds about a dozen such matrices, of 512 MiB each
_SAMPLE_ROWS, _SAMPLE_ROWS_A_CLASS = 8192, 32
_WARNED_OF = (Outcome.FEW_TARGET_ROWS, Outcome.FEW_SOURCE_ROWS, Outcome.WRONG_SHARES)


def adapt_head(head: Any, source_features: Any, target_features: Any, *, class_shares: Any = None) -> AdaptedHead:
    """Adapts a trained classifier's last layer to a new domain, from unlabelled features and without gradient steps.

    It returns a new head, whose `report` says what was found and done. Where nothing has shifted, or the rows are too
    few to tell, the new head gives the old one's logits. `embed(model, loader, layer=head, source="input")` gives the
    features that it needs.

    Args:
        head: Any linear map from features to logits: a module such as an `nn.Linear` or a `NearestMean`, a function
            of a tensor, or a fitted scikit-learn classifier. It is not changed.
        source_features: The head's inputs, as (rows, width), on data like those that trained it. No labels are needed.
        target_features: Its inputs on the new domain. The work is done, and the new head lies, on their device.
        class_shares: What is known of the target's class mix: `None` for nothing, `"source"` for the mix of
            `source_features`, or one share or count a class, as a list or by label. True shares gain more, and wrong
            ones can do harm.

    Examples:
        >>> import torch
        >>> from uniform_prior import NearestMean, adapt_head
        >>> labels = torch.arange(600) % 3
        >>> source = 4 * torch.eye(16)[labels] + torch.randn(600, 16)
        >>> target = source + 3 * (torch.arange(16) % 3 == 0)  # a new domain
        >>> old = NearestMean().fit(source, labels)  # or your model's last nn.Linear
        >>> new = adapt_head(old, source, target)
        >>> old_errors, new_errors = (int((head.predict(target) != labels).sum()) for head in (old, new))
        >>> new.report.action, new_errors < old_errors / 2
        ('adapted', True)
    """
    source, target = as_rows(source_features, "source_features"), as_rows(target_features, "target_features")
    with torch.no_grad(), without_autocast(target.device):
        old = read_head(head, {"source_features": source_features, "target_features": target_features}, like=target)
        _check_features({"source_features": source, "target_features": target}, old)
        as_in_source = isinstance(class_shares, str) and class_shares == "source"
        given = None if class_shares is None or as_in_source else read_shares(class_shares, old.classes, old.bias)
        of_source, of_target = (best_classes(old.scores, rows, len(old.classes)).cpu() for rows in (source, target))
        if as_in_source:
            given = of_source.bincount(minlength=len(old.classes)).to(old.bias)
        decision = _decide(old, source, of_source, target, of_target, given)
        new = _assemble(old, decision, target, of_target)
    new._replace_keys(head.state_dict() if isinstance(head, nn.Module) else ())
    if decision.outcome in _WARNED_OF:
        warnings.warn(f"adapt_head: the head is {new.report.action}. {new.report.reason}", stacklevel=2)
    return new


@dataclass(frozen=True)
class _Decision:
    outcome: Outcome
    shift: float = -1.0
    classes: Tensor | None = None
    correction: Correction | None = None


def _decide(
    head: LinearHead, source: Tensor, of_source: Tensor, target: Tensor, of_target: Tensor, given: Tensor | None
) -> _Decision:
    """Classes that the source's rows do not cover are left alone, and so are the rows that the head gives them."""
    counts = of_source.bincount(minlength=len(head.classes))
    covered = counts >= MIN_CLASS_ROWS
    classes, usable = covered.nonzero()[:, 0], covered[of_target].nonzero()[:, 0]
    if len(classes) < 2 or 2 * len(usable) < len(target) or (given is not None and not given.cpu()[classes].any()):
        return _Decision(Outcome.FEW_SOURCE_ROWS)
    limit = _sample_size(len(classes))
    after = _sample(head, target, usable[_shuffle(len(usable))[:limit].sort().values], classes)
    distinct = _without_copies(after)
    if len(distinct.rows) < max(MIN_TARGET_ROWS, len(classes) + 1):
        return _Decision(Outcome.FEW_TARGET_ROWS)
    before = _sample(head, source, _some_of_each(of_source, covered, limit // len(classes)), classes)

    source_shares = (counts[classes] / counts[classes].sum()).to(head.bias)
    shares = None if given is None else given[classes] / given[classes].sum()
    shift = measure_shift(before, distinct)
    if shift.found:
        return _Decision(Outcome.SHIFT, shift.size, classes, realign(before, source_shares, after, shares))

    mix, outcome = ClassMix(before, source_shares, after), Outcome.NEW_MIX
    if shares is not None and mix.contradicts(shares):
        outcome, shares = Outcome.WRONG_SHARES, None
    elif not mix.differs_from(source_shares) or (shares is not None and torch.allclose(shares, source_shares)):
        return _Decision(Outcome.NO_SHIFT, shift.size)
    bias = mix.bias(shares)
    return _Decision(outcome, shift.size, classes, Correction(bias.new_ones(()), bias.new_zeros(len(bias), 0), bias))


def _assemble(old: LinearHead, decision: _Decision, target: Tensor, of_target: Tensor) -> AdaptedHead:
    classes, found = decision.classes, decision.correction
    if classes is None or found is None:
        classes, found = of_target[:0], Correction(old.bias.new_ones(()), old.weight[:0, :0], old.bias[:0])
    elif len(old.bias) == 1:
        classes, found = classes[:1], Correction(found.scale, found.weight.diff(dim=0), found.bias.diff())
    new = AdaptedHead()
    new._store(
        target.device,
        origin=old.origin,
        old_weight=old.weight,
        old_bias=old.bias,
        adapted=classes,
        **class_tensors(old.classes),
    )
    new._store(target.device, scale=found.scale, correction=found.weight, correction_bias=found.bias)
    answers = best_classes(new._scorer(target), target, len(old.classes)).cpu()
    new._store(
        target.device,
        outcome=answers.new_tensor(int(decision.outcome)),
        shift=old.bias.new_tensor(decision.shift),
        counts=answers.bincount(minlength=len(old.classes)),
        changed=(answers != of_target).sum(),
    )
    return new.eval()


def _check_features(named: dict[str, Tensor], head: LinearHead) -> None:
    """The limits come before any row is read."""
    width = head.weight.shape[1]
    for name, rows in named.items():
        if rows.shape[1] != width:
            raise ValueError(
                f"The head takes features of width {width}, but {name} have width {rows.shape[1]}. "
                'Pass the head\'s inputs: embed(model, loader, layer=head, source="input").'
            )
    if width > MAX_WIDTH:
        raise ValueError(f"adapt_head takes at most {MAX_WIDTH:,} features a row, but got {width:,}. Pool them first.")
    classes = min(len(head.classes), len(named["source_features"]) // MIN_CLASS_ROWS)  # the most that can be adapted
    if classes * min(max(map(len, named.values())), _sample_size(classes)) > MAX_SCORES:
        raise ValueError(
            f"Adapting up to {classes:,} classes on this many rows would not fit in memory. Pass at most "
            f"{MAX_SCORES // classes:,} rows of each domain, or a head with only the classes that can occur."
        )
    for name, rows in named.items():
        require_finite(rows, name)


def _sample_size(classes: int) -> int:
    return max(_SAMPLE_ROWS, _SAMPLE_ROWS_A_CLASS * classes)


def _sample(head: LinearHead, rows: Tensor, chosen: Tensor, classes: Tensor) -> Sample:
    rows = rows[chosen].to(head.weight)
    scores = [head.scores(block)[:, classes] for block in in_blocks(rows, result_width=len(head.classes))]
    return Sample(compressed(rows), torch.cat(scores))


def _shuffle(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")


def _some_of_each(answers: Tensor, covered: Tensor, most: int) -> Tensor:
    order = _shuffle(len(answers))
    groups = order[answers[order].argsort(stable=True)].split(answers.bincount(minlength=len(covered)).tolist())
    return torch.cat([group[:most] for group, kept in zip(groups, covered.tolist(), strict=True) if kept])


def _without_copies(sample: Sample) -> Sample:
    """Copies of a row add no evidence."""
    kept = first_copies(in_blocks(sample.rows)).unique()
    return Sample(sample.rows[kept], sample.scores[kept])
