"""The paper's random search (Table 4)."""

from dataclasses import dataclass

import torch

from uniform_prior.tasks.strategies.base import Strategy, Task
from uniform_prior.tasks.strategies.request import Request


@dataclass(frozen=True)
class RandomLabels(Strategy):
    """A control strategy that labels each task's images at random, whatever they show.

    It needs no model and costs almost nothing. Use it to check whether `DivergentSearch` is worth its time.

    Examples:
        >>> import torch
        >>> from uniform_prior.tasks import DivergentTaskSampler, RandomLabels
        >>> images = torch.arange(10.0).view(10, 1, 1, 1)  # each image shows its own number
        >>> tasks = DivergentTaskSampler(images, None, ways=2, shots=5, test_shots=0, strategy=RandomLabels())
        >>> seen = {(int(image), int(label)) for i in range(50) for image, label in tasks[i]["train"]}
        >>> len(seen)  # over 50 tasks, each of the 10 images had both labels
        20
    """

    def propose(self, request: Request, generator: torch.Generator) -> Task:
        labels = request.even_labels()
        if request.per_class is None:
            labels.random_(request.ways, generator=generator)
        return Task(request.draw(len(labels), generator), labels)
