"""A script as the harness sees it: its description, and the functions to call."""

import argparse
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.harness.definition import Cell, Description, Options
from common.harness.results import Results
from common.harness.run import Run


@dataclass(frozen=True, kw_only=True)
class Benchmark(Description):
    """One script, which keeps it in a global named `BENCHMARK`.

    Attributes:
        cells: Gives the cells of `options.scale`. Every process calls it, so it should only open data.
        run: Trains and scores one variant with one seed, and returns its metrics.
        add_arguments: Adds the script's own flags. Whatever they change must show in the cells' settings.
        figures: Draws the script's own figures once the runs have finished.
        tables: Gives the Markdown tables, where one line for each variant of each cell would be too many.
        plot: Likewise draws the main plot, and returns its path.
        summary: For a script without claims, what it found, through `mean_change` or `changed`. By default, or where
            it returns "", that is the mean change of the first variant that has a baseline.
        captions: What each figure shows, by its name, for readers who cannot see it. The main plot's name is "".
    """

    cells: Callable[[Options], Iterable[Cell]]
    run: Callable[[Run[Any]], Mapping[str, float]]
    add_arguments: Callable[[argparse.ArgumentParser], object] | None = None
    figures: Callable[[Results], object] | None = None
    tables: Callable[[Results], list[str]] | None = None
    plot: Callable[[Results], Path] | None = None
    summary: Callable[[Results], str] | None = None
    captions: Mapping[str, str] = field(default_factory=dict)
