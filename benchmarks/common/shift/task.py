"""What a method is given: a trained classifier, its source, and one draw from a target."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from common.harness import Run
from common.shift.batch_norms import restate_for_source
from common.shift.cases import Draw
from common.shift.domains import Domain
from common.shift.models import Network, early_maps, source_model
from common.shift.settings import Settings

_STATISTICS_IMAGES = 256


class Source:
    """A source domain and its classifier. The layers below the head are loaded only for the methods that use them."""

    def __init__(self, run: Run[Settings], domain: Domain, domains: Sequence[Domain]) -> None:
        self.run, self.domain, self._domains = run, domain, domains
        self._trained = source_model(run, domain, domains)
        self.features = {name: rows.to(run.device) for name, rows in self._trained["features"].items()}
        classes, width = self._trained["head"]["weight"].shape
        self.head = nn.Linear(width, classes, device=run.device).requires_grad_(False)
        self.head.load_state_dict(self._trained["head"])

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
    draw: Draw

    @property
    def device(self) -> torch.device:
        return self.source.run.device

    def parts(self, of_target: Tensor) -> tuple[Tensor, Tensor]:
        """The rows to adapt on, and the fresh ones."""
        return of_target[self.draw.adapted], of_target[self.draw.fresh]

    def features(self) -> tuple[Tensor, Tensor, Tensor]:
        """Of the source, of the rows to adapt on, and of the fresh rows."""
        found = self.source.features
        return self.source.training_rows(found), *self.parts(found[self.target.name])

    def own_network(self) -> Network:
        return copy.deepcopy(self.source.network)


Method = Callable[[Task], Sequence[Tensor]]
"""Gives the logits of the rows that it adapted on, and of the fresh rows."""
