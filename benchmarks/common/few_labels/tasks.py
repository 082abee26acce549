"""The tasks that are drawn from a case: which rows are labelled, which are unlabelled, and which are scored.

The cases are those of transfer.py, and the same ones are held out of all tuning. `cells.py` adds two.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

SHOTS = (1, 2, 4, 8, 16)
AWKWARD_SHOTS = 2
MOST_CLASSES = 50  # drawn afresh for each seed

UNBALANCED_ROWS = "unlabelled rows unbalanced 20:1"
OTHER_CLASSES = "unlabelled rows half of other classes"
ONLY_OTHER_CLASSES = "unlabelled rows all of other classes"
FEW_ROWS = "20 unlabelled rows"
COPIES = "50 unlabelled rows, each 10 times"
UNBALANCED_LABELS = "1 to 8 labels a class"
AWKWARD = (UNBALANCED_ROWS, OTHER_CLASSES, ONLY_OTHER_CLASSES, FEW_ROWS, COPIES, UNBALANCED_LABELS)


@dataclass(frozen=True)
class Task:
    """Row numbers. The scored rows are balanced, and no method sees them while it fits."""

    labelled: Tensor
    unlabelled: Tensor
    scored: Tensor


def draw_tasks(labels: Tensor, seed: int) -> dict[int | str, Task]:
    """By the number of labels a class, or by the name of an awkward task. A third of each class is scored."""
    generator = torch.Generator().manual_seed(seed)

    def shuffled(rows: Tensor) -> Tensor:
        return rows[torch.randperm(len(rows), generator=generator)]

    members = [shuffled(torch.where(labels == label)[0]) for label in shuffled(labels.unique())[:MOST_CLASSES]]
    scored, pools = [rows[: len(rows) // 3] for rows in members], [rows[len(rows) // 3 :] for rows in members]

    def task(shots: list[int]) -> Task:
        """Of the first `len(shots)` classes."""
        labelled, unlabelled = zip(*((pool[:n], pool[n:]) for pool, n in zip(pools, shots, strict=False)), strict=True)
        return Task(torch.cat(labelled), shuffled(torch.cat(unlabelled)), torch.cat(scored[: len(shots)]))

    count, smallest = len(pools), min(map(len, pools))
    tasks: dict[int | str, Task] = {shots: task([shots] * count) for shots in SHOTS if shots < smallest}
    whole, half = task([AWKWARD_SHOTS] * count), task([AWKWARD_SHOTS] * max(count // 2, 2))
    spare = [pool[AWKWARD_SHOTS:] for pool in pools]
    thinned = [rows[: round(len(rows) * 20 ** (-rank / (count - 1)))] for rank, rows in enumerate(spare)]
    return tasks | {
        UNBALANCED_ROWS: Task(whole.labelled, torch.cat(thinned), whole.scored),
        OTHER_CLASSES: Task(half.labelled, whole.unlabelled, half.scored),
        ONLY_OTHER_CLASSES: Task(half.labelled, torch.cat(spare[max(count // 2, 2) :]), half.scored),
        FEW_ROWS: Task(whole.labelled, whole.unlabelled[:20], whole.scored),
        COPIES: Task(whole.labelled, whole.unlabelled[:50].repeat(10), whole.scored),
        UNBALANCED_LABELS: task([2 ** (rank % 4) for rank in range(count)]),
    }
