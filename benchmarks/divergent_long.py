"""Does the search matter? Reptile on searched tasks against Reptile on random labels, in longer runs on Omniglot."""

import argparse
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from common import data
from common.divergent.classes import load_splits
from common.divergent.evaluation import accuracy
from common.divergent.figures import plot_long_curves
from common.divergent.methods import meta_batches
from common.divergent.models import placed, reptile_network
from common.divergent.settings import META_BATCH, OMNIGLOT, PROTOCOLS, Settings
from common.harness import Benchmark, Cell, Options, Results, Run, main
from common.harness.stopwatch import Stopwatch
from common.harness.summary import mean_change
from common.harness.tables import wide_table
from uniform_prior import Reptile, diagnose


@dataclass(frozen=True, kw_only=True)
class LongSettings(Settings):
    width: int


@dataclass(frozen=True, kw_only=True)
class TrialSettings(LongSettings):
    step_size: float = 1.0


RANDOM: dict[str, Any] = {"method": "random labels"}
NO_SEARCH: dict[str, Any] = {"method": "search", "quality": False, "search_steps": 0}
SHORT_SEARCH: dict[str, Any] = {"method": "search", "quality": False, "search_steps": 5}
BEST_TRIAL = "5 search steps, value weights"
VARIANTS: dict[str, dict[str, Any]] = {
    "random labels": RANDOM,
    "search": {"method": "search"},
    BEST_TRIAL: SHORT_SEARCH | {"quality": True},
    "random initialization": {},
}
TRIALS: dict[str, dict[str, Any]] = {
    "random labels": RANDOM,
    "random initialization": {},
    "random initialization, zero head": {"method": "zero head"},
    "no search": NO_SEARCH,
    "random labels, 2 images a class": RANDOM | {"kept_shots": 2},
    "no search, 2 images a class": NO_SEARCH | {"kept_shots": 2},
    "random labels, 15 inner steps": RANDOM | {"inner_steps": 15},
    "no search, 15 inner steps": NO_SEARCH | {"inner_steps": 15},
    "random labels, step size 0.3": RANDOM | {"step_size": 0.3},
    "no search, step size 0.3": NO_SEARCH | {"step_size": 0.3},
    "no search, pool of 360": NO_SEARCH | {"pool_size": 360},
    "no search, pool of 1,440": NO_SEARCH | {"pool_size": 1440},
    "5 search steps": SHORT_SEARCH,
    "5 search steps, pool of 360": SHORT_SEARCH | {"pool_size": 360},
    BEST_TRIAL: VARIANTS[BEST_TRIAL],
}
# The best trial and its controls, which alone go on to the test classes.
CONFIRMED = ("random labels", BEST_TRIAL, "no search", "random initialization, zero head")
_TRIAL_TASKS = 1000
SCALES: dict[str, dict[str, int]] = {
    "smoke": {"width": 16, "tasks": 5, "evaluation_tasks": 1, "curve_tasks": 1, "evaluation_steps": 2},
    "cpu": {"width": 32, "tasks": 3000, "evaluation_tasks": 100, "curve_tasks": 15},
    "paper": {"width": 64, "tasks": 500_000, "evaluation_tasks": 1000, "curve_tasks": 100},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--validate", action="store_true", help="try other settings, on the validation classes")


def cells(options: Options) -> Iterator[Cell]:
    chosen: dict[str, Any] = asdict(PROTOCOLS[OMNIGLOT]) | {"splits": "test", "queries": 10} | SCALES[options.scale]
    shorter = replace(TrialSettings(**chosen), tasks=min(chosen["tasks"], _TRIAL_TASKS))
    omniglot = data.load("omniglot", options.data)
    if options.validate:
        yield _cell(", validation classes", omniglot, replace(shorter, splits="validate"), TRIALS)
    else:
        yield _cell("", omniglot, LongSettings(**chosen), VARIANTS)
        yield _cell(", shorter", omniglot, shorter, {name: TRIALS[name] for name in CONFIRMED})


def _cell(suffix: str, omniglot: data.Data, settings: LongSettings, variants: dict[str, dict[str, Any]]) -> Cell:
    return Cell(
        name=f"{OMNIGLOT}, transductive{suffix}",
        stands_for=None if suffix else OMNIGLOT,
        data=[omniglot],
        settings=settings,
        variants=variants,
        departures=f"{settings.tasks:,} tasks and {settings.width} channels, where the paper has 500,000 and 64; "
        f"{settings.evaluation_tasks:,} evaluation tasks a seed, of 10 queries a class; validation classes held out; "
        "the search has the repairs of docs/divergent-search.md",
    )


def run(run: Run[LongSettings]) -> dict[str, float]:
    settings, splits = run.settings, load_splits(run.data[0], run.settings)
    model = placed(reptile_network(settings.dataset, settings.side, settings.width), run.device)
    steps, watch = settings.tasks // META_BATCH, Stopwatch()
    step_size = settings.step_size if isinstance(settings, TrialSettings) else 1.0
    reptile = Reptile(model, inner_steps=settings.inner_steps, step_size=step_size, total_steps=steps, seed=run.seed)

    def scores(classes: Tensor, tasks: int) -> dict[str, float]:
        tasks = 1 if run.dry_run else tasks
        return {f"{n}-shot": accuracy(reptile, classes, settings, shots=n, tasks=tasks, seed=run.seed) for n in (5, 1)}

    def on_the_curve() -> dict[str, float]:
        return scores(splits.curve, settings.curve_tasks) | {"seconds": watch.seconds}

    def step(index: int) -> Tensor:
        with watch:
            return reptile.step(batch_of(index))

    if settings.method == "zero head":
        nn.init.zeros_(model[-1].get_parameter("weight"))
    elif settings.method != "none":
        batch_of = meta_batches(settings, splits.train, model, run.seed)
        run.fit(
            step,
            steps=steps,
            state={"model": model, "reptile": reptile, "watch": watch},
            monitor=None if isinstance(settings, TrialSettings) else on_the_curve,
            evaluations=6,
            judged=False,  # the meta step size falls to 0, which flattens any curve
        )
    scored = splits.scored["validation" if settings.splits == "validate" else "test"]
    with torch.no_grad():
        rank = diagnose(model[:-1](scored[:, :10].flatten(0, 1).to(run.device) / 255)).effective_rank
    return scores(scored, settings.evaluation_tasks) | {"seconds": watch.seconds, "rank": rank}


def tables(results: Results) -> list[str]:
    columns = {"5-shot": "5-shot", "1-shot": "1-shot", "rank": "Effective rank", "seconds": "Processor s"}
    lines = wide_table(results, results.rows, columns, compared=["5-shot", "1-shot"])
    return [f"5-way accuracy in percent ± s.d., on test characters unless the cell names others:\n\n{lines}"]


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
    summary=lambda results: mean_change(results, ["search"]),
    captions={"": "Each method's accuracy on validation characters along pre-training"},
    seeds={"smoke": 1, "cpu": 5, "paper": 5},
)

if __name__ == "__main__":
    main(BENCHMARK)
