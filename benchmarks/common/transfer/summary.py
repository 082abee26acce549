"""Each method's gains over the cases, at the one setting that tuning chooses for it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from common.harness import Results, Row
from common.harness.intervals import Estimate, by_seed
from common.harness.plots import plot_gains
from common.harness.summary import changed
from common.harness.tables import table, titled
from common.transfer.methods import METHODS, NOTHING, OURS, OURS_WITH_LABELS
from common.transfer.scores import ONE_SHOT, RECALL, SCORES, key

_TITLES = {RECALL: "Recall@1", ONE_SHOT: "1-shot"}
_SPREAD = {"mean cosine": ".2f", "uniformity loss": ".2f", "effective rank": ".0f"}


@dataclass(frozen=True)
class Gains:
    """In points over `NOTHING`, by score and case."""

    setting: str
    tuned: dict[str, dict[str, float]]
    hindsight: dict[str, dict[str, float]]  # at each case's own best setting


def gains(results: Results) -> dict[str, Gains]:
    """By method."""
    found = {}
    for method in dict.fromkeys(row.variant for row in results.rows if row.baseline):
        rows = [row for row in results.rows if row.variant == method and results.row(row.cell, NOTHING)]
        setting = chosen_setting(rows)
        tuned, hindsight = (
            {score: {row.cell: _gain(results, row, score, at) for row in rows} for score in SCORES}
            for at in (setting, "")
        )
        found[method] = Gains(setting, tuned, hindsight)
    return found


def chosen_setting(rows: list[Row]) -> str:
    """The best sum of both scores over the cases that tune. Without any, the method's first setting."""
    prefix = f"{RECALL} at "
    settings = [name.removeprefix(prefix) for name in rows[0].records[0]["metrics"] if name.startswith(prefix)]

    def total(setting: str) -> float:
        names = [key(score, setting, tuning=True) for score in SCORES]
        return sum(value for row in rows for name in names for value in row.values(name).values())

    return max(settings, key=total, default="")


def summary(results: Results) -> str:
    cases = list(ours.tuned[RECALL].values()) if (ours := gains(results).get(OURS)) else []
    where = f"on the mean of {len(cases)} cases" if len(cases) > 1 else "on these data"
    return changed("Recall@1 (%)", {OURS: Estimate.of(cases)}, NOTHING, where) if cases else ""


def tables(results: Results) -> list[str]:
    found = gains(results)
    baselines = [row for row in results.rows if row.variant == NOTHING]
    cases = [row.cell for row in baselines]
    held_out = [row.cell for row in baselines if not row.settings["tunes"]]
    over = "" if len(cases) == 1 else f", as means over the {len(cases)} cases, with 95% intervals over those cases"
    parts = {f"Points gained over the features at unit length{over}": _means(found, cases)}
    if held_out and held_out != cases:
        parts[f"The same for the {len(held_out)} cases that no tuning has seen"] = _means(found, held_out)
    parts["How far ours is ahead of each peer, in points"] = _leads(found)
    parts["Each case, as Recall@1 / 1-shot: the scores in percent, then the gains"] = _cases(found, baselines)
    parts["How the Uniformizer spreads the scored rows, before → after"] = _spread(results, baselines)
    return titled(parts)


def plot(results: Results) -> Path:
    found = gains(results)
    panels = {
        title: {method: list(each.tuned[score].values()) for method, each in found.items()}
        for score, title in _TITLES.items()
    }
    return plot_gains(results, panels, ours=[method for method in found if not METHODS[method].rival])


def _gain(results: Results, row: Row, score: str, setting: str) -> float:
    baseline = results.row(row.cell, NOTHING)
    assert baseline is not None
    return fmean(by_seed(row.values(key(score, setting)), baseline.values(score)).values())


def _means(found: Mapping[str, Gains], cases: list[str]) -> str:
    lines = []
    for method, each in found.items():
        by_score = [[gain for case, gain in each.tuned[score].items() if case in cases] for score in SCORES]
        if by_score[0]:
            worst = _pair(map(min, by_score)) if len(cases) > 1 else ""
            lines.append([method, each.setting, *map(_interval, by_score), worst])
    return table(["Method", "Setting", *_TITLES.values(), "Worst of each"], lines)


def _leads(found: Mapping[str, Gains]) -> str:
    lines = []
    for peer, theirs in found.items():
        if (rival := METHODS[peer].rival) in found:
            ours = found[rival].tuned
            if cases := [case for case in ours[RECALL] if case in theirs.tuned[RECALL]]:
                leads = [
                    [ours[score][case] - other[score][case] for case in cases]
                    for other in (theirs.tuned, theirs.hindsight)
                    for score in SCORES
                ]
                lines.append([peer, rival, *map(_interval, leads[:2]), _pair(map(fmean, leads[2:]))])
    header = ["Peer", "Ours", *_TITLES.values(), "Were the peer's setting chosen on each case's scored rows"]
    return table(header, lines)


def _cases(found: Mapping[str, Gains], baselines: list[Row]) -> str:
    peers = [method for method in found if METHODS[method].rival == OURS]
    best_peer = max(peers, key=lambda peer: sum(fmean(g.values()) for g in found[peer].tuned.values()), default=None)
    own = [method for method in found if method in (OURS, OURS_WITH_LABELS) or "scored rows" in method]
    shown = [*own, *filter(None, [best_peer])]
    lines = [
        [
            row.cell + ("" if row.settings["tunes"] else " (held out)"),
            " / ".join(f"{row.estimate(score).mean:.1f}" for score in SCORES),
            *(_pair(g[row.cell] for g in found[method].tuned.values() if row.cell in g) for method in shown),
        ]
        for row in baselines
    ]
    return table(["Case", NOTHING, *shown], lines)


def _spread(results: Results, baselines: list[Row]) -> str:
    lines = [
        [row.cell, *(f"{row.estimate(m).mean:{s}} → {after.estimate(m).mean:{s}}" for m, s in _SPREAD.items())]
        for row in baselines
        if (after := results.row(row.cell, OURS))
    ]
    return table(["Case", *map(str.capitalize, _SPREAD)], lines)


def _interval(values: list[float]) -> str:
    return f"{Estimate.of(values):+.1f}"


def _pair(values: Iterable[float]) -> str:
    return " / ".join(f"{value:+.1f}" for value in values)
