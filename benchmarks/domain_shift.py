"""adapt_head and its peers under domain shift, with three class mixes. docs/adapt-head.md has the method."""

from collections.abc import Iterator

from common import digits
from common.harness import Benchmark, Cell, Options, main
from common.shift import methods, summary
from common.shift.cells import problems
from common.shift.settings import FROZEN, Settings


def cells(options: Options) -> Iterator[Cell]:
    for settings, data in problems(options):
        yield Cell(
            name=f"{settings.family}, {settings.features}",
            data=data,
            settings=settings,
            variants=methods.variants(settings, full=options.scale == "paper"),
            departures=describe(settings),
        )


def describe(settings: Settings) -> str:
    trained = "all layers" if settings.backbone == digits.LENET else "the last block"
    training = "logistic regression" if settings.features == FROZEN else f"{settings.steps:,} steps on {trained}"
    return f"not in the paper: {settings.backbone} at {settings.size} px, {training}"


BENCHMARK = Benchmark(
    name="domain_shift",
    title="Adapting a classifier to a new domain without its labels",
    cells=cells,
    run=methods.run,
    metrics={"accuracy": "Accuracy (%), mean over pairs and class mixes"},
    seeds={"smoke": 1, "cpu": 3, "paper": 5},
    tables=summary.tables,
    plot=summary.plot,
    summary=summary.summary,
)

if __name__ == "__main__":
    main(BENCHMARK)
