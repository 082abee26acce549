"""Table 2.1 of Uniform Priors: MAML, matching and prototypical networks, with and without the regularizer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

from common.harness import Benchmark, Cell, Claim, Options, main
from common.meta.fewshot import Settings, run
from common.meta.optimization import Schedule
from common.optional_data import present
from common.own_weight import with_weight_flag

# Each set's source in the data layer, and the side of its images.
DATASETS = {
    "Omniglot": ("omniglot_vinyals", 28),
    "Double MNIST": ("mnist", 64),
    "CIFAR-FS": ("cifar_fs", 32),
    "mini-ImageNet": ("mini_imagenet", 84),
}
PAPER_CELLS = list(product(DATASETS, (1, 5), ("MAML", "matching", "prototypical")))

PAIR: dict[str, dict[str, Any]] = {"plain": {}, "UR": {"penalty": "uniformity"}}
RIVALS: dict[str, dict[str, Any]] = {
    "dropout": {"dropout": 0.1},
    "L2": {"weight_decay": 5e-4},
    "U-A": {"penalty": "uniformity-alignment"},
}
CONTROL: dict[str, dict[str, Any]] = {"feature L2": {"penalty": "feature L2"}}
ALL = PAIR | RIVALS | CONTROL

# At the cpu scale, these three train for longer than the rest.
LONGER_CELLS: dict[tuple[str, int, str], dict[str, Any]] = {
    ("Omniglot", 1, "prototypical"): {"strided": True, "training_ways": 60, "tasks": 1, "queries": 1}
    | {"schedule": Schedule(steps=1500, lr=5e-3)},
    ("Omniglot", 1, "MAML"): {"strided": True, "width": 32, "tasks": 8, "queries": 2}
    | {"schedule": Schedule(steps=1800, lr=1e-2), "validation_tasks": 60, "test_tasks": 1000},
    ("CIFAR-FS", 1, "matching"): {"width": 32, "tasks": 4, "queries": 5, "schedule": Schedule(steps=3200, lr=3e-3)},
}
# By learner and shots. A step has about a hundred images.
SHORT: dict[tuple[str, int], dict[str, Any]] = {
    ("MAML", 1): {"tasks": 4, "queries": 3},
    ("MAML", 5): {"tasks": 2, "queries": 5},
    ("matching", 1): {"tasks": 4, "queries": 4},
    ("matching", 5): {"tasks": 2, "queries": 5},
    ("prototypical", 1): {"tasks": 1, "training_ways": 20, "queries": 4},
    ("prototypical", 5): {"tasks": 1, "training_ways": 10, "queries": 5},
}

# Accuracy: the paper gives Omniglot and Double MNIST as error rates. Cells missing from our copy of it are left out.
FIGURES: dict[tuple[str, int, str], dict[str, float]] = {
    ("CIFAR-FS", 1, "MAML"): {"plain": 52.1, "UR": 52.9},
    ("CIFAR-FS", 5, "MAML"): {"plain": 67.1, "UR": 67.1},
    ("Omniglot", 1, "matching"): {"UR": 98.3},
    ("Omniglot", 5, "matching"): {"UR": 99.1},
    ("Double MNIST", 1, "matching"): {"UR": 96.8},
    ("Double MNIST", 5, "matching"): {"UR": 97.7},
    ("CIFAR-FS", 1, "matching"): {"dropout": 45.3, "L2": 46.9, "U-A": 47.3, "UR": 49.3},
    ("CIFAR-FS", 5, "matching"): {"dropout": 63.0, "L2": 63.0, "U-A": 63.1, "UR": 63.1},
    ("mini-ImageNet", 1, "matching"): {"plain": 43.2, "UR": 47.1},
    ("mini-ImageNet", 5, "matching"): {"plain": 50.3, "UR": 53.1},
    ("Omniglot", 1, "prototypical"): {"plain": 98.4, "dropout": 98.1, "L2": 98.4, "U-A": 98.5, "UR": 98.8},
    ("Omniglot", 5, "prototypical"): {"plain": 99.6, "dropout": 99.5, "L2": 99.6, "U-A": 99.6, "UR": 99.6},
    ("Double MNIST", 1, "prototypical"): {"plain": 98.7, "dropout": 98.6, "L2": 98.7, "U-A": 98.8, "UR": 99.0},
    ("Double MNIST", 5, "prototypical"): {"plain": 99.8, "dropout": 99.5, "L2": 99.7, "U-A": 99.8, "UR": 99.8},
    ("CIFAR-FS", 1, "prototypical"): {"plain": 52.4, "dropout": 51.9, "L2": 52.5, "U-A": 52.6, "UR": 52.6},
    ("CIFAR-FS", 5, "prototypical"): {"plain": 67.1, "dropout": 66.0, "L2": 66.3, "U-A": 66.3, "UR": 66.8},
    ("mini-ImageNet", 1, "prototypical"): {"plain": 45.4, "dropout": 44.8, "L2": 45.0, "U-A": 45.4, "UR": 46.8},
    ("mini-ImageNet", 5, "prototypical"): {"plain": 61.3, "dropout": 61.2, "L2": 61.4, "U-A": 61.8, "UR": 64.4},
}


def cell_name(dataset: str, shots: int, learner: str) -> str:
    return f"{dataset} {shots}-shot, {learner}"


def claims() -> Iterator[Claim]:
    """That the regularizer beats each other row, except where the paper's own figures show no gain."""
    for key in PAPER_CELLS:
        figures = FIGURES.get(key, {})
        for baseline in ("plain", *(rival for rival in RIVALS if rival in figures)):
            if baseline not in figures or figures["UR"] > figures[baseline]:
                question = "Does the regularizer raise few-shot accuracy?" if baseline == "plain" else ""
                yield Claim("Table 2.1", cell_name(*key), "UR", baseline, question=question)


