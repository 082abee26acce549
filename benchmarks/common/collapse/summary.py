"""Each method's mean gain on new classes and its worst loss, and the default's gains case by case."""

from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from common.collapse.cases import CASES, FEW_CLASSES, HELD_OUT, TUNING
from common.collapse.training import OF_NEW_CLASSES, OF_THE_TASK
from common.harness import Results, Row
from common.harness.gains import Gains, gains_of, mean_gain
from common.harness.plots import plot_gains
from common.harness.tables import describe_difference, describe_mean, table, titled

PLAIN, DEFAULT, FROZEN = "none", "default", "frozen"
TUNED, LONG = ", tuning", ", ten times the steps"  # endings of the cells' names
SCORES = OF_NEW_CLASSES | OF_THE_TASK
_LEGEND = (
    'Figures are points gained over the plain model. Recall@1 and 5-shot accuracy are on new classes. "Own classes" '
    "is the task's own score on unseen samples, which is accuracy, Recall@1 in metric learning, or explained variance "
    'in the regression. "Distorted" is that accuracy after shifts, rotations and scaling, and "New domain" is accuracy '
    'on the other digit dataset, or on cartoons and sketches. "Active steps" are those on which the regularizer acted.'
)
_GROUPS = {
    "Tuning cases": (TUNING, ""),
    "Held-out cases": (HELD_OUT, ""),
    "Tuning cases, at ten times the steps": (TUNING, LONG),
    "Held-out cases, at ten times the steps": (HELD_OUT, LONG),
    "The search for settings": (TUNING, TUNED),
}


def _groups(results: Results) -> Iterator[tuple[str, list[Row]]]:
    for title, (cases, ending) in _GROUPS.items():
        if rows := [row for row in _trained(results) if row.cell in {name + ending for name in cases}]:
            yield title, rows


def _trained(results: Results) -> list[Row]:
    return [row for row in results.rows if row.variant != FROZEN]


def case_of(row: Row) -> str:
    return row.records[0]["settings"]["case"]


def gains_after_few_classes(rows: list[Row], metric: str) -> dict[str, Gains]:
    return gains_of([row for row in rows if row.values(metric) and CASES[case_of(row)].labels <= FEW_CLASSES], metric)


def tables(results: Results) -> list[str]:
    parts = [_LEGEND]
    for title, rows in _groups(results):
        found = {f"Mean gain after training on at most {FEW_CLASSES} classes": _means(results, rows)}
        lines = [_gains(results, row) for row in rows if row.variant == DEFAULT]
        found["The default's gain in each case"] = table(["Case", *SCORES.values(), "Active steps (%)"], lines)
        found["Each method's worst change in any score and case"] = _worst(results, rows)
        parts += [f"### {title}", *titled(found)]
    return [*parts, *_beside_frozen(results)]


def _beside_frozen(results: Results) -> list[str]:
    cases, variants = [row.cell for row in results.rows if row.variant == FROZEN], (FROZEN, PLAIN, DEFAULT)
    recall = {(row.cell, row.variant): row.estimate("recall@1") for row in results.rows if row.cell in cases}
    lines = [
        [case, *(describe_mean(recall[case, v]) if (case, v) in recall else "" for v in variants)] for case in cases
    ]
    found = table(["Case", "Frozen", "Fine-tuned", "With the default"], lines)
    title = "Recall@1 on new classes, before and after one added layer is trained"
    return ["### Pretrained features", *titled({title: found})] if cases else []


def _gains(results: Results, row: Row) -> list[str]:
    gains = (describe_difference(results.difference(row, metric)) if row.values(metric) else "" for metric in SCORES)
    return [case_of(row), *gains, f"{row.estimate('acting').mean:.0f}"]


def _means(results: Results, rows: list[Row]) -> str:
    by_metric = {metric: gains_after_few_classes(rows, metric) for metric in SCORES}
    lines = []
    for variant in dict.fromkeys(row.variant for row in rows if row.baseline):
        means = [mean_gain(found[variant]) if variant in found else None for found in by_metric.values()]
        lines += [[variant, *map(describe_difference, means)]] * any(means)
    return table(["Method", *SCORES.values()], lines)


def _worst(results: Results, rows: list[Row]) -> str:
    changes: dict[str, list[tuple[float, str]]] = {}
    for row in rows:
        for metric, label in SCORES.items():
            if row.values(metric) and (gain := results.difference(row, metric)):
                changes.setdefault(row.variant, []).append((gain.mean, f"{case_of(row)}: {label}"))
    worst = {variant: min(each) for variant, each in changes.items()}
    return table(["Method", "Change", "Where"], [[name, f"{by:+.1f}", where] for name, (by, where) in worst.items()])


def plot(results: Results) -> Path:
    rows = [row for row in _trained(results) if not row.cell.endswith((TUNED, LONG))] or results.rows
    panels = {}
    for metric, label in SCORES.items():
        if found := gains_of([row for row in rows if row.values(metric)], metric):
            panels[label] = {name: [fmean(cell.values()) for cell in gains.values()] for name, gains in found.items()}
    return plot_gains(results, panels, ours=[DEFAULT])
