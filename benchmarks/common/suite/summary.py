"""Each method's gains over no regularizer across the tasks, and the weight that tuning chooses for it."""

import math
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure

from common.harness import Results
from common.harness.intervals import Estimate
from common.harness.tables import describe_difference, table
from common.suite.controls import CONTROLS
from common.suite.methods import METHODS
from common.suite.tasks import HELD_OUT, SPENT, TASKS, TUNED, UNTRAINED

Gains = dict[str, dict[int, float]]  # by task and seed
GRIDS = {name: each.weights for group in (CONTROLS, METHODS) for name, each in group.items()}


def variant_name(method: str, weight: float) -> str:
    return f"{method} at {weight:g}"


def variants(pairs: Iterable[tuple[str, float]]) -> dict[str, dict[str, object]]:
    """One for each method or control, and weight."""
    return {
        variant_name(name, weight): {CONTROLS[name].setting: weight}
        if name in CONTROLS
        else {"method": name, "weight": weight}
        for name, weight in pairs
    }


def gains(results: Results, *, role: str = TUNED) -> dict[str, Gains]:
    """By variant. Only variants and seeds that have run on all the results' tasks count, so that means compare."""
    rows = [row for row in results.rows if TASKS[row.cell].role == role and row.variant != UNTRAINED]
    baselines = {row.cell: row.values("score") for row in rows if row.baseline is None}
    found = {}
    for variant in dict.fromkeys(row.variant for row in rows if row.baseline):
        scores = {row.cell: row.values("score") for row in rows if row.variant == variant}
        seeds = set.intersection(*(baselines[task].keys() & scores.get(task, {}).keys() for task in baselines))
        if seeds:
            found[variant] = {task: {s: scores[task][s] - baselines[task][s] for s in sorted(seeds)} for task in scores}
    return found


def mean_gain(by_task: Gains) -> Estimate:
    """Its interval covers the seeds, not the choice of tasks."""
    return Estimate.of([fmean(of_seed) for of_seed in zip(*(task.values() for task in by_task.values()), strict=True)])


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


def tables(results: Results) -> list[str]:
    return [_table(results, found, role) for role in (TUNED, SPENT, HELD_OUT) if (found := gains(results, role=role))]


def _table(results: Results, found: dict[str, Gains], role: str) -> str:
    names, control = list(next(iter(found.values()))), next(iter(ranked_controls(found)), None)
    lines = []
    for variant in ("none", UNTRAINED):
        scores = [f"{row.estimate('score').mean:.1f}" if (row := results.row(name, variant)) else "" for name in names]
        lines += [[f"{variant} (its score)", "", "", "", "", *scores]] * any(scores)
    for variant, by_task in found.items():
        means = [fmean(by_task[name].values()) for name in names]
        lead = None if control in (None, variant) else _lead(by_task, found[str(control)])
        figures = (f"{figure:+.1f}" for figure in (np.median(means), np.min(means), *means))
        lines.append([variant, describe_difference(mean_gain(by_task)), describe_difference(lead), *figures])
    header = ["Method and weight", "Mean [95%]", f"Over {control} [95%]", "Median", "Worst", *names]
    return f"Points gained over no regularizer on the {role}:\n\n{table(header, lines)}"


def _lead(ours: Gains, theirs: Gains) -> Estimate:
    return mean_gain(
        {task: {s: ours[task][s] - x for s, x in theirs[task].items() if s in ours[task]} for task in ours}
    )


def heat_map(results: Results) -> Path:
    rows = [row for row in results.rows if row.baseline and row.variant != UNTRAINED]
    variants, tasks = (list(dict.fromkeys(getattr(row, key) for row in rows)) for key in ("variant", "cell"))
    tasks.sort(key=list(TASKS).index)
    values = np.full((len(variants), len(tasks)), np.nan)
    for row in rows:
        if difference := results.difference(row, "score"):
            values[variants.index(row.variant), tasks.index(row.cell)] = difference.mean
    figure = Figure(figsize=(10, 2.5 + 0.22 * len(variants)), layout="constrained")
    axes = figure.subplots()
    if rows:
        image = axes.imshow(values, cmap="RdBu", vmin=-8, vmax=8, aspect="auto")
        figure.colorbar(image, label="Points over no regularizer", extend="both")
    axes.set_yticks(range(len(variants)), variants, fontsize=8)
    names = [task + " (held out)" * (TASKS[task].role == HELD_OUT) for task in tasks]
    axes.set_xticks(range(len(tasks)), names, rotation=30, ha="right")
    figure.suptitle(f"{results.benchmark.title} ({results.scale} scale)")
    figure.savefig(results.figure(), dpi=100)
    return results.figure()
