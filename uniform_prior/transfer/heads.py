"""The heads, labels and class shares that users pass to `adapt_head`, turned into checked tensors."""

from collections.abc import Mapping, Sized
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from uniform_prior._support.copying import copy_without_graphs
from uniform_prior._support.extras import import_extra
from uniform_prior._support.labels import NO_LABEL, plain_label
from uniform_prior._support.modes import in_mode
from uniform_prior.features.rows import as_rows, precise
from uniform_prior.transfer.adapted_head import AdaptedHead
from uniform_prior.transfer.few_shot import FewShotClassifier
from uniform_prior.transfer.labelling import row_numbers
from uniform_prior.transfer.linear_map import LAST_LAYER, Scorer, per_class, read_linear_map, some_rows
from uniform_prior.transfer.nearest_mean import NearestMean
from uniform_prior.transfer.uniformizer import Uniformizer


@dataclass(frozen=True)
class LinearHead:
    """The logits are `(rows - origin) @ weight.T + bias`. One logit stands for two classes."""

    origin: Tensor
    weight: Tensor
    bias: Tensor
    classes: list[Any]
    front: Uniformizer | None = None  # maps the features to those rows

    def rows(self, features: Tensor) -> Tensor:
        return (features if self.front is None else self.front(features)).to(self.weight)

    def scores(self, rows: Tensor) -> Tensor:
        """With one column a class."""
        return per_class(linear(rows - self.origin, self.weight, self.bias))


def read_head(head: Any, features: dict[str, Any], like: Tensor) -> LinearHead:
    """On the device of `like`, and in its precision if that is at least float32. Call it without gradients or autocast.

    `features` are what the user passed, by the name of the argument. The head must be linear on them.
    """
    like = precise(like[:0])
    if isinstance(head, AdaptedHead):  # a stream starts from the original each time, so that errors do not pile up
        head._fitted_width()
        parts = (head.origin.to(like), head.old_weight.to(like), head.old_bias.to(like))
        return LinearHead(*parts, head._labels(), head.front)
    if isinstance(head, FewShotClassifier):
        head._fitted_width()
        weight = head.weight.to(like)
        return LinearHead(torch.zeros_like(weight[0]), weight, head.bias.to(like), head._labels(), head.uniformizer)
    if isinstance(head, NearestMean):
        if not head.means.numel():
            raise ValueError("head is a NearestMean that has not been fitted. Call its fit() first.")
        means = head.means.to(like)
        if not means.isfinite().all():
            raise ValueError("The class means overflowed in the cast to float16. Fit again, and leave them in float32.")
        weight = means - means.mean(0)
        return LinearHead(means.mean(0), weight, -weight.square().sum(1) / 2, head._labels())
    samples = {name: some_rows(as_rows(rows, name)) for name, rows in features.items()}
    if hasattr(head, "fit") and not callable(head):
        return _read_estimator(head, features, samples, like)
    if not callable(head) or isinstance(head, nn.Identity):
        raise TypeError(f"head must be a classifier, but is of the type {type(head).__name__}. {LAST_LAYER}")
    owner = getattr(head, "__self__", head)  # a method's module
    with in_mode(owner, training=False) if isinstance(owner, nn.Module) else nullcontext():
        weight, bias = read_linear_map(_scorer(head), samples, like)
    return LinearHead(torch.zeros_like(weight[0]), weight, bias, list(range(max(len(weight), 2))))


def _scorer(head: Any) -> Scorer:
    """A module gets rows of its own device and precision, and a function gets them as they are."""
    tensors = [*head.parameters(), *head.buffers()] if isinstance(head, nn.Module) else []
    if any(map(nn.parameter.is_lazy, tensors)):
        raise ValueError("The head is a lazy module that has no weights yet. Load its checkpoint first.")
    own = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    if own is not None and own.element_size() < 4:
        head = copy_without_graphs(head).float()
    return lambda rows: _as_logits(head(rows.clone() if own is None else rows.to(precise(own), copy=True)), len(rows))


