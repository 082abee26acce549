"""The tables and the plot of augmented_fewshot.py."""

from pathlib import Path

from matplotlib.figure import Figure

from common.augmented.cells import MINI_IMAGENET, OMNIGLOT
from common.harness import Results
from common.harness.results import Row
from common.harness.wide_table import wide_table

_SHOTS = {"1-shot": "1-shot", "5-shot": "5-shot"}
_COLUMNS = _SHOTS | {
    "20-way 1-shot": "20-way 1-shot",
    "20-way 5-shot": "20-way 5-shot",
    "1-shot, no Uniformizer": "1-shot, no Uniformizer",
    "5-shot, no Uniformizer": "5-shot, no Uniformizer",
    "validation": "1-shot on validation classes",
    "seconds": "Training (s)",
}
_LITERATURE, _KINDS = "train_encoder on the literature's sets", "train_encoder on other kinds of images"
_REGULARIZERS, _OPTIONS = "train_encoder with a regularizer", "The options of AugmentedViews, in a plain loop"


def _subject(row: Row) -> str:
    if "method" not in row.records[0]["settings"]:
        return _OPTIONS
    if row.cell.startswith((OMNIGLOT, MINI_IMAGENET)):
        return _LITERATURE
    return _REGULARIZERS if row.cell.startswith("Regularizers") else _KINDS


def tables(results: Results) -> list[str]:
    return [
        f"{subject}. Accuracy in percent ± s.d., 5-way unless named:\n\n"
        + wide_table(results, rows, _COLUMNS, compared=list(_SHOTS))
        for subject in (_LITERATURE, _KINDS, _REGULARIZERS, _OPTIONS)
        if (rows := [row for row in results.rows if _subject(row) == subject])
    ]


def plot(results: Results) -> Path:
    rows = [row for row in results.rows if _subject(row) in (_LITERATURE, _KINDS)] or results.rows
    cells = list(dict.fromkeys(row.cell for row in rows))
    figure = Figure(figsize=(9, 1.6 + 0.35 * len(cells)), layout="constrained")
    axes = figure.subplots()
    for index, variant in enumerate(dict.fromkeys(row.variant for row in rows)):
        points = [(row.estimate("5-shot").mean, cells.index(row.cell)) for row in rows if row.variant == variant]
        axes.plot(*zip(*points, strict=True), "|x^osDv"[index % 7], label=variant)
    axes.set(yticks=range(len(cells)), yticklabels=cells, xlabel="5-way 5-shot accuracy (%), mean over seeds")
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel(rows[0].records[0]["command"], fontsize=7)
    figure.savefig(results.figure(), dpi=100)
    return results.figure()
