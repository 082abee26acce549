"""The tables of augmented_fewshot.py."""

from common.augmented.cells import HELD_OUT, MINI_IMAGENET, OMNIGLOT, OURS, TUNING
from common.harness import Results, Row
from common.harness.summary import mean_change
from common.harness.tables import wide_table

_SHOTS = ("5-shot", "1-shot")
_ACCURACIES = [form.format(shots) for form in ("{}", "20-way {}", "{}, no Uniformizer") for shots in _SHOTS]
_COLUMNS = {name: name for name in _ACCURACIES} | {
    "validation": "1-shot on validation classes",
    "seconds": "Training (s)",
}
_LITERATURE, _KINDS = "The standard datasets", "Other kinds of images"
_REGULARIZERS, _OPTIONS = "Adding a regularizer", "The options of AugmentedViews, in a plain loop"


def _subject(row: Row) -> str:
    if "method" not in row.settings:
        return _OPTIONS
    if row.cell.startswith((OMNIGLOT, MINI_IMAGENET)):
        return _LITERATURE
    return _REGULARIZERS if row.cell.startswith("Regularizers") else _KINDS


def summary(results: Results) -> str:
    kinds = [row.cell for row in results.rows if row.cell.endswith((TUNING, HELD_OUT))]
    return mean_change(results, [OURS, "untrained encoder"], "5-shot", kinds)


def tables(results: Results) -> list[str]:
    def on(subject: str) -> str:
        return wide_table(results, [row for row in results.rows if _subject(row) == subject], _COLUMNS, compared=_SHOTS)

    subjects = _LITERATURE, _KINDS, _REGULARIZERS, _OPTIONS
    found = [f"### {subject}\n\n{text}" for subject in subjects if (text := on(subject))]
    return ["Scores are accuracies in percent, on 5-way tasks unless a column says otherwise.", *found]
