"""The Uniformizer's equations as they stand in whitening.py, with every constant open to change.

The tests hold the library to it, and the ablation changes its constants. It neither samples rows nor drops copies.
"""

from dataclasses import dataclass

import torch
from sklearn.covariance import ledoit_wolf_shrinkage
from torch import Tensor
from torch.nn.functional import normalize


@dataclass(frozen=True)
class Constants:
    long_tail: float = 0.5
    collapsed: float = 10
    compression: float = 2.0
    neighbours: int = 5  # k
    searches: int = 2
    even_lengths: bool = True
    most_shrinkage: float = 0.999  # of L
    ridge: float = 8.0  # c
    least_ridge: float = 1.0
    sampling_ridge: float = 1.0
    stretch: float = 0.1  # s
    labelled_ridge: float = 0.2  # a
    few_classes: float = 2.0  # b
    least_signal: float = 0.3  # e
    full_signal: float = 0.4  # κ
    few_dimensions: float = 3.0


def dimensions(covariance: Tensor) -> Tensor:
    return covariance.trace() ** 2 / covariance.square().sum()


def uniformized(
    rows: Tensor, labels: Tensor | None, scored: Tensor, the: Constants, width: int | None = None
) -> Tensor:
    """Fits on `rows`, and maps `scored`. A label of -1 is none."""
    n, d = rows.shape
    rows, scored = normalize(rows), normalize(scored)
    deviations = rows - rows.mean(0)
    variances = deviations.square().mean(0)
    skewness = (deviations.pow(3).mean(0) / variances**1.5).nan_to_num()
    if (skewness * variances).sum() / variances.sum() > the.long_tail and dimensions(rows.T.cov()) > the.collapsed:
        rows, scored = (normalize(x / (1 + the.compression * d**0.5 * x.abs()).sqrt()) for x in (rows, scored))
    mean = rows.mean(0)
    rows = rows - mean
    total = rows.T @ rows / n

    def whitening_of(noise: Tensor, ridge: float, scale: float = 1) -> Tensor:
        values, vectors = torch.linalg.eigh(noise)
        return vectors / (values + noise.trace() * (ridge / d + the.sampling_ridge / n) * scale).sqrt()

    def shrinkage(deviations: Tensor, freedom: int) -> float:
        return min(float(ledoit_wolf_shrinkage(deviations.numpy())) * len(deviations) / freedom, the.most_shrinkage)

    noise = total
    for search in range(the.searches):
        searched = normalize(rows @ whitening_of(noise, 1) if search else rows)
        nearest = (searched @ searched.T).fill_diagonal_(-torch.inf).topk(the.neighbours).indices
        differences = (rows[:, None] - rows[nearest]).flatten(0, 1)
        if the.even_lengths:
            differences = normalize(differences) * differences.square().sum(1).mean().sqrt()
        noise = differences.T @ differences / (2 * len(differences))
    ridge = max(the.least_ridge, the.ridge * float(noise.trace() / total.trace()) ** 2)

    classes = [] if labels is None else [rows[labels == label] for label in labels.unique() if label != -1]
    classes = [members for members in classes if len(members) > 1]
    signal, trust, scale, least = total, 0.0, 1.0, the.least_signal / max(len(classes), 1) ** 0.5
    if len(classes) > 1:
        means = torch.cat([members.mean(0).expand_as(members) for members in classes])
        residuals, freedom = torch.cat(classes) - means, len(means) - len(classes)
        trust = (1 - shrinkage(residuals, freedom) ** 4) * freedom / n
        noise = (1 - trust) * noise + trust * residuals.T @ residuals / freedom
        signal = total + trust * (1 - least) * (means.T @ means / len(means) - total)
        scale = (the.labelled_ridge + the.few_classes / len(classes)) ** trust

    whitening = whitening_of(noise, ridge, scale / (1 - shrinkage(rows, n)) ** (1 - trust))
    t, directions = torch.linalg.eigh(whitening.T @ signal @ whitening)
    weights = (1 + t) ** (the.stretch * (1 - trust)) * ((t + least) / (t + the.full_signal)) ** (trust / 2)
    matrix = (whitening @ directions * weights)[:, -(width or d) :]

    covariance = matrix.T @ total @ matrix
    share = 1 - the.few_dimensions / dimensions(covariance) * covariance.trace().sqrt() / (mean @ matrix).norm()
    return normalize((scored - share.clamp(min=0.01) * mean) @ matrix)
