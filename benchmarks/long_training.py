"""The recipe of the first paper's authors in long runs: its gain against the length of training."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import zsda_digits
from common import data
from common.dml import backbones
from common.dml.table import CPU, PAPER, SMOKE
from common.dml.training import train_and_score
from common.gain_curves import plot_gain_curves
from common.harness import Benchmark, Cell, Options, Run, main
from common.harness.summary import mean_change
from common.optional_data import present
from common.own_weight import with_weight_flag

VARIANTS: dict[str, dict[str, Any]] = {
    "none": {},
    "the authors' recipe": {"uniformity": 0.2, "authors_recipe": True},
    "feature L2": {"feature_l2": 0.1},
}
# The rates are constant, so each point of a curve is also the end of a shorter run.
_AUTHORS: dict[str, Any] = {"loss": "margin", "embedding": 512, "schedule": "none", "curve": True}
BIRDS = {
    "smoke": replace(SMOKE, **_AUTHORS),
    "cpu": replace(
        CPU, **_AUTHORS, stored_size=(128, 128), size=(128, 128), batch=32, speedup=1.0, epochs=60, evaluations=10
    ),
    "paper": replace(PAPER, **_AUTHORS, epochs=200, evaluations=20),
}
DIGITS = {
    "smoke": replace(zsda_digits.SMOKE, curve=True),
    "cpu": zsda_digits.Settings(steps=10_000, batch=64, curve=True),
    "paper": zsda_digits.Settings(steps=100_000, curve=True),
}


def cells(options: Options) -> Iterator[Cell]:
    sets = {name: data.load(name.lower(), options.data, size=zsda_digits.SIDE) for name in zsda_digits.SUBSETS}
    for source, target in (("MNIST", "USPS"), ("USPS", "MNIST")):
        digits = replace(DIGITS[options.scale], source_images=zsda_digits.SUBSETS[source])
        yield Cell(
            name=f"LeNet {source}→{target}",
            data=[sets[source], sets[target]],
            settings=digits,
            variants=VARIANTS,
            departures=f"{digits.steps:,} steps of {digits.batch} images; the recipe is from the authors' metric "
            f"learning, with chunks of {zsda_digits.CHUNK} features, not 128",
        )
    birds = BIRDS[options.scale]
    weights = backbones.random_weights if options.scale == "smoke" else backbones.published_weights
    for images in present(["cub"], options, size=birds.stored_size).values():
        yield Cell(
            name="CUB, margin loss",
            data=[images, weights(birds.backbone)],
            settings=birds,
            variants=VARIANTS,
            departures=f"{birds.epochs} epochs in batches of {birds.batch} at {birds.size[0]} px, where the authors "
            "take 200 of 112 at 224; a fifth of the training classes validates, and chooses the checkpoint"
            + "; only the last block trains, on fixed crops"
            * bool(birds.cached_views),
        )


def run(run: Run[Any]) -> dict[str, float]:
    if isinstance(run.settings, zsda_digits.Settings):
        return {"score": zsda_digits.run(run)["accuracy"]}
    return {"score": train_and_score(run)["recall@1"]}


BENCHMARK = with_weight_flag(
    Benchmark(
        name="long_training",
        title="The authors' later regularizer in long runs, with task losses that differ from theirs",
        cells=cells,
        run=run,
        metrics={"score": "Accuracy on the target's test images, or Recall@1 on the test classes (%)"},
        plot=plot_gain_curves,
        summary=lambda results: mean_change(results, list(VARIANTS)[1:]),
        captions={"": "Each variant's gain over no regularizer against the steps of training, with 95% intervals"},
    )
)

if __name__ == "__main__":
    main(BENCHMARK)
