"""The Uniformizer's linear map, which makes the differences between like rows equally large in every direction.

Like rows are classmates where there are labels, and neighbours otherwise. For n centred rows of width d:

    T = the covariance of the rows
    N = half the covariance of the differences between each row and its k nearest neighbours, all scaled to one length
    W, B = the covariances within and between the C classes of several rows
    L(T) = the Ledoit-Wolf shrinkage: the fraction of T's squared distance from a multiple of I that is sampling noise
    τ = (1 - L(W)⁴) (the rows in those classes - C) / n          the trust in the labels, which is 0 unless C > 1
    ε = e / √C                                                   the signal that every direction is granted

    noise = (1 - τ) N + τ W                                                                              (1)
    λ = tr(noise) (max(1, c (tr N / tr T)²) / d + 1 / n) (a + b / C)^τ / (1 - L(T))^(1 - τ)              (2)
    t, V = the eigenvalues and eigenvectors of T + τ (1 - ε) (B - T), once noise + λI is whitened        (3)
    matrix = (noise + λI)^(-1/2) V diag((1 + t)^(s (1 - τ)) ((t + ε) / (t + κ))^(τ / 2))                 (4)

docs/results/transfer.md shows what is lost without each constant. L follows Ledoit and Wolf (2004).
"""

import torch
from torch import Tensor

from uniform_prior._support.labels import NO_LABEL
from uniform_prior.transfer.neighbours import between_neighbours

_NEIGHBOURS = 5  # k
_RIDGE = 8.0  # c. The further apart neighbours lie, the more their differences are those between classes
_LABELLED_RIDGE, _FEW_CLASSES = 0.2, 2.0  # a and b. Few classes may each hold finer ones, which must not be shrunk away
_STRETCH = 0.1  # s
_LEAST_SIGNAL = 0.3  # e. The fewer the fitted classes, the more new ones need the directions in which those are alike
_FULL_SIGNAL = 0.4  # κ
_FEW_DIMENSIONS = 3.0
_MOST_SHRINKAGE = 0.999  # keeps λ finite
_LEAST_SHARE = 0.01  # of the mean, which gives a row of zeros a direction


def fit_whitening(points: Tensor, labels: Tensor | None, width: int | None) -> tuple[Tensor, Tensor]:
    """The centre and the matrix, for distinct points of unit length."""
    mean = points.mean(0)
    centred = points - mean
    matrix = _whitening_matrix(centred, labels, width)
    return mean * _share_to_subtract(mean, centred, matrix), matrix


def _share_to_subtract(mean: Tensor, centred: Tensor, matrix: Tensor) -> Tensor:
    """All of the mean, except in few dimensions: some class then lies at it, and unit length would scatter that one."""
    rows = centred @ matrix
    distance = _FEW_DIMENSIONS / dimensions_of(rows) * rows.norm() / len(rows) ** 0.5  # from the origin to the mean
    return (1 - distance / (mean @ matrix).norm()).clamp(min=_LEAST_SHARE)


def dimensions_of(centred: Tensor) -> Tensor:
    """About how many directions hold the variance: the participation ratio."""
    products = centred @ centred.T if len(centred) < centred.shape[1] else centred.T @ centred
    return products.trace().square() / products.square().sum()


def _whitening_matrix(centred: Tensor, labels: Tensor | None, width: int | None) -> Tensor:
    columns = centred.shape[1]
    if len(centred) >= columns:
        return _matrix(centred, labels, width, columns=columns)
    # Nothing varies outside the rows' span, so the work stays inside it.
    basis = torch.linalg.qr(centred.T.cpu()).Q.to(centred.device)
    inside = _matrix(centred @ basis, labels, width, columns=columns)
    if width is not None:
        return basis @ inside
    inside.diagonal().sub_(1)
    matrix = basis @ inside @ basis.T
    matrix.diagonal().add_(1)
    return matrix


