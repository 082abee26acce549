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
    "Figures are points gained over the old head on the same samples, and intervals are over the pairs of domains. A "
    'group is one dataset, model and class mix, with or without a shift. "Our lead" is that of adapt_head with as many '
    "labels, on the draws that both methods ran, so it is the fair comparison for a method that lacks some of them."
)


def summary(results: Results) -> str:
    clauses = []
    for ours, labels in ((OURS, "without labels"), (OURS_CHOSEN, "with 20 labels")):
        if found := with_rivals(results, ours):
            name = f"adapt_head {labels}"
            rivals = sorted(found.keys() - {ours}, key=lambda method: (fmean(means(found[method])), method))
            changes = {name: Estimate.of(means(found[ours]))}
            changes |= {f"the best baseline ({best})": Estimate.of(means(found[best])) for best in rivals[-1:]}
            where = f"on average over {changes[name].count} pairs of domains"
            clauses.append(changed("Accuracy (%)", changes, "the old head", where))
    return ". In the same runs, ".join(clauses)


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
    for title, held_out in (("held-out cases", True), ("tuning cases", False)):
        parts[f"Accuracy gained under a shift in the {title}, on average and by class mix"] = _accuracy(
            results, held_out
        )
        parts[f"Quality of the confidence in the {title}, with and without a shift"] = _confidence(results, held_out)
    parts["The old head's accuracy in percent under a shift, and the points that adapt_head gains"] = _by_data(results)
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
                    _interval(shifted),
                    "" if method == ours else _interval(minus(gains.get(ours, {}), shifted)),
                    *(_mean(only(shifted, mix=mix)) for mix in MIXES),
                    _mean(only(fresh[method], held_out=held_out, shifted=True)),
                    _mean(only(every, shifted=False)),
                    _worst_group(every, min),
                    f"{min(every.values()):+.1f}",
                    str(len(means(shifted))),
                ]
            )
    rest = ["Later samples", "No shift", "Worst group", "Worst draw", "Pairs"]
    return table(["Method", "Mean gain", "Our lead", *map(str.capitalize, MIXES), *rest], lines)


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
    metrics = ("Calibration error", "Its change", "Change in AUROC for errors", "Change in AUROC for unknowns")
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
    return table(["Data", "Old head", *("With labels" if chooser(method) else "No labels" for method in shown)], lines)


def _data(case: Case) -> str:
    return f"{case.family}, {case.target if case.held_out else case.features}"


def _mean(scores: Scores, style: str = "+.1f") -> str:
    return format(fmean(means(scores)), style) if scores else ""


def _interval(scores: Scores) -> str:
    return f"{Estimate.of(means(scores)):+.1f}" if scores else ""


def _worst_group(scores: Scores, worst: Callable[[Iterable[float]], float], style: str = "+.1f") -> str:
    return format(worst(means(scores, lambda case: case.group)), style) if scores else ""
