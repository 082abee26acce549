"""The plot that every benchmark ends with: its scores, and its paired differences, beside the paper's."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure

from common.harness.results import Results

OURS = {"color": "tab:blue", "marker": "o"}
PAPER = {"color": "tab:red", "marker": "x"}


def plot(results: Results) -> Path:
    benchmark = results.benchmark
    metric = next((m for m in benchmark.metrics if any(row.values(m) for row in results.rows)), benchmark.headline)
    rows = [row for row in results.rows if row.values(metric)]
    figure = Figure(figsize=(12, 1.6 + 0.26 * len(rows)), layout="constrained")
    scores, differences = figure.subplots(1, 2, sharey=True)

    for y, row in enumerate(rows):
        values = list(row.values(metric).values())
        scores.plot(values, [y] * len(values), ls="", alpha=0.5, label="ours, one seed", **OURS)
        if (paper := benchmark.paper_figure(row.stands_for, row.variant, metric)) is not None:
            scores.plot(paper, y, ls="", label="paper", **PAPER)
        if difference := results.difference(row, metric):
            differences.plot(difference.mean, y, **OURS)
            differences.plot(difference.interval, [y, y], color=OURS["color"])
        if (gain := results.paper_difference(row, metric)) is not None:
            differences.plot(gain, y, **PAPER)
        if y and row.cell != rows[y - 1].cell:
            for axes in (scores, differences):
                axes.axhline(y - 0.5, color="0.85", linewidth=0.8)

    scores.set_yticks(range(len(rows)), [f"{row.cell}: {row.variant}" for row in rows], fontsize=8, parse_math=False)
    scores.set(xlabel=benchmark.metrics[metric], ylim=(len(rows) - 0.5, -0.5))
    differences.set_xlabel("Paired difference from the baseline,\nwith its 95% interval")
    differences.axvline(0, color="0.4", linewidth=0.8)
    handles = {line.get_label(): line for line in scores.get_legend_handles_labels()[0]}
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=2, frameon=False)
    figure.suptitle(f"{benchmark.title} ({results.scale} scale)")
    figure.savefig(results.figure(), dpi=100)
    return results.figure()
