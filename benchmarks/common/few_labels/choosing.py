"""Spending a budget of labels on rows whose classes are not known beforehand."""

from collections.abc import Callable

import torch
from torch import Tensor

from common.few_labels.methods import OURS
from common.few_labels.scores import ACCURACY, key
from common.few_labels.tasks import Task
from uniform_prior import FewShotClassifier, rows_to_label

BUDGETS = {f"{share} times as many labels as classes": share for share in (2, 4)}
RANDOM, CHOSEN = f"{OURS} on random rows", f"{OURS} on rows_to_label"
CHOOSERS: dict[str, Callable[[Tensor, int], list[int]]] = {
    RANDOM: lambda rows, count: torch.randperm(len(rows))[:count].tolist(),
    CHOSEN: rows_to_label,
}


def scores_by_budget(chooser: str, rows: Tensor, labels: Tensor, task: Task) -> dict[str, float]:
    """A class that got no label is never predicted, so all its rows count as wrong."""
    pool, classes = torch.cat([task.labelled, task.unlabelled]).sort().values, len(labels[task.scored].unique())
    order = pool[CHOOSERS[chooser](rows[pool], min(max(BUDGETS.values()) * classes, len(pool)))]
    found = {}
    for budget, share in BUDGETS.items():
        asked = order[: share * classes]
        answers = FewShotClassifier().fit(rows[asked], labels[asked], rows[pool]).predict(rows[task.scored])
        found[key(ACCURACY, budget)] = 100 * float((answers == labels[task.scored]).float().mean())
    return found
