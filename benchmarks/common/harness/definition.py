"""What a script declares: its cells, their variants, and the paper's figures."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

SCALES = ("smoke", "cpu", "paper")

Options = argparse.Namespace
"""The parsed flags: `data`, `scale`, `seeds`, `device`, `out`, `dry_run` and the script's own."""


class Identified(Protocol):
    """A data set, or pretrained weights, as a result names it."""

    @property
    def label(self) -> str: ...

    @property
    def fingerprint(self) -> str: ...


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One experiment: variants that share data, settings and seeds.

    Attributes:
        name: Unique within a scale.
        data: All that the runs read. They get it back as `run.data`.
        settings: A dataclass of plain values that holds everything on which a result depends.
        variants: The settings that each variant replaces, by its name.
        baselines: What a variant is compared with, where that is not the first variant.
        stands_for: The paper's cell, where `name` differs because the data or the model does.
        departures: How the cell differs from the paper's protocol. It is printed with every figure.
    """

    name: str
    data: Sequence[Identified]
    settings: Any
    variants: Mapping[str, Mapping[str, Any]]
    baselines: Mapping[str, str] = field(default_factory=dict)
    stands_for: str | None = None
    departures: str = ""

    def __post_init__(self) -> None:
        if not self.variants:
            raise ValueError(f"Cell {self.name!r} has no variants.")
        if unknown := {*self.baselines, *self.baselines.values()} - set(self.variants):
            raise ValueError(f"The baselines of cell {self.name!r} name variants that it lacks: {sorted(unknown)}.")

    def baseline_of(self, variant: str) -> str | None:
        baseline = self.baselines.get(variant, next(iter(self.variants)))
        return None if baseline == variant else baseline


@dataclass(frozen=True)
class Claim:
    """That in the paper's `cell`, `variant` differs from `baseline` as the paper's figures do.

    Attributes:
        source: Where the paper says so, such as "Table 4".
        metric: The headline metric unless given.
        relative_gain: For a claim given as a share of the baseline's figure: 0.3 for "30% more".
        lower_is_better: The direction of a claim for which the paper gives no figures.
        needs_paper_scale: Whether smaller scales are too short to refute it, however flat their curves.
        full_length_cell: The exception: a cell that takes as many steps as the paper, at its rates.
        question: Claims that share one differ only in their cell, and their mean gives the table's verdict.
        control: A variant whose gain is shown beside that verdict.
    """

    source: str
    cell: str
    variant: str
    baseline: str
    metric: str | None = None
    relative_gain: float | None = None
    lower_is_better: bool = False
    needs_paper_scale: bool = False
    full_length_cell: str | None = None
    question: str = ""
    control: str | None = None


@dataclass(frozen=True, kw_only=True)
class Description:
    """The part of a `Benchmark` that is plain data, and all that its runs and results know of it.

    Attributes:
        name: The script's file name without `.py`.
        title: One line that says what is compared.
        metrics: The label of each metric that gets a table. The first is the headline. Others are only recorded.
        seeds: The default number of seeds at each scale.
        paper: The paper's figures by (cell, variant): the headline metric, or several by name.
        paper_title: Which paper that is.
        claims: What the paper claims, including what no scale here runs.
        phrases: How a sentence names a variant, such as "the plain model" for "none". Others are put in quotes.
        revision: Raise it when a change to the code changes results, so that old ones are not reused.
    """

    name: str
    title: str
    metrics: Mapping[str, str]
    seeds: Mapping[str, int] = field(default_factory=lambda: {"smoke": 1, "cpu": 3, "paper": 5})
    paper: Mapping[tuple[str, str], float | Mapping[str, float]] = field(default_factory=dict)
    paper_title: str = "Uniform Priors"
    claims: Sequence[Claim] = ()
    phrases: Mapping[str, str] = field(default_factory=dict)
    revision: int = 1

    @property
    def headline(self) -> str:
        return next(iter(self.metrics))

    def phrase(self, variant: str) -> str:
        return self.phrases.get(variant, f'"{variant}"')

    def paper_figure(self, cell: str, variant: str, metric: str) -> float | None:
        figures = self.paper.get((cell, variant))
        if isinstance(figures, Mapping):
            return figures.get(metric)
        return figures if metric == self.headline else None

    def paper_gain(self, cell: str, variant: str, baseline: str | None, metric: str) -> float | None:
        figure = self.paper_figure(cell, variant, metric)
        reference = None if baseline is None else self.paper_figure(cell, baseline, metric)
        return None if figure is None or reference is None else figure - reference
