"""What is done to frozen features: the Uniformizer and the baselines.

A method is fitted on `rows`, and gives `scored` transformed under each of its settings. Every result is then scaled to
unit length, the baseline's too.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.preprocessing import QuantileTransformer
from torch import Tensor
from torch.nn.functional import normalize

from common.transfer import ablations
from common.transfer.ablations import Outputs
from uniform_prior import Uniformizer

NOTHING, OURS, OURS_WITH_LABELS = "nothing", "Uniformizer", "Uniformizer with labels"
AMONG_FITTED = ", among the fitted classes"
NARROW = 64
_COMPONENTS = (64, 16, 24, 32, 48, 96, 128, 256)
_SHRINKAGES, _ALL, _CLASSES = (0.5, 0.2, 0.8, 0.95), "all directions", "the classes' directions"
_FEW_ROWS, _COPIES, _COPY_NOISE = 100, 5, 0.1


@dataclass(frozen=True)
class Method:
    outputs: Callable[[Tensor, Tensor, Tensor], Outputs]  # from rows, their labels, and the rows to score
    rival: str = ""  # ours, for a baseline
    among_fitted: bool = False  # whether it is scored on other rows of the classes that it was fitted on
    ablates: bool = False  # its settings are then only compared with each other, with the halves exchanged


def nothing(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    yield "", scored


def simple_shot(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    yield "centred", scored - rows.mean(0)
    yield "unit length, then centred", normalize(scored) - normalize(rows).mean(0)


def pca_whitening(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    """As in image retrieval, on rows of unit length."""
    return bert_whitening(normalize(rows), labels, normalize(scored))


def bert_whitening(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    """Su et al. (2021): the same on the rows as they are."""
    whitened = _principal_components(rows, scored, max(_COMPONENTS), whiten=True)
    for count in _COMPONENTS:
        yield f"{count} components", whitened[:, :count]


def narrow_pca(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    for setting, whiten in (("not whitened", False), ("whitened", True)):
        yield setting, _principal_components(normalize(rows), normalize(scored), NARROW, whiten=whiten)


def quantile_transform(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    for output, centre in (("uniform", 0.5), ("normal", 0.0)):
        for count in (1000, 10, 3):
            fitted = QuantileTransformer(n_quantiles=min(count, len(rows)), output_distribution=output, random_state=0)
            transformed = fitted.fit(rows.numpy()).transform(scored.numpy())
            yield f"{output}, {count} quantiles", torch.from_numpy(transformed) - centre


def root_and_ridge(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    """A signed root, unit length, and whitening with a ridge that is counted in mean eigenvalues."""
    for power in (0.5, 0.75):
        points, others = (normalize(part.sign() * part.abs() ** power) for part in (rows, scored))
        variances, directions = torch.linalg.eigh(points.T.cov())
        projected = (others - points.mean(0)) @ directions
        for ridge in (1, 3, 10, 30):
            yield f"power {power}, ridge {ridge}", projected * (variances + ridge * variances.mean()).rsqrt()


def lda_directions(points: Tensor, labels: Tensor) -> Iterator[tuple[float, Tensor]]:
    """At each shrinkage, the `scalings_` of scikit-learn's eigen solver, which takes many times as long."""
    _, members, sizes = labels.unique(return_inverse=True, return_counts=True)
    means = points.new_zeros(len(sizes), points.shape[1]).index_add_(0, members, points) / sizes[:, None]
    within, axes = torch.linalg.eigh((points - means[members]).T.cov(correction=0))
    total = (points @ axes).T.cov(correction=0)
    for shrinkage in _SHRINKAGES:
        scales = within.lerp(within.mean(), shrinkage).rsqrt()
        shrunk = total.lerp(total.diagonal().mean() * torch.eye(len(total)), shrinkage)
        yield shrinkage, axes * scales @ torch.linalg.eigh(scales[:, None] * shrunk * scales).eigenvectors.flip(1)


def shrinkage_lda(
    rows: Tensor, labels: Tensor, scored: Tensor, *, kept: tuple[str, ...] = (_ALL, _CLASSES), width: int | None = None
) -> Outputs:
    """scikit-learn keeps one direction fewer than there are classes. New classes need the others, so both are tried."""
    points = normalize(rows)
    for shrinkage, directions in lda_directions(points, labels):
        projected = (normalize(scored) - points.mean(0)) @ directions[:, :width]
        for name in kept:
            yield (
                f"shrinkage {shrinkage}, {name}",
                projected if name == _ALL else projected[:, : len(labels.unique()) - 1],
            )


