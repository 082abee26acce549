"""Carrying a trained classifier to a new domain, with a few labels or none, and without gradient steps."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from uniform_prior._support.argument_types import Array, Features, Label, LabelList
from uniform_prior._support.autocast import without_autocast
from uniform_prior.features.columns import column_keys, require_same_order
from uniform_prior.features.rows import as_rows, first_copies, in_blocks, require_finite
from uniform_prior.transfer.adapted_head import AdaptedHead
from uniform_prior.transfer.classifier import best_classes, class_tensors
from uniform_prior.transfer.decision import Decision, decide, is_clearly_better
from uniform_prior.transfer.fitted import FittedModule
from uniform_prior.transfer.heads import LinearHead, read_head, read_labels, read_shares
from uniform_prior.transfer.realignment import Correction, Labelled
from uniform_prior.transfer.report import MIN_CLASS_ROWS, MIN_TARGET_ROWS, UNDECIDED, Outcome
from uniform_prior.transfer.sampling import Sampling

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

MAX_WIDTH = 8192
MAX_SCORES = 2**27  # sampled rows times classes. It holds a few such matrices, of 512 MiB each
_SAMPLE_ROWS, _SAMPLE_ROWS_A_CLASS = 8192, 12


def adapt_head(
    head: "nn.Module | Callable[[Tensor], Tensor] | BaseEstimator",
    source_features: Features,
    target_features: Features,
    *,
    labels: Mapping[int, Label] | LabelList | None = None,
    class_shares: Literal["source"] | Sequence[float] | Array | Mapping[Any, float] | None = None,
) -> AdaptedHead:
    """Adapts a trained classifier's last layer to a new domain, with a few labels or none.

    It returns a new head, whose `report` says what it found and did. If nothing has shifted, or the features cannot
    show what has, the new head gives the old one's logits. To get the features, call
    `embed(model, loader, layer=head, source="input")`. Tensors, arrays and data frames all work, and columns are read
    by their order.

    It needs 32 distinct target samples, or 100 to adapt to a shift with neither ten labels nor `class_shares`. It
    learns from up to 8,192 samples of each domain, or 12 per class if that is more, of which half may be labelled.
    Features may be up to 8,192 wide. There may be up to 3,344 classes, or more if classes times samples is at most
    2²⁷. A class that the head predicts for fewer than 3 source samples is left alone, unless you label one of it.

    Args:
        head: Any linear map from features to logits, such as an `nn.Linear` (also behind batch norm or dropout), a
            `NearestMean`, a function, or a fitted scikit-learn classifier (also behind a scaler). A
            `FewShotClassifier` or an earlier result of this function works too. A single logit stands for two
            classes. The result always gives logits, so if this ends in a `LogSoftmax`, add one after the new head.
        source_features: The head's inputs, of shape (samples, width), on its training data or on similar data. They
            need no labels.
        target_features: The head's inputs on the new domain. The new head is fitted and kept on their device.
        labels: The classes of some target samples, as `{position: class}` or as a list with one entry per sample. Use
            None or -1 for a sample that has no label, or belongs to none of the head's classes. The labels need not
            cover every class, and `rows_to_label` picks the most useful samples.
        class_shares: The target's class proportions, if you know them. Pass `"source"` if they are those of
            `source_features`, or else a proportion or count for each class, as a list in the order of the logits or
            as a dict by label. True proportions increase the gain, and wrong ones can do great harm.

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
        require_same_order(column_keys(source_features), target_features, "target_features", "source_features")
        if isinstance(head, FittedModule):
            head._check_columns(source_features, "source_features")
        labelled = Labelled(*read_labels({} if labels is None else labels, old.classes, len(target)))
        as_in_source = isinstance(class_shares, str) and class_shares == "source"
        given = None if class_shares is None or as_in_source else read_shares(class_shares, old.classes, old.bias)
        of_source, of_target = (
            best_classes(lambda block: old.scores(old.rows(block)), rows, len(old.classes)).cpu()
            for rows in (source, target)
        )
        if as_in_source:
            given = of_source.bincount(minlength=len(old.classes)).to(old.bias)
        decision, classes, labelled = _decide(old, source, of_source, target, of_target, given, labelled)
        earlier = head if isinstance(head, AdaptedHead) else None
        before = of_target if earlier is None else _answers(earlier, target)
        held_out = of_target[labelled.rows] if decision.held_out is None else classes[decision.held_out.cpu()]
        right = torch.stack([before[labelled.rows], held_out]) == labelled.classes
        forgets = earlier is not None and earlier.correction.numel() and earlier.labels > len(held_out)
        if forgets and decision.outcome not in UNDECIDED and not is_clearly_better(right[1], right[0]):
            decision = Decision(Outcome.LABELS_MISSING)

        if earlier is not None and decision.outcome in UNDECIDED:
            new = AdaptedHead().to(target.device)
            new.load_state_dict(earlier.state_dict())
        else:
            new = _assemble(old, decision, classes, target.device)
        _report(new, decision, right, before, _answers(new, target))
    new._store_columns(column_keys(target_features))
    new._replace_keys(head.state_dict() if isinstance(head, nn.Module) else ())
    if decision.outcome in (*UNDECIDED, Outcome.WRONG_SHARES):
        warnings.warn(f"adapt_head: the head is {new.report.action}. {new.report.reason}", stacklevel=2)
    return new.eval()