def _matrix(centred: Tensor, labels: Tensor | None, width: int | None, *, columns: int) -> Tensor:
    def whitening_of(noise: Tensor, ridge: Tensor | float, scale: float = 1) -> tuple[Tensor, Tensor]:
        """Eq. 2. It gives (I + noise / λ)^(-1/2), which leaves directions without noise as they are, and λ."""
        variances, directions = spectrum(noise)
        level = variances.sum() * (ridge / columns + 1 / len(centred)) * scale
        return directions * (1 + variances / level).rsqrt() @ directions.T, level

    signal = centred.T @ centred / len(centred)
    # Neighbours are found twice, since those of whitened rows are more often of the same class.
    noise = between_neighbours(centred, _NEIGHBOURS, evenly=True)
    noise = between_neighbours(centred, _NEIGHBOURS, searched=centred @ whitening_of(noise, 1)[0], evenly=True)
    shrinkage = _shrinkage(centred, signal, len(centred), columns)
    ridge, trust, count = (_RIDGE * (noise.trace() / signal.trace()) ** 2).clamp(min=1), 0.0, 1
    if labels is not None and (classes := _class_covariances(centred, labels, columns)):
        within, between, trust, count = classes
        noise, signal = noise.lerp(within, trust), signal.lerp(between, trust * (1 - _LEAST_SIGNAL / count**0.5))
    scale = (_LABELLED_RIDGE + _FEW_CLASSES / count) ** trust / (1 - shrinkage) ** (1 - trust)
    whitening, level = whitening_of(noise, ridge, scale)
    ratios, directions = spectrum(whitening @ signal @ whitening / level)
    matrix = whitening @ directions * _weights(ratios, trust, count)
    return matrix @ directions.T if width is None else matrix[:, -width:].flip(1)


def _shrinkage(deviations: Tensor, covariance: Tensor, freedom: int, columns: int) -> float:
    """L. It nears 1 for isotropic features, where the fit would only learn what the sample happens to hold."""
    square = covariance.square().sum()
    by_chance = (deviations.square().sum(1).square().mean() - square) / freedom
    distance = (square - covariance.trace() ** 2 / columns).clamp(min=1e-37)
    return min(float(by_chance / distance), _MOST_SHRINKAGE)


def _weights(ratios: Tensor, trust: float, classes: int) -> Tensor:
    """Of Eq. 4, scaled to be 1 without signal. With labels they level off, so that no class drowns the others."""
    share_of_signal = (1 + ratios * classes**0.5 / _LEAST_SIGNAL) / (1 + ratios / _FULL_SIGNAL)
    return (1 + ratios) ** (_STRETCH * (1 - trust)) * share_of_signal ** (trust / 2)


def _class_covariances(centred: Tensor, labels: Tensor, columns: int) -> tuple[Tensor, Tensor, float, int] | None:
    """W, B, τ and C, if at least two classes have several rows."""
    _, members, sizes = labels.unique(return_inverse=True, return_counts=True)
    usable = (labels != NO_LABEL) & (sizes[members] > 1)
    _, members, sizes = labels[usable].unique(return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return None
    rows, members, freedom = centred[usable.to(centred.device)], members.to(centred.device), len(members) - len(sizes)
    means = (rows.new_zeros(len(sizes), rows.shape[1]).index_add_(0, members, rows) / sizes.to(rows)[:, None])[members]
    residuals = rows - means
    scatter = residuals.T @ residuals
    # If classmates differ alike in all directions, nothing suggests that new classes lie where the labelled ones do.
    trust = (1 - _shrinkage(residuals, scatter / len(rows), freedom, columns) ** 4) * freedom / len(centred)
    return scatter / freedom, means.T @ means / len(rows), trust, len(sizes)


def spectrum(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """In rising order. On the CPU, since not every device has eigh."""
    variances, directions = torch.linalg.eigh(covariance.cpu())
    return variances.clamp(min=0).to(covariance.device), directions.to(covariance.device)
