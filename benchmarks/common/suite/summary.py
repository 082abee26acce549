"""Each method's gains over no regularizer across the tasks, and the weight that tuning chooses for it."""

import math
from collections.abc import Iterable
from pathlib import Path

from common.harness import Results
from common.harness.gains import Gains, gains_of, gains_table, mean_gain
from common.harness.plots import plot_gains
from common.harness.summary import mean_change
from common.harness.tables import titled
from common.suite.methods import CANDIDATES, CONTROLS, METHODS
from common.suite.tasks import HELD_OUT, SPENT, TASKS, TUNED, UNTRAINED

GRIDS = CONTROLS | {name: method.weights for name, method in METHODS.items()}
PHRASES = {"none": "the plain model", UNTRAINED: "the model before training"}
PLOT = "Bar charts of each method's mean gain over the plain model, with a dot for every task"
_LEGEND = (
    "A mean's interval covers the seeds, not the choice of tasks. Weight decay is `Adam`'s, not `AdamW`'s. URM is the "
    "paper's regularizer with URM's settings, and hypersphere, KoLeo, VICReg and SIGReg are lightly's losses. "
    "`benchmarks/common/suite/methods.py` defines every method."
)


def variant_name(method: str, weight: float) -> str:
    return f"{method} at {weight:g}"


def variants(pairs: Iterable[tuple[str, float]]) -> dict[str, dict[str, object]]:
    """One for each method or control, and weight."""
    return {
        variant_name(name, weight): {name.replace(" ", "_"): weight}
        if name in CONTROLS
        else {"method": name, "weight": weight}
        for name, weight in pairs
    }


def gains(results: Results, *, role: str = TUNED) -> dict[str, Gains]:
    """By variant, on the tasks of one role."""
    return gains_of([row for row in results.rows if TASKS[row.cell].role == role and row.variant != UNTRAINED], "score")


def chosen_weights(tuning: Results) -> dict[str, float]:
    """The weight with the best mean validation gain, for each method whose weights have all run on every task."""
    if {row.cell for row in tuning.rows} != {name for name, task in TASKS.items() if task.role == TUNED}:
        return {}
    found, chosen = gains(tuning), {}
    for name, weights in GRIDS.items():
        tried = {weight: found.get(variant_name(name, weight)) for weight in weights}
        estimates = {weight: mean_gain(by_task) for weight, by_task in tried.items() if by_task}
        if len(estimates) == len(tried) and len({estimate.count for estimate in estimates.values()}) == 1:
            means = {weight: e.mean if math.isfinite(e.mean) else -math.inf for weight, e in estimates.items()}
            chosen[name] = max(means, key=means.__getitem__)
    return chosen


def ranked_controls(found: dict[str, Gains]) -> list[str]:
    """The variants that are one plain control and nothing else, the best mean gain first."""
    plain = variants((name, weight) for name in CONTROLS for weight in GRIDS[name])
    means = {name: mean_gain(found[name]).mean for name in plain if name in found}
    return sorted(filter(lambda name: math.isfinite(means[name]), means), key=means.__getitem__, reverse=True)


def leaders(results: Results) -> str:
    """The regularizer and the control that gained most on the tasks that tuning sees."""
    found = gains(results)
    alone = [name for name in found if name.count(" at ") == 1 and "then" not in name]
    means = {name: mean_gain(found[name]).mean for name in alone if name.partition(" at ")[0] in METHODS}
    best = sorted(filter(lambda name: math.isfinite(means[name]), means), key=means.__getitem__)[-1:]
    return mean_change(results, [*best, *ranked_controls(found)[:1]])


def tables(results: Results) -> list[str]:
    def on(role: str) -> str:
        found = gains(results, role=role)
        control = next(iter(ranked_controls(found)), None)
        return gains_table(results, "score", found, scored=("none", UNTRAINED), control=control)

    found = {f"Points gained over the plain model on the {role}": on(role) for role in (TUNED, SPENT, HELD_OUT)}
    return [_LEGEND, *titled(found)]


def plot(results: Results) -> Path:
    panels: dict[str, dict[str, list[float]]] = {TASKS[row.cell].role.capitalize(): {} for row in results.rows}
    for row in results.rows:
        if row.variant != UNTRAINED and (gain := results.difference(row, "score")):
            panels[TASKS[row.cell].role.capitalize()].setdefault(row.variant, []).append(gain.mean)
    ours = [row.variant for row in results.rows if row.settings["method"] in CANDIDATES]
    return plot_gains(results, panels, ours=ours)
