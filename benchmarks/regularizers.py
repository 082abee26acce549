"""Regularizers across four domains, each at the one weight that `regularizers_tuning.py` chose for it."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import regularizers_tuning
from common.harness import Benchmark, Cell, Options, Results, main
from common.own_weight import add_weight_argument
from common.suite import summary, tasks
from common.suite.methods import BASELINES, BEST, CONTROLS, RECOMMENDED

PUBLISHED = Path(__file__).parent / "results"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--held-out", action="store_true", help="run the tasks that tuning does not see")
    add_weight_argument(parser, f"the tuned one; it applies to {RECOMMENDED}, with either prior")


def tuning_of(options: Options) -> Results:
    """That in --out, or else the published one. A smoke run's tuning serves only smoke runs."""
    for folder in (options.out, PUBLISHED):
        for tuning in Results.load_all(regularizers_tuning.BENCHMARK, folder):
            if (tuning.scale != "smoke" or options.scale == "smoke") and summary.chosen_weights(tuning):
                return tuning
    raise ValueError(
        f"No method has been tuned on every task. Run regularizers_tuning.py --scale {options.scale} with this --out."
    )


def cells(options: Options) -> Iterator[Cell]:
    tuning = tuning_of(options)
    weights = summary.chosen_weights(tuning)
    if options.weight is not None:
        weights |= dict.fromkeys((RECOMMENDED, BEST), options.weight)
    tested = (*CONTROLS, *BASELINES, RECOMMENDED, BEST)
    variants = summary.variants((name, weights[name]) for name in tested if name in weights)
    controls = [name for name in summary.ranked_controls(summary.gains(tuning)) if name in variants]
    if controls and BEST in weights:
        ours = summary.variant_name(BEST, weights[BEST])
        variants[both := f"{ours} with {controls[0]}"] = variants[ours] | variants[controls[0]]
        for name in (controls[0], both):
            variants[f"{name}, then the Uniformizer"] = variants[name] | {"uniformize": True}
        for second in controls[1:2]:  # one seed of tuning cannot tell the first two apart
            variants[f"{ours} with {second}"] = variants[ours] | variants[second]
    return tasks.cells(options, variants, scored="test", held_out=options.held_out)


BENCHMARK = Benchmark(
    name="regularizers",
    title="Regularizers across four domains",
    cells=cells,
    run=tasks.run,
    metrics={"score": "Test score (%)"},
    seeds={"smoke": 1, "cpu": 5, "paper": 5},
    add_arguments=add_arguments,
    phrases=summary.PHRASES,
    captions={"": summary.PLOT},
    tables=summary.tables,
    plot=summary.plot,
    summary=summary.leaders,
)

if __name__ == "__main__":
    main(BENCHMARK)
