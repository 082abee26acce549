"""Does the search matter? Learners on searched tasks against learners on random labels, in longer runs."""

import argparse
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

from common.divergent.classes import load_splits
from common.divergent.evaluation import accuracy
from common.divergent.figures import draw_causes, plot_long_curves
from common.divergent.methods import meta_batches, strategy_of
from common.divergent.models import placed, reptile_network
from common.divergent.prototypes import Prototypes
from common.divergent.settings import META_BATCH, MINI_IMAGENET, OMNIGLOT, PROTOCOLS, Settings
from common.divergent.watching import Counted, likeness, stability
from common.harness import Benchmark, Cell, Options, Results, Run, main
from common.harness.jobs import added_setting
from common.harness.stopwatch import Stopwatch
from common.harness.summary import mean_change
from common.harness.tables import wide_table
from common.optional_data import present
from uniform_prior import Reptile, UniformityRegularizer, diagnose
from uniform_prior.evaluation import few_shot
from uniform_prior.tasks import Augmentation, DivergentSearch


@dataclass(frozen=True, kw_only=True)
class LongSettings(Settings):
    width: int
    prototypes: bool = added_setting(False)  # a prototypical network learns, in Reptile's place
    regularized: bool = added_setting(False)
    shifted: bool = added_setting(False)


RANDOM: dict[str, Any] = {"method": "random labels"}
DEFAULT: dict[str, Any] = {"method": "default"}
SHORT_SEARCH: dict[str, Any] = {"method": "search", "search_steps": 5}
OURS = DivergentSearch()
AS_DEFAULT = {"method": "search", "search_steps": OURS.steps, "anchors": OURS.anchors, "views": OURS.views}
SHIFTED: dict[str, Any] = RANDOM | {"shifted": True}  # the control that gets the default's shifts too
VARIANTS: dict[str, dict[str, Any]] = {
    "random labels": RANDOM,
    "search": {"method": "search"},
    "5 search steps, value weights": SHORT_SEARCH,
    "random initialization": {},
    "zero head, untrained": {"method": "zero head"},
    "random labels, shifted images": SHIFTED,
    "default": DEFAULT,
}
ABLATION: dict[str, dict[str, Any]] = {
    "random labels": RANDOM,
    "5 search steps, value weights": SHORT_SEARCH,
    "default": DEFAULT,
    "no shifts": AS_DEFAULT | {"views": 1},
    "no whitening": AS_DEFAULT | {"whiten": False},
    "no anchors": AS_DEFAULT | {"anchors": False},
    "with 5 steps": AS_DEFAULT | {"search_steps": 5},
    "with the regularizer": DEFAULT | {"regularized": True},
}
PROTOTYPICAL = {name: VARIANTS[name] for name in ("random labels", "random initialization", "default")}
SCALES: dict[str, dict[str, int]] = {
    "smoke": {"width": 16, "tasks": 5, "evaluation_tasks": 1, "curve_tasks": 1, "evaluation_steps": 2},
    "cpu": {"width": 32, "tasks": 3000, "evaluation_tasks": 100, "curve_tasks": 15},
    "paper": {"width": 64, "tasks": 500_000, "evaluation_tasks": 1000, "curve_tasks": 100},
}
# The sampler's default task: 1 shot and 5 queries a class, from a pool of 60.
EPISODES: dict[str, Any] = {"prototypes": True, "kept_shots": 6, "pool_size": 60}
SCORED_IMAGES = 2000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--validate", action="store_true", help="run the ablation, on the validation classes")


def cells(options: Options) -> Iterator[Cell]:
    side = 84 if options.scale == "paper" else 24
    for name in (OMNIGLOT,) if options.validate else PROTOCOLS:
        chosen: dict[str, Any] = asdict(PROTOCOLS[name]) | {"splits": "test", "queries": 10} | SCALES[options.scale]
        if name != OMNIGLOT:
            chosen["side"] = side
        settings = LongSettings(**chosen)
        experiments = {"prototypical network": (replace(settings, **EPISODES), PROTOTYPICAL)}
        if options.validate:
            experiments = {"validation classes": (replace(settings, splits="validate"), ABLATION)}
        elif name == OMNIGLOT:
            experiments = {"transductive": (settings, VARIANTS)} | experiments
        for images in present([settings.dataset], options, size=side if name == MINI_IMAGENET else None).values():
            for kind, (settings, variants) in experiments.items():
                yield Cell(
                    name=f"{name}, {kind}",
                    stands_for=name if kind == "transductive" else None,
                    data=[images],
                    settings=settings,
                    variants=variants,
                    departures=f"{settings.tasks:,} tasks, {settings.width} channels and {settings.side} px, where the "
                    "paper has 500,000 tasks; validation classes held out; every search balances its labels",
                )


