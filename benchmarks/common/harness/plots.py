"""The plots that the benchmarks share: scores by seed, gains by case, and learning curves."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from common.harness.results import Results

OURS = {"color": "tab:blue", "marker": "o"}
PAPER = {"color": "tab:red", "marker": "x"}


@contextmanager
def drawing(results: Results, size: tuple[float, float], name: str = "", *, title: str = "") -> Iterator[Figure]:
    """A figure that names its benchmark, scale and command, and is saved at `results.figure(name)`."""
    figure = Figure(figsize=size, layout="constrained")
    yield figure
    figure.suptitle(f"{title or results.benchmark.title} ({results.scale} scale)", parse_math=False)
    figure.supxlabel(results.records[0]["command"], fontsize=7, parse_math=False)
    figure.savefig(results.figure(name), dpi=90)


def plot(results: Results) -> Path:
    """The default: each run's score, and the paired differences, beside the paper's."""
    benchmark, metric = results.benchmark, results.metric
    rows = [row for row in results.rows if row.values(metric)]
    with drawing(results, (12, 1.8 + 0.26 * len(rows))) as figure:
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
        scores.set_yticks(range(len(rows)), [row.label for row in rows], fontsize=8, parse_math=False)
        scores.set(xlabel=benchmark.metrics[metric], ylim=(len(rows) - 0.5, -0.5))
        differences.set_xlabel("Paired difference from the baseline,\nwith its 95% interval")
        differences.axvline(0, color="0.4", linewidth=0.8)
        handles = {line.get_label(): line for line in scores.get_legend_handles_labels()[0]}
        figure.legend(handles=list(handles.values()), loc="outside right upper", frameon=False)
    return results.figure()


def plot_gains(
    results: Results, panels: Mapping[str, Mapping[str, Sequence[float]]], *, ours: Container[str] = ()
) -> Path:
    """`panels` holds, by title and method, the gain in each case. A bar is their mean, and is blue for `ours`."""
    methods = list(dict.fromkeys(method for gains in panels.values() for method in gains))
    heading = f"{results.benchmark.title}\nA bar is the mean, and a dot is one case"
    with drawing(results, (13, 2.2 + 0.28 * len(methods)), title=heading) as figure:
        every = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
        for axes, (title, gains) in zip(every, panels.items(), strict=True):
            for y, method in enumerate(methods):
                if cases := gains.get(method):
                    axes.barh(y, fmean(cases), color="tab:blue" if method in ours else "0.75", alpha=0.6)
                    axes.plot(cases, [y] * len(cases), "k.", markersize=4)
            axes.axvline(0, color="0.4", linewidth=0.8)
            axes.set_yticks(range(len(methods)), methods, fontsize=8)
            axes.set(title=title, xlabel="Points gained", ylim=(len(methods), -1))
    return results.figure()


def draw_curve(axes: Axes, steps: np.ndarray, scores: np.ndarray, label: str) -> None:
    """The mean and the range of `scores`, which has a row for each seed."""
    (line,) = axes.plot(steps, scores.mean(0), marker="o", label=f"{label} (seeds: {len(scores)})")
    axes.fill_between(steps, scores.min(0), scores.max(0), color=line.get_color(), alpha=0.15)
