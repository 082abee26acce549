"""adapt_head and its baselines under domain shift, with and without labels."""

import argparse
from collections.abc import Iterator

from common import digits
from common.harness import Benchmark, Cell, Options, main
from common.shift import methods, running, summary
from common.shift.cells import held_out_problems, tuning_problems
from common.shift.settings import FROZEN, Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--search", action="store_true", help="try the baselines' settings on the tuning cases")


def cells(options: Options) -> Iterator[Cell]:
    for settings, data in [*tuning_problems(options), *(() if options.search else held_out_problems(options))]:
        variants = methods.variants(settings, full=options.scale == "paper")
        yield Cell(
            name=f"{settings.family}, {settings.features}" + ", search" * options.search,
            data=data,
            settings=settings,
            variants=methods.searched_variants() if options.search else variants,
            departures=describe(settings),
        )


def describe(settings: Settings) -> str:
    trained = "all layers" if settings.backbone == digits.LENET else "the last block"
    training = "logistic regression" if settings.features == FROZEN else f"{settings.steps:,} steps on {trained}"
    size = f" at {settings.size} px" if settings.size else ""
    return f"not in the paper: {settings.backbone}{size}, {training}"


BENCHMARK = Benchmark(
    name="domain_shift",
    title="Adapting a classifier to a new domain",
    cells=cells,
    run=running.run,
    metrics={"points": "The old head's accuracy (%), or a method's gain over it"},
    seeds={"smoke": 1, "cpu": 3, "paper": 5},
    add_arguments=add_arguments,
    captions={"": "Bar charts of each method's mean gain for each class mix, with a dot for every pair of domains"},
    tables=summary.tables,
    plot=summary.plot,
    summary=summary.summary,
)

if __name__ == "__main__":
    main(BENCHMARK)
