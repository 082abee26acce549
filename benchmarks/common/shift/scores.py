"""The stored accuracies, by method and case, and paired differences between them."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from statistics import fmean

from common.harness import Results

HELD_OUT = frozenset({"cartoon", "blur"})


@dataclass(frozen=True)
class Case:
    family: str
    features: str
    source: str
    target: str
    mix: str
    part: str
    seed: int

    @property
    def shifted(self) -> bool:
        return self.source != self.target

    @property
    def held_out(self) -> bool:
        return not HELD_OUT.isdisjoint((self.source, self.target))

    @property
    def pair(self) -> tuple[str, ...]:
        return self.family, self.features, self.source, self.target

    @property
    def group(self) -> tuple[str, str, bool, str, str]:
        return self.family, self.features, self.shifted, self.mix, self.part


Scores = dict[Case, float]


def by_method(results: Results) -> dict[str, Scores]:
    found: dict[str, Scores] = defaultdict(dict)
    for record in results.records:
        settings = record["settings"]
        for name, value in record["metrics"].items():
            if "→" in name:
                source, target, mix, part = name.replace("→", "/").split("/")
                case = Case(settings["family"], settings["features"], source, target, mix, part, record["seed"])
                found[record["variant"]][case] = value
    return dict(found)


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
