"""Whether `UniformityRegularizer(layer)` pays where features collapse, and does no harm elsewhere."""

import argparse
from collections.abc import Iterator
from typing import Any

from common.collapse import sources, summary, training
from common.collapse.cases import CASES, FEW_CLASSES, TUNING
from common.collapse.summary import DEFAULT, FROZEN, LONG, PLAIN, TUNED
from common.harness import Benchmark, Cell, Options, Results, main
from common.harness.summary import mean_change

SMOOTHING = {f"label smoothing {each:g}": {"label_smoothing": each} for each in (0.03, 0.1, 0.3)}
DECAY = {f"weight decay {each:g}": {"weight_decay": each} for each in (3e-4, 2e-3, 1e-2)}
FLOORS = {
    f"share {share:g}, shrinkage {shrinkage:g}": {
        "divergence": "floor",
        "options": {"share": share, "shrinkage": shrinkage},
    }
    for share, shrinkage in ((0.25, 1), (0.35, 0), (0.35, 1), (0.5, 1))
}
PAPERS = {"Adversarial()": {"divergence": "adversarial"}}  # shows that the long runs can reveal harm
CONTROLS = ("label smoothing 0.3", "weight decay 0.002")  # the best of each on new classes, in --tuning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--tuning", action="store_true", help="try several settings of each method, without the held-out cases")
    mode("--long", action="store_true", help="train for ten times as many steps")


def cells(options: Options) -> Iterator[Cell]:
    variants: dict[str, Any] = {PLAIN: {}, DEFAULT: {"divergence": "default"}}
    if options.tuning:
        variants = {PLAIN: {}, **FLOORS, **SMOOTHING, **DECAY}
    elif not options.long:
        variants |= {name: (SMOOTHING | DECAY)[name] for name in CONTROLS}
    for name, case in (TUNING if options.tuning else CASES).items():
        if (used := sources.load(case.source, options)) is not None:
            steps = 2 if options.scale == "smoke" else case.steps * (10 if options.long else 1)
            extra: dict[str, Any] = PAPERS if options.long and case.loss == "multi-similarity" else {}
            if case.network == "residual" and case.source != "pacs" and not (options.long or options.tuning):
                extra = {FROZEN: {"steps": 0}}  # the layer starts as the identity. PACS has no new classes
            yield Cell(
                name=name + TUNED * options.tuning + LONG * options.long,
                data=used,
                settings=training.Settings(case=name, steps=steps),
                variants=variants | extra,
                departures=f"a small task of ours, not the paper's protocol: {steps:,} steps",
            )


def after_few_classes(results: Results) -> str:
    cases = [name for name, case in CASES.items() if case.labels <= FEW_CLASSES]
    change = mean_change(results, [DEFAULT, *CONTROLS], "recall@1", cases)
    return change and f"after training on at most {FEW_CLASSES} classes, {change}"


BENCHMARK = Benchmark(
    name="collapse",
    title="The default regularizer, where features collapse and where they do not",
    cells=cells,
    run=training.run,
    metrics={name: f"{label} (%)" for name, label in (training.OF_THE_TASK | training.OF_NEW_CLASSES).items()},
    seeds={"smoke": 1, "cpu": 5, "paper": 10},
    add_arguments=add_arguments,
    phrases={PLAIN: "the plain model", DEFAULT: "the default regularizer", FROZEN: "the frozen features"}
    | {name: " of ".join(name.rsplit(" ", 1)) for name in CONTROLS},
    captions={"": "Bar charts of each method's mean gain in each score, with a dot for every case"},
    tables=summary.tables,
    plot=summary.plot,
    summary=after_few_classes,
)

if __name__ == "__main__":
    main(BENCHMARK)
