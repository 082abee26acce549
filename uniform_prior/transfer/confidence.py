"""How sure an adapted head may be. A model that has learnt from its own answers is always too sure of them."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import one_hot

from uniform_prior.features.rows import probabilities_


def familiarity(old_scores: Tensor) -> Tensor:
    """A factor for each row's logits: the old head's energy score, which is low for classes that it never saw."""
    return old_scores.logsumexp(1, keepdim=True) - old_scores.mean(1, keepdim=True)  # torch 2.6 cannot export [:, None]


def scale_from_agreement(logits: Tensor, old_scores: Tensor, doubt: Tensor) -> float:
    """The factor under which the mean confidence is a geometric mean of both heads' belief in the new answers.

    The new head's belief counts half, and less by the `doubt` that few rows per class leave.
    """
    answers, weight = logits.argmax(1, keepdim=True), (1 - doubt) / 2
    new, old = (probabilities_(each.clone()).gather(1, answers) for each in (logits, old_scores))
    return _scale_to(logits, (new**weight * old ** (1 - weight)).mean())


def scale_from_accuracy(logits: Tensor, old_scores: Tensor, held_out: Tensor, classes: Tensor) -> float:
    """The factor under which the mean confidence is a weighted mean of the `held_out` accuracy and the old confidence.

    The old head's confidence counts as one label per labelled class. A class's first label is often a typical row, so
    the accuracy runs high where the labels are spread over many classes.
    """
    old, weight = old_scores.softmax(1).amax(1).mean(), len(classes.unique())
    return _scale_to(logits, ((held_out == classes).sum() + weight * old) / (len(classes) + weight))


def scale_from_labels(held_out: Tensor, classes: Tensor) -> float:
    """Temperature scaling. As in Platt's, the labels are softened by one row, so that few cannot bring certainty."""
    count, total = held_out.shape
    targets = (one_hot(classes, total) * count + 1 / total) / (count + 1)
    return _root(lambda scale: ((probabilities_(scale * held_out) - targets) * held_out).sum())


def _scale_to(logits: Tensor, confidence: Tensor) -> float:
    return _root(lambda scale: probabilities_(scale * logits).amax(1).mean() - confidence)


def _root(rising: Callable[[float], Tensor]) -> float:
    """By bisection of the logarithm."""
    low, high = -10.0, 6.0
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (middle, high) if rising(2**middle) < 0 else (low, middle)
    return 2**middle
