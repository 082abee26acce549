"""The runs that a command asks for, and what makes two runs the same."""

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from common.harness.definition import Cell, Description, Options
from common.harness.storage import digest

_ADDED = "added"


@dataclass(frozen=True)
class Job:
    benchmark: Description
    options: Options
    cell: Cell
    variant: str
    seed: int
    position: tuple[int, int]  # of the cell and the variant in the tables

    @property
    def label(self) -> str:
        return f"{self.cell.name}: {self.variant}"

    @property
    def settings(self) -> Any:
        return dataclasses.replace(self.cell.settings, **self.cell.variants[self.variant])

    @cached_property
    def data(self) -> list[dict[str, str]]:
        return [{"label": data.label, "fingerprint": data.fingerprint} for data in self.cell.data]

    @property
    def context(self) -> list[Any]:
        """Devices draw different random numbers, so a CPU run never pairs with, or resumes as, a GPU run."""
        return [self.benchmark.name, self.benchmark.revision, self.options.scale, self.options.device.type]

    @cached_property
    def setup(self) -> str:
        """Shared by the runs that may be compared."""
        return digest([self.context, self.cell.name, self.data, plain(self.cell.settings)])

    @cached_property
    def id(self) -> str:
        return digest([self.setup, self.variant, plain(self.settings), self.seed])


def plan(benchmark: Description, cells: Sequence[Cell], options: Options) -> list[Job]:
    """List the runs seed by seed, so that an interrupted benchmark leaves complete pairs."""
    if not cells:
        raise ValueError("No experiment has its data. The messages above say what to fetch and where to put it.")
    names = [cell.name for cell in cells]
    if len(set(names)) < len(names):
        raise ValueError(f"Cells need names of their own, but they are {names}.")
    chosen = [(cell, variant) for cell in cells for variant in _chosen_variants(cell, options.only)]
    labels = [f"{cell.name}: {variant}" for cell in cells for variant in cell.variants]
    if unmatched := [text for text in options.only if not any(matches(label, [text]) for label in labels)]:
        listing = "\n  ".join(labels)
        raise ValueError(f"--only {' '.join(unmatched)} matches nothing. The {options.scale} scale has:\n  {listing}")
    return [
        Job(benchmark, options, cell, variant, seed, (names.index(cell.name), list(cell.variants).index(variant)))
        for seed in range(options.seeds)
        for cell, variant in chosen
    ]


def matches(label: str, texts: Sequence[str]) -> bool:
    return not texts or any(text.replace("->", "→").casefold() in label.casefold() for text in texts)


def _chosen_variants(cell: Cell, texts: Sequence[str]) -> list[str]:
    matching = [variant for variant in cell.variants if matches(f"{cell.name}: {variant}", texts)]
    wanted = {*matching, *map(cell.baseline_of, matching)}
    return [variant for variant in cell.variants if variant in wanted]


def added_setting(default: Any) -> Any:
    """A field for settings that already have results. At its default it is not recorded, so those stay valid."""
    return dataclasses.field(default=default, metadata={_ADDED: True})


def plain(settings: Any) -> Any:
    """Settings as they stand in a result."""

    def as_dict(value: Any) -> dict[str, Any]:
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            held = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
            return {field.name: it for field, it in held if not (field.metadata.get(_ADDED) and it == field.default)}
        hint = "name the file by its fingerprint" if isinstance(value, os.PathLike) else "name it by a string"
        raise TypeError(f"Settings hold plain values and dataclasses of them, not a {type(value).__name__}: {hint}.")

    return json.loads(json.dumps(settings, default=as_dict))
