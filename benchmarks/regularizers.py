"""Regularizers across four domains, each at the one weight that `regularizers_tuning.py` chose for it."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import regularizers_tuning
from common.harness import Benchmark, Cell, Options, Results, main
from common.own_weight import add_weight_argument
from common.suite import summary, tasks
from common.suite.methods import BASELINES, RECOMMENDED

PUBLISHED = Path(__file__).parent / "results"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--held-out", action="store_true", help="run the two tasks that no tuning has seen")
    add_weight_argument(parser, f"the tuned one; it applies to {RECOMMENDED}")


def tuned_weights(options: Options) -> dict[str, float]:
    """From the tuning in --out, or else the published one. A smoke run's tuning serves only smoke runs."""
    for folder in (options.out, PUBLISHED):
        for tuning in Results.load_all(regularizers_tuning.BENCHMARK, folder):
            serves = tuning.scale != "smoke" or options.scale == "smoke"
            if serves and (chosen := summary.chosen_weights(tuning)):
                return chosen
    raise ValueError(
        f"No method has been tuned on every task. Run regularizers_tuning.py --scale {options.scale} with this --out."
    )


def cells(options: Options) -> Iterator[Cell]:
    tested = (*BASELINES, RECOMMENDED)
    weights = tuned_weights(options) | ({} if options.weight is None else {RECOMMENDED: options.weight})
    variants = summary.variants((name, weight) for name, weight in weights.items() if name in tested)
    return tasks.cells(options, variants, scored="test", held_out=options.held_out)


BENCHMARK = Benchmark(
    name="regularizers",
    title="Regularizers across four domains",
    cells=cells,
    run=tasks.run,
    metrics={"score": "Test score (%)"},
    seeds={"smoke": 1, "cpu": 5, "paper": 5},
    add_arguments=add_arguments,
    tables=summary.tables,
    plot=summary.heat_map,
)

if __name__ == "__main__":
    main(BENCHMARK)