def run(run: Run[LongSettings]) -> dict[str, float]:
    settings, splits = run.settings, load_splits(run.data[0], run.settings)
    model = placed(reptile_network(settings.dataset, settings.side, settings.width), run.device)
    encoder, steps, watch = model[:-1], settings.tasks // META_BATCH, Stopwatch()
    reg = UniformityRegularizer(model[-2]) if settings.regularized else None
    reptile = Reptile(model, inner_steps=settings.inner_steps, total_steps=steps, regularizer=reg, seed=run.seed)
    learner = Prototypes(encoder) if settings.prototypes else reptile

    def scores(classes: Tensor, tasks: int) -> dict[str, float]:
        tasks = 1 if run.dry_run else tasks
        some = classes[:, : max(10, SCORED_IMAGES // len(classes))]
        labels = torch.arange(len(some)).repeat_interleave(some.shape[1])
        with torch.no_grad():
            features = encoder(some.flatten(0, 1).to(run.device) / 255)
        found = {"rank": diagnose(features).effective_rank}
        with nullcontext() if reg is None else reg.paused():
            for shots in (5, 1):
                found[f"{shots}-shot"] = (
                    100 * few_shot(features, labels, shots=shots, queries=5, seed=run.seed)["accuracy"]
                    if settings.prototypes
                    else accuracy(reptile, classes, settings, shots=shots, tasks=tasks, seed=run.seed)
                )
        return found

    def on_the_curve() -> dict[str, float]:
        """The tasks that it inspects are the run's first, searched anew with the model as it is now."""
        strategy.rejected.clear()
        sample = [batch_of(index)["train"] for index in range(1 if run.dry_run else min(steps, 4))]
        return scores(splits.curve, settings.curve_tasks) | {
            "likeness": mean(likeness(*each) for each in sample),
            "rejected": mean(strategy.rejected),
            "stability": stability(encoder, splits.curve[:, :5].flatten(0, 1).to(run.device) / 255),
            "seconds": watch.seconds,
        }

    def step(index: int) -> Tensor:
        with watch:
            batch = dict(batch_of(index))
            if settings.shifted:
                images, labels = batch["train"]
                batch["train"] = Augmentation(shift=0.07)(images.flatten(0, 1)).view(images.shape), labels
            return learner.step(batch)

    if settings.method == "zero head":
        nn.init.zeros_(model[-1].get_parameter("weight"))
    elif settings.method != "none":
        strategy = Counted(strategy_of(settings))
        batch_of = meta_batches(settings, splits.train, encoder if settings.prototypes else model, run.seed, strategy)
        run.fit(
            step,
            steps=steps,
            state={"model": model, "reptile": learner, "watch": watch, "reg": reg},
            monitor=on_the_curve,
            evaluations=6,
            judged=False,  # the meta step size falls to 0, which flattens any curve
        )
    scored = splits.scored["validation" if settings.splits == "validate" else "test"]
    return scores(scored, settings.evaluation_tasks) | {"seconds": watch.seconds}


def tables(results: Results) -> list[str]:
    columns = {"5-shot": "5-shot", "1-shot": "1-shot", "rank": "Effective rank", "seconds": "Seconds"}
    return [
        "The tables give 5-way accuracy in percent, on test classes unless they name others. The learner is Reptile "
        'unless they name another. "search" is the paper\'s search of 20 steps with balanced labels, and "default" is '
        "`DivergentSearch()`, which is ours. Seconds are the processor's, and come from several machines.\n\n"
        + wide_table(results, results.rows, columns, compared=["5-shot", "1-shot"])
    ]


BENCHMARK = Benchmark(
    name="divergent_long",
    title="Divergent search against random labels, in longer runs",
    cells=cells,
    run=run,
    metrics={
        "5-shot": "5-shot accuracy (%)",
        "1-shot": "1-shot accuracy (%)",
        "seconds": "Processor time of pre-training (s)",
        "rank": "Effective rank of the scored classes' features",
    },
    add_arguments=add_arguments,
    tables=tables,
    plot=plot_long_curves,
    figures=partial(draw_causes, variants=list(ABLATION)[:3]),
    summary=lambda results: mean_change(results, ["default", "search"], cells=[f"{OMNIGLOT}, transductive"]),
    phrases={"default": "the default search", "search": "the paper's search", "random labels": "random labels"},
    captions={
        "": "Curves of 5-shot accuracy on validation classes against the number of tasks, one for each strategy",
        "causes": "Curves of accuracy, stability under a shift, rank, likeness of tasks and rejected tasks, for "
        "random labels, five steps of the paper's search, and the default",
    },
    seeds={"smoke": 1, "cpu": 5, "paper": 5},
)

if __name__ == "__main__":
    main(BENCHMARK)
