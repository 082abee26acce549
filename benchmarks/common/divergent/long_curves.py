"""The plot of divergent_long.py: accuracy against tasks, and against time."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from common.divergent.settings import META_BATCH
from common.harness import Results
from common.harness.plots import plot


def plot_curves(results: Results) -> Path:
    rows = [row for row in results.rows if "seconds" in row.records[0]["stages"].get("train", {}).get("curves", {})]
    if not rows:
        return plot(results)
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    panels = figure.subplots(2, 2, sharex="col", sharey="row")
    for row in rows:
        curves = {
            name: np.array([record["stages"]["train"]["curves"][name] for record in row.records])
            for name in ("5-shot", "1-shot", "seconds")
        }
        tasks, minutes = META_BATCH * curves["seconds"][0, :, 0], curves["seconds"][..., 1].mean(0) / 60
        for pair, metric in zip(panels, ("5-shot", "1-shot"), strict=True):
            scores = curves[metric][..., 1]
            for axes, spent in zip(pair, (tasks, minutes), strict=True):
                (line,) = axes.plot(spent, scores.mean(0), marker="o", label=f"{row.variant} (seeds: {len(scores)})")
                axes.fill_between(spent, scores.min(0), scores.max(0), color=line.get_color(), alpha=0.15)
            pair[0].set_ylabel(f"{metric} accuracy (%)")
    panels[1, 0].set_xlabel("Pre-training tasks")
    panels[1, 1].set_xlabel("Processor minutes of pre-training")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.suptitle(f"Omniglot's validation characters, {results.scale} scale: mean and range over seeds")
    figure.supxlabel(rows[0].records[0]["command"], fontsize=7)
    figure.savefig(results.figure(), dpi=100)
    return results.figure()
