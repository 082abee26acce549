"""The classifiers. Each gives the logits of the scored rows at each of its settings, one column a class."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.semi_supervised import LabelSpreading
from torch import Tensor
from torch.nn.functional import normalize

from uniform_prior import FewShotClassifier, NearestMean

LOGISTIC, OURS, OURS_ALONE = "logistic regression", "FewShotClassifier", "FewShotClassifier without unlabelled rows"

Logits = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Method:
    logits: Callable[[Tensor, Tensor, Tensor, Tensor], Logits]  # of the rows, their labels, unlabelled and scored rows
    takes_unlabelled: bool = False
    on_awkward_tasks: bool = False


def ours(rows: Tensor, labels: Tensor, unlabelled: Tensor, scored: Tensor) -> Logits:
    yield "", FewShotClassifier().fit(rows, labels, unlabelled)(scored)


def logistic(rows: Tensor, labels: Tensor, unlabelled: Tensor, scored: Tensor) -> Logits:
    rows, scored = _in_span(rows, scored)
    for strength in (1, 10, 100, 1000):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            model = LogisticRegression(C=strength, max_iter=1000).fit(rows, labels)
        yield f"C={strength}", torch.tensor(model.predict_proba(scored)).log()


def nearest_mean(rows: Tensor, labels: Tensor, unlabelled: Tensor, scored: Tensor) -> Logits:
    for setting, (own, _, new) in _plain_and_centred(rows, unlabelled, scored).items():
        classifier = NearestMean().fit(own, labels)
        yield f"{setting}, Euclidean", classifier(new)
        yield f"{setting}, cosine", new @ normalize(classifier.means).T


def shrinkage_lda(rows: Tensor, labels: Tensor, unlabelled: Tensor, scored: Tensor) -> Logits:
    """scikit-learn's refuses one row a class, where this is the nearest mean."""
    width = rows.shape[1]
    rows, scored = _in_span(rows, scored)
    means = NearestMean().fit(rows, labels).means
    scatter = (residuals := rows - means[labels.unique(return_inverse=True)[1]]).T @ residuals
    sphere = (scatter.trace() / width + 1e-6) * torch.eye(len(scatter))
    for share in (0.2, 0.5, 0.8, 0.95):
        weights = torch.linalg.solve((1 - share) * scatter + share * sphere, means.T)
        yield f"shrinkage {share}", scored @ weights - (means.T * weights).sum(0) / 2


def label_spreading(rows: Tensor, labels: Tensor, unlabelled: Tensor, scored: Tensor, *, kernel: str) -> Logits:
    own, spare, new = _plain_and_centred(rows, unlabelled, scored)["centred"]
    every, marks = torch.cat([own, spare]), torch.cat([labels, torch.full((len(spare),), -1)])
    name, sizes = {"rbf": ("gamma", (10, 30)), "knn": ("n_neighbors", (7, 20))}[kernel]
    for size, alpha in product(sizes, (0.5, 0.9)):
        model = LabelSpreading(kernel, alpha=alpha, max_iter=200, **{name: size}).fit(every.double(), marks)
        with np.errstate(invalid="ignore"):  # no label may reach a row's neighbours
            chances = torch.tensor(model.predict_proba(new.double())).nan_to_num(1.0)
        yield f"{name} {size}, alpha {alpha}", chances.log()


def _plain_and_centred(rows: Tensor, unlabelled: Tensor, scored: Tensor) -> dict[str, list[Tensor]]:
    parts = [normalize(part) for part in (rows, unlabelled, scored)]
    return {"plain": parts, "centred": [normalize(part - torch.cat(parts[:2]).mean(0)) for part in parts]}


def _in_span(rows: Tensor, scored: Tensor) -> tuple[Tensor, Tensor]:
    """Unit rows in a basis of the labelled ones. A linear classifier gives the same answers there, and sooner."""
    basis = torch.linalg.qr(rows.T).Q
    return normalize(rows) @ basis, normalize(scored) @ basis


METHODS = {
    LOGISTIC: Method(logistic, on_awkward_tasks=True),
    "nearest mean": Method(nearest_mean, takes_unlabelled=True),
    "shrinkage LDA": Method(shrinkage_lda),
    "label spreading": Method(partial(label_spreading, kernel="rbf"), takes_unlabelled=True),
    "label spreading on neighbours": Method(partial(label_spreading, kernel="knn"), takes_unlabelled=True),
    OURS_ALONE: Method(ours, on_awkward_tasks=True),
    OURS: Method(ours, takes_unlabelled=True, on_awkward_tasks=True),
}
