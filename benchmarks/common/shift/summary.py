"""The tables and the plot. A mean counts each pair of domains once, and its interval is over those pairs."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from common.harness import Results
from common.harness.intervals import Estimate
from common.harness.plots import plot_gains
from common.harness.summary import changed
from common.harness.tables import table, titled
from common.shift.cases import MIXES, SAME
from common.shift.methods import ADAPTED, FRESH, METHODS, NONE, SOURCE_SHARES, UNKNOWN_SHARES
from common.shift.scores import Scores, by_method, means, minus, only
from common.shift.settings import FINE_TUNED, FROZEN, PAPER_REGULARIZER, SAMPLE_QUANTILE

_OURS = (UNKNOWN_SHARES, SOURCE_SHARES)
_PANELS: dict[str, dict[str, object]] = {
    **{mix.capitalize(): {"mix": mix, "shifted": True} for mix in MIXES},
    "No shift": {"shifted": False},
}
_CAVEATS = (
    'The claim "source" is true only of the same mix: its other figures show what a false one costs. A group is one '
    "cell and mix, on the rows adapted on or on fresh ones. Intervals are 95% over the pairs. A peer with fewer pairs "
    "or seeds has a mean of its own cases, so compare methods in the third table."
)


def summary(results: Results) -> str:
    pairs = means(only(gains(by_method(results)).get(UNKNOWN_SHARES, {}), shifted=True, part=ADAPTED))
    where = f"on the mean of {len(pairs)} pairs of domains"
    return changed("Accuracy (%)", {UNKNOWN_SHARES: Estimate.of(pairs)}, NONE, where) if pairs else ""


def tables(results: Results) -> list[str]:
    scores = by_method(results)
    gained = gains(scores)
    held_out = {method: only(each, held_out=True) for method, each in gained.items()}
    parts = {
        "Points gained under a shift, on the rows adapted on unless it says fresh": _overview(gained),
        "The same on the pairs that no tuning has seen": _overview(held_out),
        "How far adapt_head is ahead under a shift, on the cases that the peer ran": _leads(gained),
        "The accuracy in percent without adaptation, then each method's gain, on the rows adapted on": _groups(
            scores.get(NONE, {}), gained
        ),
        "Accuracy in percent under a shift with the same mix, and its difference from plain fine-tuning": _regularized(
            scores
        ),
        "Seconds for one adaptation and its predictions": _seconds(results),
    }
    return [_CAVEATS, *titled(parts)]


def gains(scores: dict[str, Scores]) -> dict[str, Scores]:
    """Over no adaptation, on the models that had no regularizer."""
    before = only(scores.get(NONE, {}), features=FROZEN) | only(scores.get(NONE, {}), features=FINE_TUNED)
    return {method: minus(scores[method], before) for method in METHODS if method in scores and method != NONE}


def plot(results: Results) -> Path:
    gained = gains(by_method(results))
    panels = {
        title: {method: means(only(each, part=ADAPTED, **wanted)) for method, each in gained.items()}
        for title, wanted in _PANELS.items()
    }
    return plot_gains(results, panels, ours=_OURS)


def _overview(gained: dict[str, Scores]) -> str:
    lines = []
    for method, each in gained.items():
        if shifted := only(each, shifted=True, part=ADAPTED):
            lines.append(
                [
                    method,
                    str(len(means(shifted))),
                    *(_mean(only(shifted, mix=mix)) for mix in MIXES),
                    _interval(shifted),
                    _interval(only(each, shifted=True, part=FRESH)),
                    _worst(means(only(each, shifted=True), lambda case: case.group)),
                    _worst(means(only(each, shifted=False), lambda case: case.group)),
                    _worst(means(shifted, lambda case: (case.pair, case.mix))),
                ]
            )
    worst = ["Worst group", "The same, no shift", "Worst pair and mix"]
    return table(["Method", "Pairs", *map(str.capitalize, MIXES), "All mixes", "Fresh", *worst], lines)


def _leads(gained: dict[str, Scores]) -> str:
    def leads(peer: Scores) -> Iterator[str]:
        for ours in (only(gained.get(SOURCE_SHARES, {}), mix=SAME), gained.get(UNKNOWN_SHARES, {})):
            lead = only(minus(ours, peer), shifted=True)
            yield _interval(only(lead, part=ADAPTED))
            yield _mean(only(lead, part=FRESH))
            yield _interval(only(lead, part=ADAPTED, held_out=True))

    lines = [[peer, *leads(theirs)] for peer, theirs in gained.items() if peer not in _OURS]
    header = ["Peer", '"source", same mix', "Fresh", "Held out", "None, all mixes", "Fresh", "Held out"]
    return table(header, [line for line in lines if any(line[1:])])


def _groups(before: Scores, gained: dict[str, Scores]) -> str:
    lines = []
    groups = dict.fromkeys(case.group[:4] for case in before if case.features in (FROZEN, FINE_TUNED))
    for family, features, shifted, mix in sorted(groups, key=lambda group: not group[2]):
        wanted = {"family": family, "features": features, "shifted": shifted, "mix": mix, "part": ADAPTED}
        name = f"{family}, {features}" + ("" if shifted else ", no shift")
        cells = [_mean(only(each, **wanted)) for each in gained.values()]
        lines.append([name if mix == SAME else "", mix, _mean(only(before, **wanted), ".1f"), *cells])
    return table(["Cell", "Mix", NONE, *gained], lines)


def _regularized(scores: dict[str, Scores]) -> str:
    def cell(method: str, family: str, features: str) -> str:
        found = only(scores.get(method, {}), family=family, shifted=True, mix=SAME, part=ADAPTED)
        own = {replace(case, features=FINE_TUNED): score for case, score in only(found, features=features).items()}
        difference = "" if features == FINE_TUNED else _interval(minus(own, found))
        return _mean(own, ".1f") + (difference and f" ({difference})")

    lines = [
        [family, features, *(cell(method, family, features) for method in (NONE, *_OURS))]
        for family in dict.fromkeys(case.family for case in scores.get(NONE, {}))
        for features in (FINE_TUNED, PAPER_REGULARIZER, SAMPLE_QUANTILE)
    ]
    return table(["Family", "Training", NONE, *_OURS], [line for line in lines if line[2]])


def _seconds(results: Results) -> str:
    cells = list(dict.fromkeys(row.cell for row in results.rows if row.cell.endswith((FROZEN, FINE_TUNED))))
    rows = {method: [results.row(cell, method) for cell in cells] for method in METHODS if method != NONE}
    lines = [[m, *(f"{row.estimate('seconds').mean:.3f}" if row else "" for row in rows[m])] for m in rows]
    return table(["Method", *cells], [line for line in lines if any(line[1:])])


def _mean(scores: Scores, style: str = "+.1f") -> str:
    return format(fmean(means(scores)), style) if scores else ""


def _interval(scores: Scores) -> str:
    return f"{Estimate.of(means(scores)):+.1f}" if scores else ""


def _worst(values: list[float]) -> str:
    return f"{min(values):+.1f}" if values else ""
