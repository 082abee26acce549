"""The base class of strategies, and what they return."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uniform_prior._support.global_random import seeded_globals
from uniform_prior._support.randomness import seed_beside
from uniform_prior.tasks.strategies.request import Request


@dataclass(frozen=True)
class Task:
    """What a strategy returns: images, with a label for each.

    The sampler then splits it into a support set and queries.

    Args:
        images: One tensor, (images, ...).
        labels: One integer per image, from 0 to `ways - 1`.
        value: The weight that `Reptile` gives this task. It must be above 0.

    Examples:
        >>> import torch
        >>> from uniform_prior.tasks import DivergentTaskSampler, Strategy, Task
        >>> class Weighted(Strategy):
        ...     def propose(self, request, generator):
        ...         labels = request.even_labels()
        ...         return Task(request.draw(len(labels), generator), labels, value=0.5)
        >>> task = DivergentTaskSampler(torch.rand(50, 1, 8, 8), None, strategy=Weighted())[0]
        >>> len(task["train"]), len(task["test"]), task["value"][0]
        (5, 25, tensor(0.5000))
    """

    images: Tensor
    labels: Tensor
    value: float = 1.0


@dataclass(frozen=True)
class Rejection:
    """What a strategy returns when an attempt gave no task.

    The sampler tries up to the strategy's `attempts` times. If all fail, its error gives the commonest rejection.

    Args:
        reason: What went wrong, as a clause in lower case.
        remedy: What the user can do about it, as a sentence.

    Examples:
        >>> import torch
        >>> from uniform_prior.tasks import DivergentTaskSampler, Rejection, Strategy
        >>> class Picky(Strategy):
        ...     attempts = 3
        ...     def propose(self, request, generator):
        ...         return Rejection("the images were blank", "Check the transform.")
        >>> try:
        ...     DivergentTaskSampler(torch.zeros(50, 1, 8, 8), None, strategy=Picky())[0]
        ... except RuntimeError as error:
        ...     print(error)
        Picky found no task in 3 attempts. In 3 of them the images were blank. Check the transform.
    """

    reason: str
    remedy: str


class Strategy(ABC):
    """The base class for ways to give unlabelled images their labels. Derive from it and write `propose`.

    It holds settings only, so one object may serve many samplers.

    Attributes:
        reads_model: Whether tasks depend on the live model, which a loader's worker does not have.
        attempts: How often the sampler asks for one task before it gives up.

    Examples:
        >>> import torch
        >>> from uniform_prior.tasks import DivergentTaskSampler, Strategy, Task
        >>> class ByBrightness(Strategy):
        ...     def propose(self, request, generator):
        ...         labels = request.even_labels().sort().values
        ...         images = request.draw(len(labels), generator)
        ...         return Task(images[images.flatten(1).mean(1).argsort()], labels)
        >>> tasks = DivergentTaskSampler(torch.rand(50, 1, 8, 8), None, ways=3, strategy=ByBrightness())
        >>> images, labels = tasks[0]["train"][:]
        >>> labels[images.flatten(1).mean(1).argsort()]  # from dark to bright
        tensor([0, 1, 2])
    """

    reads_model = False
    attempts = 1

    @abstractmethod
    def propose(self, request: Request, generator: torch.Generator) -> Task | Rejection:
        """One attempt at one task. `generator` is that task's own, on the CPU."""

    def propose_batch(self, request: Request, generators: Sequence[torch.Generator]) -> Sequence[Task | Rejection]:
        """One attempt for each generator. The sampler calls this: override it to work on a loader's batch at once."""
        outcomes = []
        for generator in generators:
            with seeded_globals(seed_beside(generator)):  # for torchvision's transforms, which take no generator
                outcomes.append(self.propose(request, generator))
        return outcomes

    def _images_needed(self, request: Request) -> int:
        """The fewest images that the dataset must hold."""
        return len(request.even_labels())

    def _images_remembered(self, request: Request) -> int:
        """The capacity of the request's memory."""
        return 0