def ours(
    rows: Tensor, labels: Tensor, scored: Tensor, *, with_labels: bool = False, width: int | None = None
) -> Outputs:
    narrower = width and min(width, rows.shape[1], len(rows) // 2)
    yield "", Uniformizer(width=narrower).fit(rows, labels if with_labels else None)(scored)


def ours_on_the_classes_directions(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    return ours(rows, labels, scored, with_labels=True, width=len(labels.unique()) - 1)


def ours_on_the_scored_rows(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    yield "", Uniformizer().fit(scored)(scored)


def ours_on_few_rows(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    yield "", Uniformizer().fit(rows[torch.randperm(len(rows))[:_FEW_ROWS]])(scored)


def ours_on_near_duplicates(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    copies = rows.repeat(_COPIES, 1)
    yield "", Uniformizer().fit(copies + _COPY_NOISE * rows.std(0) * torch.randn_like(copies))(scored)


def _principal_components(rows: Tensor, scored: Tensor, count: int, *, whiten: bool) -> Tensor:
    pca = PCA(min(count, rows.shape[1], len(rows) - 1), whiten=whiten, svd_solver="covariance_eigh").fit(rows.numpy())
    return torch.from_numpy(np.ascontiguousarray(pca.transform(scored.numpy())))


_NARROW_WITH_LABELS, _FEWEST_WITH_LABELS = (
    f"{OURS_WITH_LABELS}, width {NARROW}",
    f"{OURS_WITH_LABELS}, width classes - 1",
)
_NARROW_PAIR = {
    _NARROW_WITH_LABELS: Method(partial(ours, with_labels=True, width=NARROW)),
    f"shrinkage LDA, width {NARROW}": Method(partial(shrinkage_lda, width=NARROW), rival=_NARROW_WITH_LABELS),
}
_AMONG_FITTED = {
    NOTHING: Method(nothing),
    OURS: Method(ours),
    OURS_WITH_LABELS: Method(partial(ours, with_labels=True)),
    "shrinkage LDA": Method(partial(shrinkage_lda, kept=(_ALL,)), rival=OURS_WITH_LABELS),
    **_NARROW_PAIR,
    _FEWEST_WITH_LABELS: Method(ours_on_the_classes_directions),
    "shrinkage LDA, width classes - 1": Method(partial(shrinkage_lda, kept=(_CLASSES,)), rival=_FEWEST_WITH_LABELS),
}
METHODS = {
    NOTHING: Method(nothing),
    OURS: Method(ours),
    "SimpleShot": Method(simple_shot, rival=OURS),
    "PCA whitening": Method(pca_whitening, rival=OURS),
    "BERT-whitening": Method(bert_whitening, rival=OURS),
    "quantile transform": Method(quantile_transform, rival=OURS),
    OURS_WITH_LABELS: Method(partial(ours, with_labels=True)),
    "shrinkage LDA": Method(shrinkage_lda, rival=OURS_WITH_LABELS),
    f"{OURS}, width {NARROW}": Method(partial(ours, width=NARROW)),
    f"PCA, width {NARROW}": Method(narrow_pca, rival=f"{OURS}, width {NARROW}"),
    f"{OURS}, fitted on the scored rows": Method(ours_on_the_scored_rows),
    f"{OURS}, fitted on {_FEW_ROWS} rows": Method(ours_on_few_rows),
    f"{OURS}, fitted on near-duplicates": Method(ours_on_near_duplicates),
    "root and ridge whitening": Method(root_and_ridge, rival=OURS),
    **_NARROW_PAIR,
    **{
        name + AMONG_FITTED: replace(method, rival=method.rival and method.rival + AMONG_FITTED, among_fitted=True)
        for name, method in _AMONG_FITTED.items()
    },
    "ablation without labels": Method(ablations.without_labels, ablates=True),
    "ablation with labels": Method(ablations.with_labels, ablates=True),
    "ablation with two coarse labels": Method(ablations.with_coarse_labels, ablates=True),
    "ablation with labels" + AMONG_FITTED: Method(ablations.with_labels, among_fitted=True, ablates=True),
    f"ablation on {_FEW_ROWS} rows{AMONG_FITTED}": Method(ablations.on_few_rows, among_fitted=True, ablates=True),
}
