"""The tables of augmented_fewshot.py."""

from common.augmented.cells import HELD_OUT, MINI_IMAGENET, OMNIGLOT, OURS, TUNING
from common.harness import Results, Row
from common.harness.summary import mean_change
from common.harness.tables import titled, wide_table

_SHOTS = ("1-shot", "5-shot")
_ACCURACIES = [form.format(shots) for form in ("{}", "20-way {}", "{}, no Uniformizer") for shots in _SHOTS]
_COLUMNS = {name: name for name in _ACCURACIES} | {
    "validation": "1-shot on validation classes",
    "seconds": "Training (s)",
}
_LITERATURE, _KINDS = "train_encoder on the literature's sets", "train_encoder on other kinds of images"
_REGULARIZERS, _OPTIONS = "train_encoder with a regularizer", "The options of AugmentedViews, in a plain loop"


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
    return titled({f"{subject}. Accuracy in percent ± s.d., 5-way unless named": on(subject) for subject in subjects})
