"""The paper's random search (Table 4)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from uniform_prior.tasks.strategies.base import Request, Strategy, Task


@dataclass(frozen=True)
class RandomLabels(Strategy):
    """Every task draws its labels anew, whatever the images show."""

    def propose(self, request: Request, generators: Sequence[torch.Generator]) -> list[Task]:
        return [self._task(request, generator) for generator in generators]

    def _task(self, request: Request, generator: torch.Generator) -> Task:
        labels = request.even_labels()
        if request.per_class is None:
            labels.random_(request.ways, generator=generator)
        return Task(request.source.draw(len(labels), generator), labels)
