"""Divergent Search, Tables 2-4 and Figure 4: Reptile pre-trained without labels, on Omniglot and mini-ImageNet."""

import argparse
import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.divergent.classes import load_splits
from common.divergent.evaluation import accuracy
from common.divergent.figures import draw_figures, save_examples
from common.divergent.methods import meta_batches
from common.divergent.models import placed, reptile_network
from common.divergent.settings import META_BATCH, MINI_IMAGENET, OMNIGLOT, PROTOCOLS, WAYS, Settings
from common.harness import Benchmark, Cell, Claim, Options, Run, main
from common.harness.options import checked
from common.optional_data import present
from uniform_prior.tasks import Reptile

SEARCH: dict[str, Any] = {"method": "search"}
DIVERSITY = SEARCH | {"quality": False}
METHODS: dict[str, dict[str, Any]] = {
    "random initialization": {},
    "search": SEARCH,
    "diversity only": DIVERSITY,
    "no search": DIVERSITY | {"search_steps": 0},  # our control: the teacher as it starts
    "random search": {"method": "random labels"},
    "fixed random labels": {"method": "fixed labels"},
    "UMTRA, low augmentation": {"method": "umtra"},
    "supervised": {"method": "supervised"},
    "warm Adam only": {"method": "warm adam"},  # our control: the first weights, with the optimizer of random search
}
# Each row adds one departure from the paper. None trains the robustness copy, which would double the cost.
ABLATION: dict[str, dict[str, Any]] = {
    "random initialization": {},
    "as printed": DIVERSITY | {"balanced": False, "new_head": False, "kept_shots": None},
    "+ balanced": DIVERSITY | {"new_head": False, "kept_shots": None},
    "+ new head": DIVERSITY | {"kept_shots": None},
    "+ confident images": DIVERSITY,
}

SMOKE: dict[str, Any] = {
    **{"tasks": 5, "side": 16, "pool_size": 20, "kept_shots": 2, "train_shots": 2, "inner_steps": 2},
    **{"search_steps": 8, "evaluation_tasks": 1, "evaluation_steps": 2, "curve_tasks": 1, "splits": "test"},
}
CPU: dict[str, Any] = {"queries": 10, "splits": "test"}
SHRUNK: dict[str, dict[str, dict[str, Any]]] = {
    "smoke": {OMNIGLOT: SMOKE, MINI_IMAGENET: SMOKE},
    "cpu": {
        OMNIGLOT: CPU | {"tasks": 300, "evaluation_tasks": 60, "curve_tasks": 20},
        MINI_IMAGENET: CPU | {"tasks": 100, "evaluation_tasks": 15, "curve_tasks": 0, "side": 24},
    },
    "paper": {OMNIGLOT: {}, MINI_IMAGENET: {}},
}


def cells(options: Options) -> Iterator[Cell]:
    asked: dict[str, Any] = {"tasks": options.tasks, "evaluation_tasks": options.evaluation_tasks}
    chosen = {name: value for name, value in asked.items() if value}
    chosen["transductive"] = not options.non_transductive
    mode = "non-transductive" if options.non_transductive else "transductive"
    for name, protocol in PROTOCOLS.items():
        settings = replace(protocol, **SHRUNK[options.scale][name] | chosen)
        size = None if name == OMNIGLOT else settings.side
        if (images := present([settings.dataset], options, size=size).get(settings.dataset)) is None:
            continue
        variants = dict(METHODS)
        if name == OMNIGLOT and options.scale == "paper":
            variants["search, whole batch"] = SEARCH | {"kept_shots": None}
        if name == OMNIGLOT and options.scale == "cpu":
            del variants["diversity only"]  # the paper has it on mini-ImageNet alone, and here it ends the ablation
        yield Cell(
            name=f"{name}, {mode}",
            stands_for=name,
            data=[images],
            settings=settings,
            variants=variants,
            departures=_departures(settings, protocol),
        )
        if name == OMNIGLOT:
            tasks = options.tasks or {"smoke": 5, "cpu": 60, "paper": 5000}[options.scale]
            settings = replace(settings, tasks=tasks, splits="validate", curve_tasks=0)
            yield Cell(
                name=f"Ablation on validation characters, {mode}",
                data=[images],
                settings=settings,
                variants=ABLATION,
                departures=_departures(settings, protocol),
            )


def _departures(settings: Settings, protocol: Settings) -> str:
    notes = {
        "tasks": "{:,} pre-training tasks for every method, not {:,}",
        "evaluation_tasks": "{:,} evaluation tasks a seed, not {:,}",
        "queries": "{} queries a class, not {}",
        "side": "{} px, not {}",
    }
    pairs = {note: (getattr(settings, name), getattr(protocol, name)) for name, note in notes.items()}
    shrunk = [note.format(*pair) for note, pair in pairs.items() if pair[0] != pair[1]]
    held_out = ["validation classes held out"] if settings.splits != "paper" else []
    return "; ".join([*shrunk, *held_out, "the search has balanced labels and a random head"])


