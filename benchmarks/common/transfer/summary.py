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
from common.transfer.ablations import UNCHANGED
from common.transfer.methods import AMONG_FITTED, METHODS, NOTHING, OURS, OURS_WITH_LABELS
from common.transfer.scores import MAP_AT_R, ONE_SHOT, RECALL, SCORES, SEARCH_SCORES, key

_TITLES = {RECALL: "Recall@1", ONE_SHOT: "1-shot", MAP_AT_R: "MAP@R"}
_SPREAD = {"mean cosine": ".2f", "uniformity loss": ".2f", "effective rank": ".0f"}


@dataclass(frozen=True)
class Gains:
    """In points over `NOTHING`, by score and case."""

    setting: str
    tuned: dict[str, dict[str, float]]
    hindsight: dict[str, dict[str, float]]  # at each case's own best setting


def gains(results: Results, *, among_fitted: bool = False) -> dict[str, Gains]:
    """By method."""
    found, scores = {}, SEARCH_SCORES if among_fitted else SCORES
    baseline = NOTHING + AMONG_FITTED * among_fitted
    for method in dict.fromkeys(row.variant for row in results.rows if row.baseline == baseline):
        rows = [row for row in results.rows if row.variant == method and results.row(row.cell, baseline)]
        setting = chosen_setting(rows)
        tuned, hindsight = (
            {score: {row.cell: _gain(results, row, score, at) for row in rows} for score in scores}
            for at in (setting, "")
        )
        found[method] = Gains(setting, tuned, hindsight)
    return found


def chosen_setting(rows: list[Row]) -> str:
    """The best sum of both scores over the cases that tune. Without any, the method's first setting."""

    def total(setting: str) -> float:
        names = [key(score, setting, tuning=True) for score in _TITLES]
        return sum(value for row in rows for name in names for value in row.values(name).values())

    return max(_settings(rows[0].records[0]["metrics"]), key=total, default="")


def summary(results: Results) -> str:
    if OURS not in (found := gains(results)):
        return ""
    cases = {method: list(found[method].tuned[RECALL].values()) for method in (OURS, *_best_baseline(found))}
    where = f"on average over {len(cases[OURS])} cases" if len(cases[OURS]) > 1 else "on these data"
    changes = {"the Uniformizer" if m == OURS else f"the best baseline ({m})": Estimate.of(cases[m]) for m in cases}
    return changed("Recall@1 (%)", changes, "the plain features", where)


def tables(results: Results) -> list[str]:
    found, among_fitted = gains(results), gains(results, among_fitted=True)
    baselines = [row for row in results.rows if row.variant == NOTHING]
    searched = [row for row in results.rows if row.variant == NOTHING + AMONG_FITTED]
    by_case = {
        "Each case's Recall@1 / 1-shot accuracy in percent, and the points gained": _cases(found, baselines),
        "How the Uniformizer spreads the features, before → after": _spread(results, baselines),
    }
    sections = {
        "On new classes": _comparisons(found, baselines) | by_case,
        "Among the fitted classes": _comparisons(among_fitted, searched),
        "Changing one constant": _ablations(results),
    }
    return [part for title, each in sections.items() if any(each.values()) for part in (f"### {title}", *titled(each))]


def _comparisons(found: Mapping[str, Gains], baselines: list[Row]) -> dict[str, str]:
    if not found:
        return {}
    cases, held_out = [row.cell for row in baselines], [row.cell for row in baselines if not row.settings["tunes"]]
    over = "" if len(cases) == 1 else f", with means and intervals over {len(cases)} cases"
    parts = {f"Points gained over the plain features at unit length{over}": _means(found, cases)}
    if held_out and held_out != cases:
        parts[f"The same for the {len(held_out)} held-out cases"] = _means(found, held_out)
    lead = 'Our lead over each baseline, in points. "With hindsight" lets it choose its setting on each case\'s scores'
    return parts | {lead: _leads(found)}


def plot(results: Results) -> Path:
    found = gains(results)
    panels = {
        _TITLES[score]: {method: list(each.tuned[score].values()) for method, each in found.items()} for score in SCORES
    }
    return plot_gains(results, panels, ours=[method for method in found if not METHODS[method].rival])


