"""Few-shot learning without labels: `train_encoder` beside its baselines, and the options of `AugmentedViews`."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from common.augmented import contrastive, recipe, simclr, umtra
from common.augmented.cells import OURS, recipe_cells
from common.augmented.settings import RecipeSettings, Settings
from common.augmented.summary import summary, tables
from common.harness import Benchmark, Cell, Options, Run, main
from common.optional_data import present

RANDOM, CONFUSED, UMTRA = "random images", "confused images", "UMTRA"
NOVELTY: dict[str, dict[str, Any]] = {RANDOM: {}, CONFUSED: {"confusers": 3}}
UNIFORMITY = {f"{RANDOM}, uniformity": {"uniformity": 0.1}}
PSEUDO_LABELS = {f"{RANDOM}, pseudo-labels": {"pseudo_labels": 0.5}}
# Its steps take a little longer in all than those on random images. bfloat16 does not speed it up.
MAML = {"inner_steps": 1, "width": 32, "lr": 2e-3, "steps": 1200, "bfloat16": False, "scored_tasks": 400}

OMNIGLOT = Settings(dataset="omniglot", side=28)
CELLS: dict[str, tuple[Settings, dict[str, dict[str, Any]]]] = {
    "Omniglot, 64 ways": (OMNIGLOT, NOVELTY | PSEUDO_LABELS | UNIFORMITY),
    "Omniglot, 8 ways": (replace(OMNIGLOT, ways=8, lr=2e-3), NOVELTY),
    "mini-ImageNet": (Settings(dataset="mini_imagenet", side=32, steps=1000), NOVELTY | {UMTRA: MAML}),
}
SCALES: dict[str, dict[str, Any]] = {
    "smoke": {"side": 16, "width": 8, "ways": 8, "steps": 5, "scored_tasks": 10},
    "cpu": {},
    "paper": {"steps": 100_000, "scored_tasks": 10_000},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--validate", action="store_true", help="score the validation classes, to choose settings")
    parser.add_argument("--bfloat16", action="store_true", help="train in it, where the hardware makes that faster")


def cells(options: Options) -> Iterator[Cell]:
    yield from recipe_cells(options)
    yield from _strategy_cells(options)


def _strategy_cells(options: Options) -> Iterator[Cell]:
    """A plain loop over the sampler, since `train_encoder` leaves out the options that these compare."""
    scale = SCALES[options.scale]
    for name, (base, variants) in CELLS.items():
        settings = replace(base, scored="val" if options.validate else "test", bfloat16=options.bfloat16, **scale)
        if (options.scale, name) == ("paper", "mini-ImageNet"):
            settings = replace(settings, side=84)
        if not (found := present([settings.dataset], options, size=settings.side)):
            continue
        yield Cell(
            name=f"{name}, validation classes" if options.validate else name,
            data=list(found.values()),
            settings=settings,
            variants={
                variant: changes | scale if variant == UMTRA else changes for variant, changes in variants.items()
            },
            departures=f"not the paper's method; Conv-4 at {settings.side} px, {settings.steps:,} tasks of "
            f"{settings.ways} classes and two views; not transductive" + ", except UMTRA" * (UMTRA in variants),
        )


def run(run: Run[Any]) -> dict[str, float]:
    if isinstance(run.settings, RecipeSettings):
        trained: dict[str, Callable[[Run[Any]], dict[str, float]]]
        trained = {"train_encoder": recipe.run, "simclr": simclr.run, "umtra": umtra.run}
        return trained.get(run.settings.method, recipe.pixels)(run)
    return (umtra if run.settings.inner_steps else contrastive).run(run)


BENCHMARK = Benchmark(
    name="augmented_fewshot",
    title="Few-shot learning without labels, from augmented views",
    cells=cells,
    run=run,
    metrics={
        "1-shot": "1-shot accuracy (%)",
        "5-shot": "5-shot accuracy (%)",
        "validation": "1-shot accuracy on the validation classes, on which defaults are chosen (%)",
        "seconds": "Training time on one core (s)",
    },
    add_arguments=add_arguments,
    phrases={OURS: "train_encoder", "raw pixels": "raw pixels", "untrained encoder": "an untrained encoder"},
    tables=tables,
    summary=summary,
)

if __name__ == "__main__":
    main(BENCHMARK)
