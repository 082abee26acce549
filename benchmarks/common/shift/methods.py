"""Every method by its name, and which of them run on which cases."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

from torch import Tensor

import uniform_prior
from common import digits
from common.shift import feature_baselines, label_baselines, network_baselines
from common.shift.settings import FROZEN, LONG_TAIL, PACS, QUARTER, SAME, TUNING, Settings
from common.shift.task import Method, Task

NONE, OURS, SOURCE_SHARES = "none", "adapt_head", 'adapt_head, "source"'
OURS_CHOSEN, OURS_RANDOM = "adapt_head, rows_to_label", "adapt_head, random rows"
_TUNE, _REFIT = "tuned head", "logistic regression"
_NEED_NORMS = ("AdaBN", "TENT")


def _ours(task: Task, **options: Any) -> Sequence[Tensor]:
    source, adapted, fresh = task.features()
    if task.labels:
        options["labels"] = task.labels
    new_head = uniform_prior.adapt_head(task.head, source, adapted, **options)
    return new_head(adapted), new_head(fresh)


def _on_features(method: Callable[..., Sequence[Tensor]]) -> Method:
    return lambda task, **options: method(task.head, *task.features(), **options)


METHODS: dict[str, Method] = {
    NONE: _on_features(feature_baselines.unchanged),
    OURS: _ours,
    SOURCE_SHARES: partial(_ours, class_shares="source"),
    "centring": _on_features(feature_baselines.centring),
    "T3A": _on_features(feature_baselines.t3a),
    "LAME": _on_features(feature_baselines.lame),
    "CORAL": _on_features(feature_baselines.coral),
    "StatA": _on_features(feature_baselines.stata),
    "AdaBN": network_baselines.adabn,
    "TENT": network_baselines.tent,
    "SHOT": network_baselines.shot,
    "ADDA": network_baselines.adda,
    OURS_CHOSEN: _ours,
    OURS_RANDOM: _ours,
    f"{_TUNE}, TypiClust": label_baselines.tune_head,
    f"{_TUNE}, random rows": label_baselines.tune_head,
    f"{_REFIT}, TypiClust": label_baselines.refit,
    f"{_REFIT}, random rows": label_baselines.refit,
}

_CHOOSERS: dict[str, Callable[[Tensor, int], Any]] = {
    "rows_to_label": lambda rows, count: uniform_prior.rows_to_label(rows, count),
    "TypiClust": label_baselines.typiclust,
    "random rows": label_baselines.random_rows,
}
_SEARCHED: dict[str, dict[str, Sequence[Any]]] = {
    "StatA": {"anchors": ("means", "weights"), "centred": (False, True), "alpha": (1, 100), "temperature": (50, 200)},
    _TUNE: {"lr": (0.1, 0.3, 1, 3), "centre": ("source", "target")},
    _REFIT: {"strength": (1, 10, 100), "weight": (10, 100, 1000)},
}


def chooser(method: str) -> Callable[[Tensor, int], Any] | None:
    """What picks the rows to label, which the end of a method's name says. None if it gets no labels."""
    return _CHOOSERS.get(method.partition(", ")[2])


def variants(settings: Settings, *, full: bool) -> dict[str, dict[str, Any]]:
    """Unless `full`, the methods that run a ResNet get 4 of PACS's 12 pairs a seed."""
    found: dict[str, dict[str, Any]] = {name: {"method": name} for name in METHODS}
    for name in (SOURCE_SHARES, *_NEED_NORMS, "ADDA"):
        found[name]["mixes"] = (SAME, LONG_TAIL, QUARTER)
    found["SHOT"]["mixes"] = (SAME, LONG_TAIL)
    found["SHOT, partial set"] = {"method": "SHOT", "mixes": (QUARTER,), "options": {"partial_set": True}}
    for variant in found.values():
        variant["all_pairs"] = full or settings.family != PACS or not runs_network(variant["method"], settings)
    has_norms = settings.family in TUNING and settings.backbone != digits.LENET  # held-out cases keep only features
    return {name: variant for name, variant in found.items() if has_norms or name not in _NEED_NORMS}


def searched_variants() -> dict[str, dict[str, Any]]:
    """Every setting that is tried for a baseline, on one target for each source."""
    found: dict[str, dict[str, Any]] = {NONE: {}}
    for method in METHODS:
        if grid := _SEARCHED.get(method.partition(", ")[0]):
            for options in (dict(zip(grid, values, strict=True)) for values in product(*grid.values())):
                found[f"{method} {options}"] = {"method": method, "options": options, "all_pairs": False}
    return found


def runs_network(method: str, settings: Settings) -> bool:
    return method in _NEED_NORMS or (settings.features != FROZEN and method in ("SHOT", "ADDA"))
