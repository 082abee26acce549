"""The paper's fixed random labels (section 4.4)."""

from dataclasses import dataclass

import torch

from uniform_prior._support.seeds import derive_seed
from uniform_prior.tasks.strategies.base import Rejection, Strategy, Task
from uniform_prior.tasks.strategies.request import Request

_CANDIDATES_PER_IMAGE = 30  # so many that only a dataset with too few images of a label leaves a class short


@dataclass(frozen=True)
class FixedRandomLabels(Strategy):
    """A control strategy in which each image keeps one random label, in every task and epoch and on every rank.

    The labels follow from the sampler's seed. It needs no model.

    Examples:
        >>> import torch
        >>> from uniform_prior.tasks import DivergentTaskSampler, FixedRandomLabels
        >>> images = torch.arange(40.0).view(40, 1, 1, 1)  # each image shows its own number
        >>> tasks = DivergentTaskSampler(images, None, ways=2, shots=5, test_shots=0, strategy=FixedRandomLabels())
        >>> seen = {(int(image), int(label)) for i in range(50) for image, label in tasks[i]["train"]}
        >>> len(seen)  # over 50 tasks, each of the 40 images had one label
        40
    """

    def propose(self, request: Request, generator: torch.Generator) -> Task | Rejection:
        size = len(request.even_labels())
        room = [request.per_class or size] * request.ways
        labels: dict[int, int] = {}
        for position in request.choose(min(request.dataset_size, _CANDIDATES_PER_IMAGE * size), generator):
            label = derive_seed(request.seed, "label", position) % request.ways
            if room[label]:
                room[label] -= 1
                labels[position] = label
            if len(labels) == size:
                return Task(request.read(list(labels), generator), torch.tensor(list(labels.values()), device="cpu"))
        return Rejection(f"a fixed label has fewer than {request.per_class} images", "Use more images or fewer shots.")