def _read_estimator(head: Any, features: dict[str, Any], samples: dict[str, Tensor], like: Tensor) -> LinearHead:
    """A classifier of scikit-learn's kind, or a pipeline or a search that ends in one."""
    method = getattr(head, "decision_function", None) or getattr(head, "predict_log_proba", None)
    if method is None or not hasattr(head, "classes_"):
        raise TypeError(
            f"head is a {type(head).__name__} without classes_ or without a decision_function. "
            "Pass a linear classifier that has been fitted, such as a LogisticRegression."
        )
    columns = list(getattr(head, "feature_names_in_", ()))
    for name, rows in features.items():
        if columns and list(getattr(rows, "columns", columns)) != columns:
            raise ValueError(f"{name} have other columns than the head knows. Pass {name}[head.feature_names_in_].")

    def table(rows: Tensor) -> Any:
        array = rows.cpu().double().numpy().copy()
        return import_extra("pandas", extra="sklearn").DataFrame(array, columns=columns) if columns else array

    weight, bias = read_linear_map(lambda rows: _as_logits(method(table(rows)), len(rows)), samples, like)
    for rows in samples.values():
        scores, answers = per_class(_as_logits(method(table(rows)), len(rows))), head.predict(table(rows)).tolist()
        if scores.shape[1] != len(head.classes_) or head.classes_[scores.argmax(1).numpy()].tolist() != answers:
            raise TypeError(
                f"This {type(head).__name__} does not predict the class of the highest score. It may vote, use a "
                "threshold of its own or give a sample several labels. Pass a LogisticRegression or a LinearSVC."
            )
    classes = [plain_label(label, "the head's classes_") for label in head.classes_]
    return LinearHead(torch.zeros_like(weight[0]), weight, bias, classes)


def _as_logits(output: Any, rows: int) -> Tensor:
    if not hasattr(output, "__array__"):
        raise TypeError(f"it returns a {type(output).__name__}.")
    logits = output if isinstance(output, Tensor) else torch.from_numpy(output.__array__().copy())
    if not logits.is_floating_point() or logits.dim() not in (1, 2) or len(logits) != rows:
        raise TypeError(f"it returns {logits.dtype} of the shape {tuple(logits.shape)} for {rows} samples.")
    return logits.reshape(rows, -1)


def read_labels(labels: Any, classes: list[Any], rows: int) -> tuple[Tensor, Tensor]:
    """The numbers of the labelled rows, and the position of each one's class, sorted by class and then by row."""
    given: Any
    if isinstance(labels, Mapping):
        numbers, given = row_numbers(labels.keys(), rows, "labels"), list(labels.values())
    elif isinstance(labels, Sized) and not isinstance(labels, str) and len(labels) == rows:
        numbers, given = torch.arange(rows, device="cpu"), labels.tolist() if hasattr(labels, "tolist") else labels
    else:
        raise ValueError(
            "labels must be a dict from the samples' positions (not a pandas index) to classes, such as "
            f"dict(zip(asked, answers)), or one label for each of the {rows:,} target samples, but are {labels!r:.60}."
        )
    positions = dict.fromkeys((None, "", -1, "-1"), NO_LABEL) | {label: place for place, label in enumerate(classes)}
    found: dict[int, int] = {}
    for row, each in zip(numbers.tolist(), given, strict=True):
        if (label := plain_label(each, "labels")) not in positions:
            raise ValueError(
                f"labels gives sample {row:,} the class {label!r}, but the head's classes are {classes!r:.60}. "
                "Use one of those, or None for a sample that belongs to none of them."
            )
        if found.setdefault(row, positions[label]) != positions[label]:
            raise ValueError(f"labels gives sample {row:,} two classes. Keep one.")
    pairs = sorted((position, row) for row, position in found.items() if position != NO_LABEL)
    of_rows, numbers = torch.tensor(pairs, dtype=torch.int64, device="cpu").view(-1, 2).T
    return numbers, of_rows


def read_shares(shares: Any, classes: list[Any], like: Tensor) -> Tensor:
    """One share a class, with a sum of 1."""
    count = len(classes)
    if hasattr(shares, "items"):  # a dict, or what value_counts() returns, which is sorted by count
        by_class = dict(shares.items())
        if unknown := by_class.keys() - set(classes):
            raise ValueError(
                f"class_shares names {unknown.pop()!r}, which is no class of the head. Use the head's labels as keys, "
                "or pass a list in the order of the logits."
            )
        shares = [by_class.get(label, 0) for label in classes]
    try:
        listed = shares.tolist() if hasattr(shares, "tolist") else shares
        values = torch.tensor(listed, dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f'class_shares must be None, "source" or a list with one number per class, but is {shares!r:.60}.'
        ) from error
    if values.shape != (count,):
        raise ValueError(
            f"class_shares has the shape {tuple(values.shape)}, but the head has {count} classes. "
            "Give one share a class, in the order of the logits. A head with one logit has two: negative, positive."
        )
    if not (values.isfinite().all() and values.min() >= 0 and values.max() > 0):
        raise ValueError(
            f"class_shares must be finite, not negative and not all zero, but is {values.tolist()!r:.60}. "
            "Give each class's proportion of the target, or its number of samples."
        )
    return (values / values.sum()).to(like.dtype).to(like.device)
