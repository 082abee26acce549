"""The adversarial regularizer in long runs: its gain against the number of discriminator updates."""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import zsda_digits
from common.dml import backbones
from common.dml.settings import BASELINE, CONTROL, LOSS_REVISIONS, REGULARIZED, VARIANTS
from common.dml.table import CPU, PAPER, SMOKE
from common.dml.training import train_and_score
from common.gain_curves import plot_gain_curves, window
from common.harness import Benchmark, Cell, Options, Run, main
from common.harness.options import checked
from common.optional_data import present
from common.own_weight import with_weight_flag

PAPERS_SETTING, RECIPE = "the paper's setting", "the authors' recipe"
PAPERS = {BASELINE: {}, PAPERS_SETTING: VARIANTS[REGULARIZED], CONTROL: VARIANTS[CONTROL]}
AUTHORS = {BASELINE: {}, RECIPE: {"uniformity": 0.2, "authors_recipe": True}, CONTROL: VARIANTS[CONTROL]}
BIRDS = {
    "smoke": SMOKE,
    "cpu": replace(CPU, stored_size=(128, 128), size=(128, 128), batch=32, speedup=1.0),
    "paper": PAPER,
}
DIGITS = {
    "smoke": replace(zsda_digits.SMOKE, curve=True),
    "cpu": zsda_digits.Settings(steps=10_000, batch=64, curve=True),
    "paper": zsda_digits.Settings(steps=100_000, curve=True),
}
UPDATES = {"smoke": 10, "cpu": 2000, "paper": 2000}
UPDATES_BETWEEN_SCORES = 100
RESIDUAL = "the ResNet is frozen, and one residual layer trains on its pooled features of fixed crops"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = checked(int, lambda value: value > 0, "a whole number of at least 1")
    parser.add_argument("--updates", type=count, metavar="N", help="of the discriminator on CUB (default: 2000)")


def cells(options: Options) -> Iterator[Cell]:
    yield from bird_cells(options)
    yield from digit_cells(options)


def bird_cells(options: Options) -> Iterator[Cell]:
    updates = options.updates or UPDATES[options.scale]
    # The learning rates are constant, so each point of a curve is also the end of a shorter run.
    birds = replace(
        BIRDS[options.scale],
        loss="margin",
        loss_revision=LOSS_REVISIONS["margin"],
        embedding=512,
        schedule="none",
        epochs=0,
        evaluations=max(updates // UPDATES_BETWEEN_SCORES, 1),
        curve=True,
    )
    models = {
        "CUB": (birds, "; only the last block trains, on fixed crops" * bool(birds.cached_views)),
        "CUB, residual layer": (replace(birds, residual_layer=True), f"; {RESIDUAL}"),
    }
    paces = (("step", updates, PAPERS), ("tenth step", 10 * updates, AUTHORS))
    weights = backbones.random_weights if options.scale == "smoke" else backbones.published_weights
    for images in present(["cub"], options, size=birds.stored_size).values():
        for (name, (settings, what_trains)), (pace, steps, variants) in product(models.items(), paces):
            if settings.cached_views or not settings.residual_layer:
                yield Cell(
                    name=f"{name}, an update every {pace}",
                    data=[images, weights(birds.backbone)],
                    settings=replace(settings, steps=steps),
                    variants=variants,
                    departures=f"the margin loss for {steps:,} steps of {birds.batch} images at {birds.size[0]} px, "
                    "where the authors take about 10,000 of 112 at 224; a fifth of the training classes validates, "
                    f"and chooses the checkpoint in the table{what_trains}",
                )


def digit_cells(options: Options) -> Iterator[Cell]:
    sets = present(["mnist", "usps"], options, size=zsda_digits.SIDE)
    for source, target in (("MNIST", "USPS"), ("USPS", "MNIST")) if len(sets) == 2 else ():
        digits = replace(DIGITS[options.scale], source_images=zsda_digits.SUBSETS[source])
        yield Cell(
            name=f"LeNet {source}→{target}",
            data=[sets[source.lower()], sets[target.lower()]],
            settings=digits,
            variants=AUTHORS,
            departures=f"{digits.steps:,} steps of {digits.batch} images; the recipe is from the authors' metric "
            f"learning, with chunks of {zsda_digits.CHUNK} features, not 128",
        )


def run(run: Run[Any]) -> dict[str, float]:
    if isinstance(run.settings, zsda_digits.Settings):
        return {"score": zsda_digits.run(run)["accuracy"]}
    return {"score": train_and_score(run)["recall@1"]}


BENCHMARK = with_weight_flag(
    Benchmark(
        name="long_training",
        title="The adversarial regularizer in long runs",
        cells=cells,
        run=run,
        metrics={"score": "Recall@1 or accuracy (%)"},
        add_arguments=add_arguments,
        plot=plot_gain_curves,
        summary=window,
        phrases={BASELINE: "the plain model", CONTROL: CONTROL, PAPERS_SETTING: PAPERS_SETTING, RECIPE: RECIPE},
        captions={
            "": "Two plots for each experiment, against the number of discriminator updates: each variant's test "
            "score, and its gain over the plain model at the same step with a 95% interval. On CUB, a dotted line "
            "marks the authors' 1,000 updates"
        },
    )
)

if __name__ == "__main__":
    main(BENCHMARK)
