"""The stored scores, by method and draw."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from statistics import fmean

from common.harness import Results
from common.harness.storage import Record
from common.shift.methods import METHODS, NONE
from common.shift.metrics import ACCURACY, FRESH
from common.shift.settings import TUNING


@dataclass(frozen=True)
class Case:
    """One draw."""

    family: str
    features: str
    source: str
    target: str
    mix: str
    seed: int

    @property
    def shifted(self) -> bool:
        return self.source != self.target

    @property
    def held_out(self) -> bool:
        return self.family not in TUNING

    @property
    def pair(self) -> tuple[str, ...]:
        return self.family, self.features, self.source, self.target

    @property
    def group(self) -> tuple[str, str, bool, str]:
        return self.family, self.features, self.shifted, self.mix


Scores = dict[Case, float]


def by_method(results: Results, metric: str = ACCURACY) -> dict[str, Scores]:
    """Only accuracy is stored for each draw. For another metric, a draw has the mean of its group and seed."""
    found: dict[str, Scores] = defaultdict(dict)
    for record in results.records:
        settings, stored = record["settings"], gains_in(record, results)
        method = record["variant"] if record["cell"].endswith("search") else settings["method"]
        for name in (name for name in stored if "→" in name):
            source, target, mix = name.replace("→", "/").split("/")
            case = Case(settings["family"], settings["features"], source, target, mix, record["seed"])
            key = name if metric == ACCURACY else f"{'shift' if case.shifted else 'no shift'}/{mix}/{metric}"
            if key in stored:
                found[method][case] = stored[key]
    return {method: found[method] for method in METHODS if method in found} | found  # in the order of METHODS


def gains_in(record: Record, results: Results) -> dict[str, float]:
    """The metrics as `running.run` gives them. Files of earlier releases hold accuracies, by `pair/mix/part`."""
    if "points" in record["metrics"]:
        return record["metrics"]
    old_head, found = results.row(record["cell"], NONE), defaultdict(list)
    assert old_head is not None
    for name in (name for name in record["metrics"] if "→" in name):
        pair, mix, part = name.split("/")
        shift = "shift" if len(set(pair.split("→"))) > 1 else "no shift"
        before = 0 if record["variant"] == NONE else old_head.values(name)[record["seed"]]
        found[f"{shift}/{mix}/{FRESH}" if part == FRESH else f"{pair}/{mix}"].append(record["metrics"][name] - before)
    return {name: round(fmean(scores), 2) for name, scores in found.items()}


def minus(scores: Scores, others: Scores) -> Scores:
    """On the cases that both have."""
    return {case: score - others[case] for case, score in scores.items() if case in others}


def only(scores: Scores, **wanted: object) -> Scores:
    return {c: score for c, score in scores.items() if all(getattr(c, name) == wanted[name] for name in wanted)}


def means(scores: Scores, key: Callable[[Case], Hashable] = lambda case: case.pair) -> list[float]:
    grouped = defaultdict(list)
    for case, score in scores.items():
        grouped[key(case)].append(score)
    return [fmean(group) for group in grouped.values()]
