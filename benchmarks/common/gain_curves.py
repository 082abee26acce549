"""The plot of long_training.py: each variant's gain on the test data against the steps of training."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from common.harness import Results
from common.harness.intervals import Estimate
from common.harness.results import Row


def gain_curve(row: Row, baseline: Row) -> tuple[list[int], list[Estimate]]:
    """The steps, and at each the paired difference over the seeds that both have."""
    ours, theirs = _curves(row), _curves(baseline)
    seeds = sorted(ours.keys() & theirs.keys())
    gains = np.array([ours[seed][:, 1] - theirs[seed][:, 1] for seed in seeds])
    return ours[seeds[0]][:, 0].astype(int).tolist(), [Estimate.of(column) for column in gains.T.tolist()]


def plot_gains(results: Results) -> Path:
    cells = list(dict.fromkeys(row.cell for row in results.rows))
    figure = Figure(figsize=(1 + 3.3 * len(cells), 4), layout="constrained")
    panels = dict(zip(cells, figure.subplots(1, len(cells), squeeze=False)[0], strict=True))
    for row in results.rows:
        axes = panels[row.cell]
        axes.set(title=row.cell, xlabel="Steps")
        if not results.difference(row, "score") or not (baseline := results.row(row.cell, row.baseline)):
            axes.axhline(0, color="grey", linewidth=0.8)
            continue
        steps, gains = gain_curve(row, baseline)
        (line,) = axes.plot(steps, [gain.mean for gain in gains], marker="o", label=row.variant)
        if gains[0].count > 1:
            axes.fill_between(
                steps, *zip(*(g.interval for g in gains), strict=True), color=line.get_color(), alpha=0.15
            )
        axes.legend(frameon=False)
    figure.supylabel("Points over no regularizer [95%]", fontsize=10)
    figure.supxlabel(results.records[0]["command"], fontsize=7)
    figure.savefig(results.figure(), dpi=100)
    return results.figure()


def _curves(row: Row) -> dict[int, np.ndarray]:
    """By seed, as rows of a step and a score. A score that is not finite is stored as None."""
    return {
        record["seed"]: np.array(stage["curves"]["test"], dtype=float)
        for record in row.records
        for stage in record["stages"].values()
    }