def departures(settings: Settings, shrunk: bool) -> str:
    notes = ["transductive batch norm, as in torchmeta's example"] if settings.learner == "MAML" else []
    if shrunk:
        notes.append(
            f"{settings.width} channels at {settings.side} px; {settings.schedule.steps:,} steps of {settings.tasks} × "
            f"{settings.training_ways} classes × {settings.shots + settings.queries} images, "
            f"at a rate falling from {settings.schedule.lr:g}"
        )
    if settings.strided:
        notes.append("strided convolutions instead of pooling")
    if shrunk and settings.dataset == "Omniglot":
        notes.append("only training classes are rotated")
    if settings.dataset == "Double MNIST":
        notes.append(f"built from MNIST, {settings.numbers_a_class:,} images a class")
    return "; ".join(notes)


def short(dataset: str, shots: int, learner: str) -> dict[str, Any]:
    """The settings of a run of about half a minute."""
    small: dict[str, Any] = {"strided": True, "width": 32, "side": min(DATASETS[dataset][1], 32)}
    small |= SHORT[learner, shots] | {"numbers_a_class": 200}
    if learner == "MAML":
        return small | {"schedule": Schedule(steps=600, lr=1e-2), "validation_tasks": 30, "test_tasks": 500}
    return small | {"schedule": Schedule(steps=1200, lr=5e-3), "validation_tasks": 300}


def planned(scale: str) -> Iterator[tuple[tuple[str, int, str], dict[str, Any], dict[str, Any]]]:
    """Each cell's data set, shots and learner; its variants; and the settings that shrink it."""
    if scale == "paper":
        for key in PAPER_CELLS:
            yield key, PAIR | CONTROL if "MAML" in key else ALL, {}
    elif scale == "cpu":
        for key in dict.fromkeys([*LONGER_CELLS, *PAPER_CELLS]):
            rivals = {name: RIVALS[name] for name in RIVALS if name in FIGURES.get(key, {})}
            variants = ALL if key == ("Omniglot", 1, "prototypical") else PAIR | rivals
            yield key, variants, (LONGER_CELLS.get(key) or short(*key)) | {"rotated_splits": ("train",)}
    else:
        tiny: dict[str, Any] = {"width": 8, "side": 16, "tasks": 2, "queries": 3, "rotated_splits": ("train",)}
        tiny |= {"schedule": Schedule(steps=4, lr=1e-2), "validation_tasks": 2, "test_tasks": 10, "numbers_a_class": 20}
        yield ("Omniglot", 1, "prototypical"), ALL, tiny
        yield ("Double MNIST", 5, "prototypical"), PAIR, tiny
        yield ("CIFAR-FS", 1, "MAML"), PAIR, tiny | {"strided": True}
        yield ("mini-ImageNet", 5, "matching"), PAIR, tiny


def cells(options: Options) -> Iterator[Cell]:
    load = cache(lambda source, side: present([source], options, size=None if source == "mnist" else side))
    for (dataset, shots, learner), variants, shrunk in planned(options.scale):
        source, side = DATASETS[dataset]
        settings = replace(Settings(dataset=dataset, shots=shots, learner=learner, side=side), **shrunk)
        if found := load(source, settings.side):
            yield Cell(
                name=cell_name(dataset, shots, learner),
                data=[found[source]],
                settings=settings,
                variants=variants,
                departures=departures(settings, bool(shrunk)),
            )


BENCHMARK = Benchmark(
    name="meta_fewshot",
    title="Five-way few-shot learning with uniformity regularization (UR) and other regularizers",
    cells=cells,
    run=run,
    metrics={"accuracy": "Accuracy on test classes (%)"},
    paper={(cell_name(*key), variant): figure for key, row in FIGURES.items() for variant, figure in row.items()},
    claims=list(claims()),
)
BENCHMARK = with_weight_flag(BENCHMARK)

if __name__ == "__main__":
    main(BENCHMARK)
