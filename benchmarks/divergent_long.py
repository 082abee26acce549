"""Does the search matter? Reptile on searched tasks against Reptile on random labels, in longer runs on Omniglot."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from common import data
from common.divergent.classes import load_splits
from common.divergent.evaluation import accuracy
from common.divergent.long_curves import plot_curves
from common.divergent.methods import meta_batches
from common.divergent.models import placed, reptile_network
from common.divergent.settings import META_BATCH, OMNIGLOT, PROTOCOLS, Settings
from common.harness import Benchmark, Cell, Options, Results, Run, main
from common.harness.stopwatch import Stopwatch
from common.harness.wide_table import wide_table
from uniform_prior import Reptile


@dataclass(frozen=True, kw_only=True)
class LongSettings(Settings):
    width: int


VARIANTS: dict[str, dict[str, Any]] = {
    "random labels": {"method": "random labels"},
    "search": {"method": "search"},
    "no search": {"method": "search", "quality": False, "search_steps": 0},
    "random initialization": {},
}
SCALES: dict[str, dict[str, int]] = {
    "smoke": {"width": 16, "tasks": 5, "evaluation_tasks": 1, "curve_tasks": 1, "evaluation_steps": 2},
    "cpu": {"width": 32, "tasks": 3000, "evaluation_tasks": 100, "curve_tasks": 15},
    "paper": {"width": 64, "tasks": 500_000, "evaluation_tasks": 1000, "curve_tasks": 100},
}


def cells(options: Options) -> Iterator[Cell]:
    chosen: dict[str, Any] = {"splits": "test", "queries": 10} | SCALES[options.scale]
    settings = LongSettings(**asdict(PROTOCOLS[OMNIGLOT]) | chosen)
    yield Cell(
        name=f"{OMNIGLOT}, transductive",
        stands_for=OMNIGLOT,
        data=[data.load("omniglot", options.data)],
        settings=settings,
        variants=VARIANTS,
        departures=f"{settings.tasks:,} tasks and {settings.width} channels, where the paper has 500,000 and 64; "
        f"{settings.evaluation_tasks:,} evaluation tasks a seed, of 10 queries a class; validation classes held out; "
        "the search has the repairs of docs/divergent-search.md",
    )


def run(run: Run[LongSettings]) -> dict[str, float]:
    settings, splits = run.settings, load_splits(run.data[0], run.settings)
    model = placed(reptile_network(settings.dataset, settings.side, settings.width), run.device)
    steps, watch = settings.tasks // META_BATCH, Stopwatch()
    reptile = Reptile(model, inner_steps=settings.inner_steps, total_steps=steps, seed=run.seed)

    def scores(classes: Tensor, tasks: int) -> dict[str, float]:
        tasks = 1 if run.dry_run else tasks
        return {f"{n}-shot": accuracy(reptile, classes, settings, shots=n, tasks=tasks, seed=run.seed) for n in (5, 1)}

    def step(index: int) -> Tensor:
        with watch:
            return reptile.step(batch_of(index))

    if settings.method != "none":
        batch_of = meta_batches(settings, splits.train, model, run.seed)
        run.fit(
            step,
            steps=steps,
            state={"model": model, "reptile": reptile, "watch": watch},
            monitor=lambda: scores(splits.curve, settings.curve_tasks) | {"seconds": watch.seconds},
            evaluations=6,
            judged=False,  # the meta step size falls to 0, which flattens any curve
        )
    return scores(splits.scored["test"], settings.evaluation_tasks) | {"seconds": watch.seconds}


def tables(results: Results) -> list[str]:
    columns = {"5-shot": "5-shot", "1-shot": "1-shot", "seconds": "Pre-training (processor s)"}
    lines = wide_table(results, results.rows, columns, compared=["5-shot", "1-shot"])
    return [f"5-way accuracy on test characters, in percent ± s.d.:\n\n{lines}"]


BENCHMARK = Benchmark(
    name="divergent_long",
    title="Divergent search against random labels, in longer runs",
    cells=cells,
    run=run,
    metrics={
        "5-shot": "5-shot accuracy on test classes (%)",
        "1-shot": "1-shot accuracy on test classes (%)",
        "seconds": "Processor time of pre-training (s)",
    },
    tables=tables,
    plot=plot_curves,
    seeds={"smoke": 1, "cpu": 5, "paper": 5},
)

if __name__ == "__main__":
    main(BENCHMARK)
