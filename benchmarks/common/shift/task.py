"""What a method is given: a trained classifier, its source, and one draw from a target."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from common.harness import Run
from common.shift.batch_norms import restate_for_source
from common.shift.cases import Draw, draw, hide_classes
from common.shift.domains import Domain
from common.shift.models import Network, early_maps, linear, logistic_regression, model_key, source_model
from common.shift.settings import UNKNOWN, Settings

_STATISTICS_IMAGES = 256


class Source:
    """A source domain and its classifier. The layers below the head are loaded only for the methods that use them."""

    def __init__(self, run: Run[Settings], domain: Domain, domains: Sequence[Domain]) -> None:
        self.run, self.domain, self._domains = run, domain, domains
        self._trained = source_model(run, domain, domains)
        self.features = {name: rows.to(run.device) for name, rows in self._trained["features"].items()}
        self.head = linear(self._trained["head"], run.device)

    @cached_property
    def network(self) -> Network:
        network = Network(self.run, self.head.out_features)
        network.head = self.head
        if self._trained["late"] is not None:
            network.late.load_state_dict(self._trained["late"])
        chosen = torch.randperm(self.domain.training, generator=torch.Generator().manual_seed(0))[:_STATISTICS_IMAGES]
        restate_for_source(network, self.domain.inputs[chosen].to(self.run.device))
        return network

    @cached_property
    def maps(self) -> dict[str, Tensor]:
        return early_maps(self.run, self.network, self._domains)

    def training_rows(self, by_domain: dict[str, Tensor]) -> Tensor:
        return by_domain[self.domain.name][: self.domain.training]


@dataclass(frozen=True)
class Task:
    source: Source
    target: Domain
    mix: str
    draw: Draw
    head: nn.Linear
    source_rows: Tensor
    source_labels: Tensor
    answers: Tensor  # of all the target's rows, with -1 for a class that the head never saw
    labels: Mapping[int, int] = field(default_factory=dict)  # that the method got, by row adapted on

    @property
    def device(self) -> torch.device:
        return self.source.run.device

    def parts(self, of_target: Tensor) -> tuple[Tensor, Tensor]:
        """The rows to adapt on, and the fresh ones."""
        return of_target[self.draw.adapted], of_target[self.draw.fresh]

    def features(self) -> tuple[Tensor, Tensor, Tensor]:
        """Of the source, of the rows to adapt on, and of the fresh rows."""
        return self.source_rows, *self.parts(self.source.features[self.target.name])

    def own_network(self) -> Network:
        return copy.deepcopy(self.source.network)


Method = Callable[..., Sequence[Tensor]]
"""Takes a task and its own options. Gives the logits of the rows that it adapted on, and of the fresh rows."""


def task_of(source: Source, target: Domain, mix: str) -> Task:
    """The unknown mix has a head of its own, which is fitted without some of the classes."""
    run, domain, head = source.run, source.domain, source.head
    first = target.training * (target is domain)
    drawn = draw(target.labels, mix, seed=run.seed, pair=f"{domain.name}→{target.name}", first=first)
    rows, labels, answers = source.training_rows(source.features), domain.labels[: domain.training], target.labels
    if mix == UNKNOWN:
        renamed = hide_classes(head.out_features, seed=run.seed, source=domain.name)
        known = renamed[labels] >= 0
        rows, labels, answers = rows[known], renamed[labels[known]], renamed[answers]
        key = [*model_key(run.settings, domain), renamed.tolist()]
        head = linear(run.cached(key, lambda _: logistic_regression(rows, labels)), run.device)
    return Task(source, target, mix, drawn, head, rows, labels, answers)