def _decide(
    head: LinearHead,
    source: Tensor,
    of_source: Tensor,
    target: Tensor,
    of_target: Tensor,
    given: Tensor | None,
    labelled: Labelled,
) -> tuple[Decision, Tensor, Labelled]:
    """Also returns the classes that were adapted, and the labels that were used.

    Classes of which neither the source nor a label tells are left alone, and so are the rows that the head gives them.
    """
    counts = of_source.bincount(minlength=len(head.classes))
    covered = counts >= MIN_CLASS_ROWS
    too_few = covered.sum() < 2
    covered[torch.cat([labelled.classes, of_target[labelled.rows]])] = True
    classes, usable = covered.nonzero()[:, 0], covered[of_target].nonzero()[:, 0]
    if too_few or 2 * len(usable) < len(target) or (given is not None and not given.cpu()[classes].any()):
        return Decision(Outcome.FEW_SOURCE_ROWS), classes, labelled

    limit = _sample_size(len(classes))
    labelled = labelled[_shuffle(len(labelled.rows))[: limit // 2].sort().values]
    others = usable[~torch.isin(usable, labelled.rows)]
    others = others[_shuffle(len(others))[: limit - len(labelled.rows)]]
    source = source[_some_of_each(of_source, covered, limit // len(classes))]
    sampling = Sampling(head, classes, source)
    before, after = sampling.source, sampling.sample(target[torch.cat([others, labelled.rows])])
    distinct = first_copies(in_blocks(after.rows)).unique()
    if len(distinct) < max(MIN_TARGET_ROWS, len(classes) + 1):
        return Decision(Outcome.FEW_TARGET_ROWS), classes, labelled

    counts = counts[classes].clamp(min=1).to(head.bias)
    shares = None if given is None else given[classes] / given[classes].sum()
    places = torch.arange(len(others), len(after.rows), device=target.device)
    in_sample = Labelled(places, torch.searchsorted(classes, labelled.classes).to(target.device))
    decision = decide(before, counts / counts.sum(), after, distinct, shares, in_sample)
    if (found := decision.correction) is not None and found.weight.numel():
        decision = replace(decision, correction=replace(found, weight=found.weight * sampling.units))
    return decision, classes, labelled


def _assemble(old: LinearHead, decision: Decision, classes: Tensor, device: torch.device) -> AdaptedHead:
    found, none = decision.correction, old.bias[:0]
    if found is None:
        classes, found = classes[:0], Correction(old.bias.new_ones(()), old.weight[:0, :0], none)
    elif len(old.bias) == 1:
        classes, found = classes[:1], Correction(found.scale, found.weight.diff(dim=0), found.bias.diff())
    new = AdaptedHead()
    new.front = copy.deepcopy(old.front)
    new._store(device, origin=old.origin, old_weight=old.weight, old_bias=old.bias, **class_tensors(old.classes))
    new._store(device, adapted=classes, scale=found.scale, correction=found.weight, correction_bias=found.bias)
    familiarity = none if decision.familiarity is None else decision.familiarity[None]
    new._store(device, compressed=none, familiarity=familiarity, labels=classes.new_zeros(()), right=classes[:0])
    return new.to(device)


def _answers(head: AdaptedHead, rows: Tensor) -> Tensor:
    return best_classes(head._scorer(rows), rows, len(head.class_ids)).cpu()


def _report(new: AdaptedHead, decision: Decision, right: Tensor, before: Tensor, after: Tensor) -> None:
    """`right` says for each labelled row whether the head that was passed, and the new one, got it right."""
    new._store(
        new.origin.device,
        outcome=after.new_tensor(int(decision.outcome)),
        shift=new.origin.new_tensor(decision.shift),
        counts=after.bincount(minlength=len(new.class_ids)),
        changed=(after != before).sum(),
    )
    if right.numel() and decision.outcome not in UNDECIDED:
        counts = (right if decision.representative else right[:0]).sum(1)
        new._store(new.origin.device, labels=after.new_tensor(right.shape[1]), right=counts)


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
        raise ValueError(f"adapt_head takes at most {MAX_WIDTH:,} features per sample, but got {width:,}. Pool them.")
    classes = min(len(head.classes), len(named["source_features"]) // MIN_CLASS_ROWS)  # the most that can be adapted
    if classes * min(max(map(len, named.values())), _sample_size(classes)) > MAX_SCORES:
        raise ValueError(
            f"Adapting up to {classes:,} classes on this many samples would not fit in memory. Pass at most "
            f"{MAX_SCORES // classes:,} samples of each domain, or a head with only the classes that can occur."
        )
    for name, rows in named.items():
        require_finite(rows, name)


def _sample_size(classes: int) -> int:
    return max(_SAMPLE_ROWS, _SAMPLE_ROWS_A_CLASS * classes)


def _shuffle(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0), device="cpu")


def _some_of_each(answers: Tensor, covered: Tensor, most: int) -> Tensor:
    order = _shuffle(len(answers))
    groups = order[answers[order].argsort(stable=True)].split(answers.bincount(minlength=len(covered)).tolist())
    return torch.cat([group[:most] for group, kept in zip(groups, covered.tolist(), strict=True) if kept])
