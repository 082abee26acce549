"""The one figure: three curves above, and a bar for each measure below."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from uniform_prior._support.argument_types import Features
from uniform_prior._support.checks import require
from uniform_prior._support.extras import import_extra
from uniform_prior.diagnostics.diagnosis import MEASURES, Curves, Diagnosis, diagnose, formatted
from uniform_prior.diagnostics.spectra import FLOOR

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_PRIOR: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1.2}
_COLOURS = 10  # in matplotlib's cycle


def plot_diagnostics(features: Diagnosis | Features | Mapping[str, Diagnosis | Features]) -> Figure:
    """Draws the measures of `diagnose` for one or several sets of features, side by side.

    Beside bars for the measures, it plots the singular values, each unit's standard deviation, and the median unit's
    quantiles against the prior's, with a band for the middle 80% of units.

    It returns a matplotlib `Figure`. Call `savefig` on it; pyplot is not involved.
    Needs matplotlib: `pip install 'uniform-prior[analysis]'`.

    Args:
        features: What `diagnose` returned, or a dict of such results by name. Features themselves may stand in
            their place, and are then diagnosed with the defaults.

    Examples:
        >>> import torch
        >>> from uniform_prior import plot_diagnostics
        >>> figure = plot_diagnostics({"plain": torch.randn(200, 8).relu(), "regularized": 2 * torch.rand(200, 8) - 1})
        >>> figure.savefig("features.png")
        >>> [axes.get_title() for axes in figure.axes[:3]]
        ['Values against the prior', 'Directions in use', 'Units in use']
    """
    new_figure = import_extra("matplotlib.figure", extra="analysis").Figure
    named = features if isinstance(features, Mapping) else {"features": features}
    require(len(named) > 0, "features", features, "a diagnosis, or a dict with at least one")
    for value in named.values():
        if not isinstance(value, Diagnosis) and not hasattr(value, "__array__"):
            raise TypeError(
                f"plot_diagnostics cannot draw a {type(value).__name__}. Pass features, the result of "
                'diagnose(features, labels), or a dict of either by name, as in {"before": first, "after": second}.'
            )
    diagnoses = [value if isinstance(value, Diagnosis) else diagnose(value) for value in named.values()]
    names = [textwrap.fill(str(name), 28) for name in named]

    bars_height = 0.7 + len(names) * (0.12 + 0.16 * max(name.count("\n") + 1 for name in names))
    figure = new_figure(figsize=(12, 3.8 + bars_height), layout="constrained")
    above, below = figure.subfigures(2, height_ratios=[3.8, bars_height])
    _draw_curves(above.subplots(1, 3), diagnoses)
    measures = [name for name in MEASURES if any(name in diagnosis.metrics() for diagnosis in diagnoses)]
    panels = below.subplots(1, len(measures), sharey=True)
    for axes, measure in zip(panels, measures, strict=True):
        _draw_bars(axes, measure, diagnoses)
    panels[0].set_yticks(range(len(names)), names, **_PLAIN)
    panels[0].set_ylim(len(names) - 0.4, -0.6)
    for index, label in enumerate(panels[0].get_yticklabels()):  # the names are the legend of the curves too
        label.set_color(f"C{index}")
    return figure


def _draw_curves(panels: Sequence[Axes], diagnoses: list[Diagnosis]) -> None:
    values, directions, units = panels
    drawn: dict[int, Curves] = {index: each._curves for index, each in enumerate(diagnoses) if each._curves}
    for index, curves in drawn.items():
        style: dict[str, Any] = {"color": f"C{index}", "linestyle": ("-", "--", "-.")[index // _COLOURS % 3]}
        low, middle, high = curves.quantiles
        values.fill_between(curves.levels, low, high, color=style["color"], alpha=0.15, linewidth=0)
        values.plot(curves.levels, middle, **style)
        values.plot(curves.levels, curves.prior_quantiles, **_PRIOR, zorder=3)
        largest = curves.singular_values[0] or 1.0
        _draw_ranked(directions, [max(value / largest, FLOOR) for value in curves.singular_values], style)
        _draw_ranked(units, curves.deviations, style)
    values.legend(handles=values.plot([], [], **_PRIOR, label="prior"), loc="upper left", frameon=False)
    values.set(
        title="Values against the prior", xlabel="quantile over the inputs", ylabel="median unit, and 10-90% of units"
    )
    directions.set(title="Directions in use", xlabel="direction", ylabel="singular value / largest", yscale="log")
    units.set(title="Units in use", xlabel="unit, sorted", ylabel="standard deviation")
    units.update_datalim([(1, 0)])
    units.autoscale_view()


def _draw_ranked(axes: Axes, values: list[float], style: dict[str, Any]) -> None:
    axes.plot(range(1, len(values) + 1), values, marker="." if len(values) <= 32 else "", markersize=3, **style)
    axes.locator_params(axis="x", integer=True)


def _draw_bars(axes: Axes, measure: str, diagnoses: list[Diagnosis]) -> None:
    values = [diagnosis.metrics().get(measure) for diagnosis in diagnoses]
    lengths = [value if value is not None and math.isfinite(value) else 0.0 for value in values]
    bars = axes.barh(range(len(values)), lengths, color=[f"C{index}" for index in range(len(values))])
    texts = ["no labels" if value is None else formatted(measure, value) for value in values]
    axes.bar_label(bars, texts, padding=3, **_PLAIN)
    axes.set(title=measure.replace("_", " ").capitalize(), xlim=(0, 1.45 * max(lengths) or 1), xticks=[])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