def _gain(results: Results, row: Row, score: str, setting: str) -> float:
    baseline = results.row(row.cell, row.baseline)
    assert baseline is not None
    return fmean(by_seed(row.values(key(score, setting)), baseline.values(score)).values())


def _means(found: Mapping[str, Gains], cases: list[str]) -> str:
    lines = []
    for method, each in found.items():
        by_score = [[gain for case, gain in by_case.items() if case in cases] for by_case in each.tuned.values()]
        if by_score[0]:
            worst = _pair(map(min, by_score)) if len(cases) > 1 else ""
            lines.append([_short(method), *map(_interval, by_score), worst, each.setting])
    return table(["Method", *_score_titles(found), "Worst case", "Setting"], lines)


def _leads(found: Mapping[str, Gains]) -> str:
    lines = []
    for name, theirs in found.items():
        if (rival := METHODS[name].rival) in found:
            ours = found[rival].tuned
            if cases := [case for case in ours[RECALL] if case in theirs.tuned[RECALL]]:
                leads = [
                    [ours[score][case] - other[score][case] for case in cases]
                    for other in (theirs.tuned, theirs.hindsight)
                    for score in ours
                ]
                lines.append([_short(name), *map(_interval, leads[:2]), _pair(map(fmean, leads[2:])), _short(rival)])
    return table(["Baseline", *_score_titles(found), "With hindsight", "Our method"], lines)


def _best_baseline(found: Mapping[str, Gains]) -> list[str]:
    """Of those without labels, if any has run."""
    baselines = [method for method in found if METHODS[method].rival == OURS]
    return sorted(baselines, key=lambda method: sum(fmean(g.values()) for g in found[method].tuned.values()))[-1:]


def _ablations(results: Results) -> dict[str, str]:
    found = {}
    for name, method in METHODS.items():
        runs = [record["metrics"] for record in results.records if record["variant"] == name and method.ablates]
        scores, lines = SEARCH_SCORES if method.among_fitted else SCORES, []
        for change in _settings(runs[0], tuning=True)[1:] if runs else []:
            by_score = [
                [run[key(score, change, tuning=True)] - run[key(score, UNCHANGED, tuning=True)] for run in runs]
                for score in scores
            ]
            lines.append([change, *map(_interval, by_score), _pair(map(min, by_score))])
        header = ["Change", *(_TITLES[score] for score in scores), "Worst case"]
        found[f"Points gained on the tuning cases in the {name}"] = table(header, lines)
    return found


def _settings(metrics: Iterable[str], *, tuning: bool = False) -> list[str]:
    prefix = f"{key(RECALL, tuning=tuning)} at "
    return [name.removeprefix(prefix) for name in metrics if name.startswith(prefix)]


def _cases(found: Mapping[str, Gains], baselines: list[Row]) -> str:
    own = [method for method in found if method in (OURS, OURS_WITH_LABELS) or "scored rows" in method]
    shown = [*own, *_best_baseline(found)]
    lines = [
        [
            row.cell + ("" if row.settings["tunes"] else " (held out)"),
            " / ".join(f"{row.estimate(score).mean:.1f}" for score in SCORES),
            *(_pair(g[row.cell] for g in found[method].tuned.values() if row.cell in g) for method in shown),
        ]
        for row in baselines
    ]
    return table(["Case", "Plain", *shown], lines)


def _spread(results: Results, baselines: list[Row]) -> str:
    lines = [
        [row.cell, *(f"{row.estimate(m).mean:{s}} → {after.estimate(m).mean:{s}}" for m, s in _SPREAD.items())]
        for row in baselines
        if (after := results.row(row.cell, OURS))
    ]
    return table(["Case", *map(str.capitalize, _SPREAD)], lines)


def _score_titles(found: Mapping[str, Gains]) -> list[str]:
    return [_TITLES[score] for score in next(iter(found.values())).tuned]


def _short(method: str) -> str:
    return method.removesuffix(AMONG_FITTED)


def _interval(values: list[float]) -> str:
    return f"{Estimate.of(values):+.1f}"


def _pair(values: Iterable[float]) -> str:
    return " / ".join(f"{value:+.1f}" for value in values)