def run(run: Run[Settings]) -> dict[str, float]:
    settings = run.settings
    if run.dry_run:
        settings = replace(settings, evaluation_tasks=1, evaluation_steps=1, curve_tasks=min(settings.curve_tasks, 1))
    splits = load_splits(run.data[0], settings)
    model = placed(reptile_network(settings.dataset, settings.side), run.device)
    steps = settings.tasks // META_BATCH
    reptile = Reptile(model, inner_steps=settings.inner_steps, total_steps=steps, seed=run.seed)

    def score(classes: Tensor, shots: int, tasks: int) -> float:
        return accuracy(reptile, classes, settings, shots=shots, tasks=tasks, seed=run.seed)

    metrics = {}
    if settings.method != "none":
        batch_of = meta_batches(settings, splits.train, model, run.seed)

        def curve() -> float:
            return score(splits.curve, 5, settings.curve_tasks)

        first_weights = copy.deepcopy(model.state_dict())

        def step(index: int) -> Tensor:
            loss = reptile.step(batch_of(index))
            if settings.method == "warm adam":
                model.load_state_dict(first_weights)
            return loss

        on_test_classes = settings.splits == "paper"
        run.fit(
            step,
            steps=steps,
            state={"model": model, "reptile": reptile},
            validate=curve if settings.curve_tasks and not on_test_classes else None,
            monitor=(lambda: {"test": curve()}) if on_test_classes else None,
            evaluations=20 if on_test_classes else 4,
        )
        if settings.splits == "validate":
            metrics["largest_class"] = _largest_class(batch_of(0)["train"][1])

    for name, classes in splits.scored.items():
        for shots in (5,) if name == "validation" else (5, 1):
            metrics[f"{name}_{shots}_shot"] = score(classes, shots, settings.evaluation_tasks)
    if run.seed == 0 and "test" in splits.scored:
        save_examples(reptile, splits.scored["test"], settings, run.artifact("examples.npz"))
    return metrics


def _largest_class(targets: Tensor) -> float:
    return 100 * float(F.one_hot(targets, WAYS).to(torch.float64).mean(1).amax(1).mean())


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    tasks = checked(int, lambda count: count > 0 and not count % META_BATCH, f"a positive multiple of {META_BATCH}")
    add("--tasks", type=tasks, metavar="N", help="pre-training tasks of every method (default: by scale)")
    add("--evaluation-tasks", type=tasks, metavar="N", help="tasks behind each score (default: by scale)")
    add("--non-transductive", action="store_true", help="batch norm sees the support set and one query at a time")


def _row(*figures: float) -> dict[str, float]:
    """In the order of the paper's columns. Table 4 has only the last two."""
    return dict(
        zip(("train_1_shot", "test_1_shot", "train_5_shot", "test_5_shot")[-len(figures) :], figures, strict=True)
    )


# The meta step size falls to 0, which flattens the curve of a run of any length.
_claim = partial(Claim, needs_paper_scale=True)
_ABLATION_ASKS = "Does diversity alone beat no pre-training on mini-ImageNet?"

BENCHMARK = Benchmark(
    name="divergent_fewshot",
    title="Divergent search: 5-way accuracy after pre-training without labels",
    cells=cells,
    run=run,
    metrics={
        "test_5_shot": "5-shot accuracy on test classes (%)",
        "test_1_shot": "1-shot accuracy on test classes (%)",
        "train_5_shot": "5-shot accuracy on training classes (%)",
        "train_1_shot": "1-shot accuracy on training classes (%)",
        "validation_5_shot": "5-shot accuracy on validation classes (%)",
        "largest_class": "Images in a task's largest class, after pre-training (%)",
    },
    seeds={"smoke": 1, "cpu": 3, "paper": 3},
    paper_title="Divergent Search",
    paper={
        (OMNIGLOT, "fixed random labels"): _row(21.11, 20.84, 26.05, 25.60),
        (OMNIGLOT, "random initialization"): _row(34.11, 33.64, 66.28, 64.29),
        (OMNIGLOT, "search"): _row(59.53, 55.79, 80.87, 77.85),
        (OMNIGLOT, "UMTRA, low augmentation"): _row(66.21, 65.26, 85.32, 83.48),
        (OMNIGLOT, "supervised"): _row(98.32, 97.64, 99.54, 99.68),
        (MINI_IMAGENET, "fixed random labels"): _row(25.78, 24.46, 36.97, 32.49),
        (MINI_IMAGENET, "random initialization"): _row(26.02, 24.59, 39.93, 36.52),
        (MINI_IMAGENET, "search"): _row(33.74, 30.90, 47.58, 43.41),
        (MINI_IMAGENET, "UMTRA, low augmentation"): _row(34.13, 31.45, 46.84, 42.15),
        (MINI_IMAGENET, "supervised"): _row(64.24, 50.65, 78.52, 66.33),
        (MINI_IMAGENET, "random search"): _row(32.54, 26.63),
        (MINI_IMAGENET, "diversity only"): _row(46.52, 42.41),
    },
    claims=[
        *(
            _claim(table, cell, variant, "random initialization", metric, question=question, control="random search")
            for table, cell in (("Table 2", OMNIGLOT), ("Table 3", MINI_IMAGENET))
            for variant, metric, question in (
                ("search", "test_5_shot", f"Does the search beat no pre-training in 5-shot accuracy on {cell}?"),
                ("search", "test_1_shot", ""),
                ("fixed random labels", None, ""),
            )
        ),
        _claim("Table 4", MINI_IMAGENET, "random search", "random initialization"),
        _claim("Table 4", MINI_IMAGENET, "diversity only", "random initialization", question=_ABLATION_ASKS),
        _claim("Table 4", MINI_IMAGENET, "search", "diversity only"),
    ],
    add_arguments=add_arguments,
    figures=draw_figures,
    captions={f"{name.lower()}-tsne": f"t-SNE maps of example tasks on {name}, by method" for name in PROTOCOLS}
    | {f"{name.lower()}-curve": f"Each method's accuracy on {name} along pre-training" for name in PROTOCOLS},
)

if __name__ == "__main__":
    main(BENCHMARK)
