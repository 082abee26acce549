"""The baselines that get a few labels of the target, and the ways to choose those rows.

Their defaults are the best of `domain_shift.py --search`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from common.shift.models import linear, logistic_regression
from common.shift.task import Task

_NEIGHBOURS, _SMALL_CLUSTER = 20, 5
_TUNING_STEPS = 30


def random_rows(rows: Tensor, count: int) -> Sequence[int]:
    """A draw's rows are in random order already."""
    return range(count)


def typiclust(rows: Tensor, count: int) -> Sequence[int]:
    """Hacohen et al. (2022): the densest row of each k-means cluster, largest cluster first, and round again."""
    from sklearn.cluster import KMeans  # slow to import

    rows = normalize(rows).cpu()
    clusters = torch.from_numpy(KMeans(count, n_init=1, random_state=0).fit_predict(rows.numpy()))
    sizes = clusters.bincount()
    order = sizes.argsort(descending=True, stable=True)
    large = order[sizes[order] > _SMALL_CLUSTER]
    if sizes[large].sum() >= count:  # the authors never meet so few rows that this fails
        order = large
    chosen: list[int] = []
    while len(chosen) < count:
        for cluster in order[: count - len(chosen)]:
            if len(members := torch.where(clusters == cluster)[0]):
                distances = torch.cdist(rows[members], rows[members]).square()
                nearest = distances.topk(min(_NEIGHBOURS, len(members) // 2) + 1, largest=False).values
                chosen.append(int(members[nearest.sum(1).argmin()]))
                clusters[chosen[-1]] = -1
    return chosen


def tune_head(task: Task, *, lr: float = 1.0, centre: str = "target") -> Sequence[Tensor]:
    """Gradient descent on the labelled rows, starting from the old head."""
    _, *parts = task.features()
    standard = _standardized(task, centre)[1:]
    rows, labels = list(task.labels), torch.tensor(list(task.labels.values()), dtype=torch.long, device=task.device)
    change = nn.Linear(task.head.in_features, task.head.out_features, device=task.device)
    for parameter in change.parameters():
        nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(change.parameters(), lr, momentum=0.9)
    old, inputs = task.head(parts[0][rows]), standard[0][rows]
    for _ in range(_TUNING_STEPS):
        optimizer.zero_grad()
        cross_entropy(old + change(inputs), labels).backward()
        optimizer.step()
    return [task.head(part) + change(scaled).detach() for part, scaled in zip(parts, standard, strict=True)]


def refit(task: Task, *, strength: float = 10.0, weight: float = 1000.0) -> Sequence[Tensor]:
    """Logistic regression with C = `strength`, on the source and on the labelled rows, which count `weight` times."""
    source, *parts = _standardized(task, "source")
    labels = torch.cat([task.source_labels, torch.tensor(list(task.labels.values()), dtype=torch.long)])
    weights = [1.0] * len(source) + [weight] * len(task.labels)
    fitted = logistic_regression(torch.cat([source, parts[0][list(task.labels)]]), labels, strength, weights)
    return [linear(fitted, task.device)(part) for part in parts]


def _standardized(task: Task, centre: str) -> list[Tensor]:
    """Centred on one domain, where the rows have unit length on average, so that one setting suits every model."""
    parts = task.features()
    reference = parts[("source", "target").index(centre)]
    return [(part - reference.mean(0)) / reference.var(0).sum().sqrt() for part in parts]
