"""The baselines that need only features and the head: T3A, LAME, CORAL and StatA, and plain centring as a control."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from common.shift.network_baselines import entropy

_T3A_SUPPORTS = 100
_LAME_NEIGHBOURS, _LAME_STEPS, _LAME_BATCH = 5, 100, 64
_STATA_NEIGHBOURS, _STATA_ROUNDS, _STATA_SMOOTHINGS = 3, 10, 5


def unchanged(head: nn.Linear, source: Tensor, adapted: Tensor, fresh: Tensor) -> Sequence[Tensor]:
    return head(adapted), head(fresh)


def centring(head: nn.Linear, source: Tensor, adapted: Tensor, fresh: Tensor) -> Sequence[Tensor]:
    return [head(rows - adapted.mean(0) + source.mean(0)) for rows in (adapted, fresh)]


def t3a(head: nn.Linear, source: Tensor, adapted: Tensor, fresh: Tensor) -> Sequence[Tensor]:
    """Iwasawa and Matsuo (2021), as in matsuolab/T3A, with all rows to adapt on as one batch."""
    supports = torch.cat([head.weight, adapted])
    supports = supports[entropy(head(supports)).argsort()]
    labels = head(supports).argmax(1)
    sums = [normalize(supports[labels == label][:_T3A_SUPPORTS]).sum(0) for label in range(head.out_features)]
    return [rows @ normalize(torch.stack(sums)).T for rows in (adapted, fresh)]


def lame(head: nn.Linear, source: Tensor, adapted: Tensor, fresh: Tensor) -> Sequence[Tensor]:
    """Boudiaf et al. (2022), as in fiveai/LAME. It keeps nothing, so it works on the fresh rows anew."""
    return [
        torch.cat([_laplacian_logits(head(b), _neighbours(normalize(b), _LAME_NEIGHBOURS)) for b in batches])
        for batches in (adapted.split(_LAME_BATCH), fresh.split(_LAME_BATCH))
    ]


def _neighbours(rows: Tensor, count: int) -> Tensor:
    """Ones where a column is among a row's nearest."""
    nearest = (rows @ rows.T).topk(min(count + 1, len(rows))).indices[:, 1:]
    return rows.new_zeros(len(rows), len(rows)).scatter_(1, nearest, 1.0)


def _laplacian_logits(logits: Tensor, affinity: Tensor) -> Tensor:
    logits = own = (logits.softmax(1) + 1e-10).log()
    for _ in range(_LAME_STEPS):
        logits, before = own + affinity @ logits.softmax(1), logits
        if torch.allclose(logits, before):
            break
    return logits


def coral(head: nn.Linear, source: Tensor, adapted: Tensor, fresh: Tensor) -> Sequence[Tensor]:
    """Sun et al. (2016), from the target to the source, so that the head needs no new training.

    They add the identity to the covariances of standardized features. Here it is scaled by the mean variance instead.
    """

    ridge = source.var(0).mean()

    def times_power(inputs: Tensor, rows: Tensor, exponent: float) -> Tensor:
        """`inputs @ (covariance + ridge) ** exponent`, through the smaller of the two Gram matrices of `rows`."""
        rows = (rows - rows.mean(0)) / (len(rows) - 1) ** 0.5
        wide = len(rows) < rows.shape[1]
        values, vectors = torch.linalg.eigh(rows @ rows.T if wide else rows.T @ rows)
        vectors = normalize(rows.T @ vectors, dim=0) if wide else vectors
        return (
            inputs * ridge**exponent + inputs @ vectors * ((values + ridge) ** exponent - ridge**exponent) @ vectors.T
        )

    weight = times_power(times_power(head.weight, source, 0.5), adapted, -0.5)
    return [(rows - adapted.mean(0)) @ weight.T + head(source.mean(0)) for rows in (adapted, fresh)]


def stata(
    head: nn.Linear,
    source: Tensor,
    adapted: Tensor,
    fresh: Tensor,
    *,
    anchors: str = "weights",
    centred: bool = False,
    alpha: float = 1.0,
    temperature: float = 50.0,
) -> Sequence[Tensor]:
    """Zanella et al. (2025). The source's class means or the head's weights stand in for CLIP's text embeddings.

    The defaults are the best of `domain_shift.py --search`. It keeps nothing, so the fresh rows join the others anew.
    """
    origin = source.mean(0) * centred
    sums = one_hot(head(source).argmax(1), head.out_features).to(source).T @ normalize(source - origin)
    starts = normalize(sums if anchors == "means" else head.weight)
    first, both = (
        _anchored_mixture(normalize(rows - origin), head(rows).log_softmax(1), starts, alpha, temperature)
        for rows in (adapted, torch.cat([adapted, fresh]))
    )
    return first, both[len(adapted) :]


def _anchored_mixture(rows: Tensor, prior: Tensor, anchors: Tensor, alpha: float, temperature: float) -> Tensor:
    """Diagonal Gaussians times the head's probabilities. A class of n rows moves n / (n + alpha) from its anchor."""
    graph = _neighbours(rows, _STATA_NEIGHBOURS) * (rows @ rows.T)
    graph = ((graph + graph.T) / (2 * _STATA_NEIGHBOURS)).to_sparse()
    squares, members = rows.square(), prior.exp()

    def scatter(centres: Tensor) -> Tensor:
        """For each class and feature, the sum of its members' squared distances from its centre."""
        return members.T @ squares - 2 * centres * (members.T @ rows) + members.sum(0)[:, None] * centres.square()

    start = scatter(anchors).sum(0) / len(rows)
    means, variances = anchors, start.expand_as(anchors)
    for _ in range(_STATA_ROUNDS + 1):
        precision = 1 / variances.clamp(min=1e-4 * float(start.mean()))  # unlike CLIP's, a feature may be constant
        constant = (precision * means.square() - precision.log()).sum(1)
        density = rows @ (precision * means).T - (squares @ precision.T + constant) / 2
        for _ in range(_STATA_SMOOTHINGS):
            logits = prior + density / temperature + graph @ members
            members = logits.softmax(1)
        counts = logits.argmax(1).bincount(minlength=len(anchors))[:, None]
        moved = counts / (counts + alpha)
        means = normalize(moved * normalize(members.T @ rows) + (1 - moved) * anchors)
        own = scatter(means) / members.sum(0)[:, None].clamp(min=1e-12)
        variances = moved * own + (1 - moved) * (start + (means - anchors).square())
    return logits
