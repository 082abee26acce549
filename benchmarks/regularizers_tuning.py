"""Chooses one weight for each regularizer and control of `regularizers.py`: four each, on validation data alone."""

from collections.abc import Iterator

from common.harness import Benchmark, Cell, Options, main
from common.suite import summary, tasks


def cells(options: Options) -> Iterator[Cell]:
    variants = summary.variants((name, weight) for name, weights in summary.GRIDS.items() for weight in weights)
    return tasks.cells(options, variants, scored="validation")


BENCHMARK = Benchmark(
    name="regularizers_tuning",
    title="Regularizers across four domains: choosing their weights on validation data",
    cells=cells,
    run=tasks.run,
    metrics={"score": "Validation score (%)"},
    seeds={"smoke": 1, "cpu": 1, "paper": 3},
    phrases=summary.PHRASES,
    captions={"": summary.PLOT},
    tables=summary.tables,
    plot=summary.plot,
    summary=summary.leaders,
)

if __name__ == "__main__":
    main(BENCHMARK)
