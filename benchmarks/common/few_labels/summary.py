"""Gains over the cases, with each baseline at the one setting that is best on the tuning cases."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from common.few_labels.choosing import BUDGETS, CHOSEN, RANDOM
from common.few_labels.methods import LOGISTIC, METHODS, OURS, OURS_ALONE
from common.few_labels.scores import ACCURACY, CALIBRATION, NOISE, key
from common.few_labels.tasks import AWKWARD, SHOTS
from common.harness import Results, Row
from common.harness.intervals import Estimate
from common.harness.plots import plot_gains
from common.harness.summary import changed
from common.harness.tables import table, titled

BEST = "the best baseline of each task"

Tasks = Sequence[int | str]


class Scores:
    """Means over the seeds, by method, case and task."""

    def __init__(self, results: Results) -> None:
        self.results = results
        self.methods = [method for method in METHODS if any(row.variant == method for row in results.rows)]
        self.cases = list(dict.fromkeys(row.cell for row in results.rows))
        self.held_out = list(dict.fromkeys(row.cell for row in results.rows if not row.settings["tunes"]))
        self.settings = {m: chosen_setting([row for row in results.rows if row.variant == m]) for m in self.methods}

    def of(self, method: str, case: str, task: int | str, score: str = ACCURACY) -> float | None:
        if method == BEST:
            found = (self.of(other, case, task) for other in self.methods if OURS not in other)
            return max((value for value in found if value is not None), default=None)
        row = self.results.row(case, method)
        values = row.values(key(score, task, self.settings.get(method, ""))) if row else {}
        return fmean(values.values()) if values else None

    def by_case(self, method: str, tasks: Tasks, *, over: str = "", score: str = ACCURACY) -> dict[str, float]:
        """The mean over those of the tasks that a case has, or the gain `over` another method."""
        found = {}
        for case in self.cases:
            pairs = [(self.of(method, case, task, score), self.of(over, case, task) if over else 0) for task in tasks]
            if gains := [own - other for own, other in pairs if own is not None and other is not None]:
                found[case] = fmean(gains)
        return found


def chosen_setting(rows: list[Row]) -> str:
    prefix = key(ACCURACY, SHOTS[0]) + " at "
    settings = [name.removeprefix(prefix) for name in rows[0].records[0]["metrics"] if name.startswith(prefix)]

    def total(setting: str) -> float:
        tuning = (row.values(key(ACCURACY, shots, setting)) for row in rows if row.settings["tunes"] for shots in SHOTS)
        return sum(sum(values.values()) for values in tuning)

    return max(settings, key=total, default="")


def summary(results: Results) -> str:
    scores = Scores(results)
    gains = {method: list(scores.by_case(method, SHOTS, over=LOGISTIC).values()) for method in (OURS, BEST)}
    if not gains[OURS]:
        return ""
    changes = {f"{OURS} with unlabelled data": Estimate.of(gains[OURS]), BEST: Estimate.of(gains[BEST])}
    return changed("Accuracy (%)", changes, LOGISTIC, f"on average over {len(gains[OURS])} cases")


def tables(results: Results) -> list[str]:
    scores = Scores(results)
    parts = {f"Points gained over {LOGISTIC}, with intervals over the cases, and by labels per class": _gains(scores)}
    if scores.held_out:
        parts[f"The same for the {len(scores.held_out)} held-out cases"] = _gains(scores, held_out=True)
    parts[f"Points that {OURS} gains on awkward tasks, with two labels per class unless stated"] = _awkward(scores)
    parts["Expected calibration error in points, on average and by the number of labels per class"] = _calibration(
        scores
    )
    parts["Accuracy in percent when the samples to label are chosen without knowing their classes"] = _choosing(scores)
    parts["Accuracy in percent, in each case, on average over the numbers of labels"] = _cases(scores)
    return titled(parts)


def plot(results: Results) -> Path:
    scores = Scores(results)
    methods = [method for method in scores.methods if method != LOGISTIC]
    panels = {
        title: {method: list(scores.by_case(method, tasks, over=LOGISTIC).values()) for method in methods}
        for title, tasks in {"1 or 2 labels per class": SHOTS[:2], "4 to 16 labels per class": SHOTS[2:]}.items()
    }
    return plot_gains(results, panels, ours=(OURS, OURS_ALONE))


def _gains(scores: Scores, *, held_out: bool = False) -> str:
    def gains(method: str, tasks: Tasks, over: str) -> list[float]:
        found = scores.by_case(method, tasks, over=over)
        return [gain for case, gain in found.items() if case in scores.held_out or not held_out]

    lines = [
        [
            method if over == LOGISTIC else f"{method} against {over}",
            *_interval_and_worst(gains(method, SHOTS, over)),
            *(_mean(gains(method, [shots], over), "+.1f") for shots in SHOTS),
            scores.settings[method],
        ]
        for method, over in [*((method, LOGISTIC) for method in scores.methods), (OURS, BEST)]
        if gains(method, SHOTS, over)
    ]
    return table(["Method", "Mean", "Worst case", *map(str, SHOTS), "Setting"], lines)


def _awkward(scores: Scores) -> str:
    lines = [
        [task, *(text for over in (LOGISTIC, OURS_ALONE) for text in _interval_and_worst(gains[over]))]
        for task in AWKWARD
        for gains in [{over: list(scores.by_case(OURS, [task], over=over).values()) for over in (LOGISTIC, OURS_ALONE)}]
    ]
    return table(["Task", f"Over {LOGISTIC}", "Worst case", "Over itself without unlabelled data", "Worst case"], lines)


def _calibration(scores: Scores) -> str:
    columns: list[Tasks] = [SHOTS, *([shots] for shots in SHOTS), AWKWARD]
    names = {OURS: (OURS, CALIBRATION), OURS_ALONE: (OURS_ALONE, CALIBRATION), "Sampling noise alone": (OURS, NOISE)}
    lines = [
        [name, *(_mean(scores.by_case(method, tasks, score=score).values()) for tasks in columns)]
        for name, (method, score) in names.items()
    ]
    return table(["Method", "Mean", *map(str, SHOTS), "Awkward tasks"], lines)


def _choosing(scores: Scores) -> str:
    lines = [
        [
            budget,
            *(_mean(scores.by_case(method, [budget]).values()) for method in (CHOSEN, RANDOM)),
            *_interval_and_worst(list(scores.by_case(CHOSEN, [budget], over=RANDOM).values())),
        ]
        for budget in BUDGETS
    ]
    return table(["Budget", "rows_to_label", "Random", "Gain", "Worst case"], lines)


def _cases(scores: Scores) -> str:
    methods = sorted(scores.methods, key=lambda method: method != OURS)
    found = [scores.by_case(method, SHOTS) for method in methods]
    lines = [
        [case + " (held out)" * (case in scores.held_out), *(f"{f[case]:.1f}" if case in f else "" for f in found)]
        for case in scores.cases
    ]
    return table(["Case", *methods], lines)


def _mean(values: Iterable[float], style: str = ".1f") -> str:
    return format(fmean(listed), style) if (listed := list(values)) else ""


def _interval_and_worst(gains: list[float]) -> list[str]:
    return [f"{Estimate.of(gains):+.1f}", f"{min(gains):+.1f}"] if gains else ["", ""]
