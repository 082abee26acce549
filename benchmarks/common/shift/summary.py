"""The tables and the plot. A mean counts each pair of domains once, and its interval is over those pairs."""

from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import fmean

from common.harness import Results
from common.harness.intervals import Estimate
from common.harness.plots import plot_gains
from common.harness.summary import changed
from common.harness.tables import table, titled
from common.shift.methods import NONE, OURS, OURS_CHOSEN, OURS_RANDOM, SOURCE_SHARES, chooser
from common.shift.metrics import CALIBRATION, ERRORS, FRESH, UNKNOWNS
from common.shift.running import OWN_CALIBRATION
from common.shift.scores import Case, Scores, by_method, means, minus, only
from common.shift.settings import MIXES

_ALL_OURS = (OURS, SOURCE_SHARES, OURS_CHOSEN, OURS_RANDOM)
_LEGEND = (
    "Each figure is in points, against the old head on the same rows. A group is one data set, model and class mix, "
    'with or without a shift. "Behind ours" compares with adapt_head, with rows_to_label where the method gets labels, '
    "on the draws that both ran. Use it for a method that lacks some pairs or mixes."
)


def summary(results: Results) -> str:
    clauses = []
    for ours, labels in ((OURS, "without labels"), (OURS_CHOSEN, "with labels")):
        if found := with_rivals(results, ours):
            rivals = sorted(found.keys() - {ours}, key=lambda method: (fmean(means(found[method])), method))
            changes = {method: Estimate.of(means(found[method])) for method in (ours, *rivals[-1:])}
            clauses.append(changed("Accuracy (%)", changes, NONE, f"over {changes[ours].count} pairs, {labels}"))
    return ". ".join(clauses)


def with_rivals(results: Results, ours: str) -> dict[str, Scores]:
    """The gains under a shift of `ours`, and of the baselines that got as many labels and ran on the same draws."""
    gains = {method: only(scores, shifted=True) for method, scores in by_method(results).items()}
    return {
        method: scores
        for method, scores in gains.items()
        if scores.keys() == gains.get(ours, {}).keys() and bool(chooser(method)) == bool(chooser(ours))
        if method == ours or method not in (NONE, *_ALL_OURS)
    }


def tables(results: Results) -> list[str]:
    parts = {}
    for title, held_out in (("Held-out cases", True), ("Tuning cases", False)):
        parts[f"{title}, accuracy gained under a shift"] = _accuracy(results, held_out)
        parts[f"{title}, change in confidence, with and without a shift"] = _confidence(results, held_out)
    parts["The old head's accuracy in percent, and the gains, under a shift and over all mixes"] = _by_data(results)
    return [_LEGEND, *titled(parts)]


def plot(results: Results) -> Path:
    gains = {method: only(scores, shifted=True) for method, scores in by_method(results).items() if method != NONE}
    panels = {mix.capitalize(): {method: means(only(gains[method], mix=mix)) for method in gains} for mix in MIXES}
    return plot_gains(results, panels, ours=_ALL_OURS)


def _accuracy(results: Results, held_out: bool) -> str:
    gains, fresh, lines = by_method(results), by_method(results, FRESH), []
    for method in gains:
        every, ours = only(gains[method], held_out=held_out), OURS_CHOSEN if chooser(method) else OURS
        if method != NONE and (shifted := only(every, shifted=True)):
            lines.append(
                [
                    method,
                    str(len(means(shifted))),
                    *(_mean(only(shifted, mix=mix)) for mix in MIXES),
                    _interval(shifted),
                    _mean(only(fresh[method], held_out=held_out, shifted=True)),
                    "" if method == ours else _interval(minus(gains.get(ours, {}), shifted)),
                    _mean(only(every, shifted=False)),
                    _worst_group(every, min),
                    f"{min(every.values()):+.1f}",
                ]
            )
    rest = ["Mean [95%]", "Fresh rows", "Behind ours", "No shift", "Worst group", "Worst draw"]
    return table(["Method", "Pairs", *map(str.capitalize, MIXES), *rest], lines)


def _confidence(results: Results, held_out: bool) -> str:
    own = by_method(results, OWN_CALIBRATION)
    changes = [(by_method(results, m), worst) for m, worst in ((CALIBRATION, max), (ERRORS, min), (UNKNOWNS, min))]
    lines = []
    for method in own:
        if errors := only(own[method], held_out=held_out):
            lines.append([method, _mean(errors, ".1f"), _worst_group(errors, max, ".1f")])
            for change, worst in changes:
                scores = {} if method == NONE else only(change.get(method, {}), held_out=held_out)
                lines[-1] += [_mean(scores), _worst_group(scores, worst)]
    metrics = ("Calibration error", "Its change", "AUROC for errors", "AUROC for unknown classes")
    return table(["Method", *(title for metric in metrics for title in (metric, "Worst group"))], lines)


def _by_data(results: Results) -> str:
    gains, lines = by_method(results), []
    shown = [method for method in (OURS, OURS_CHOSEN) if method in gains]
    for case in {_data(case): case for case in only(gains.get(NONE, {}), shifted=True)}.values():
        of = (
            {c: s for c, s in gains[method].items() if c.shifted and _data(c) == _data(case)}
            for method in (NONE, *shown)
        )
        lines.append([_data(case), _mean(next(of), ".1f"), *map(_mean, of)])
    return table(["Data", "Old head", *shown], lines)


def _data(case: Case) -> str:
    return f"{case.family}, {case.target if case.held_out else case.features}"


def _mean(scores: Scores, style: str = "+.1f") -> str:
    return format(fmean(means(scores)), style) if scores else ""


def _interval(scores: Scores) -> str:
    return f"{Estimate.of(means(scores)):+.1f}" if scores else ""


def _worst_group(scores: Scores, worst: Callable[[Iterable[float]], float], style: str = "+.1f") -> str:
    return format(worst(means(scores, lambda case: case.group)), style) if scores else ""
