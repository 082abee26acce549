"""Each variant's gain over its baseline across several cells, whose variants have the same names."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from common.harness.intervals import Estimate, by_seed, paired_estimate
from common.harness.results import Results, Row
from common.harness.tables import describe_difference, table

Gains = dict[str, dict[int, float]]  # by cell and seed


def gains_of(rows: Sequence[Row], metric: str) -> dict[str, Gains]:
    """By variant. Only variants and seeds that have run in all these rows' cells count, so that means compare."""
    scores, cells = {(row.cell, row.variant): row.values(metric) for row in rows}, {row.cell for row in rows}
    found = {}
    for variant in dict.fromkeys(row.variant for row in rows if row.baseline):
        own = [row for row in rows if row.variant == variant and row.baseline]
        gains = {row.cell: by_seed(row.values(metric), scores.get((row.cell, str(row.baseline)), {})) for row in own}
        if seeds := set.intersection(*(set(gains.get(cell, ())) for cell in cells)):
            found[variant] = {cell: {seed: gains[cell][seed] for seed in sorted(seeds)} for cell in gains}
    return found


def mean_gain(gains: Gains) -> Estimate:
    """Its interval covers the seeds, not the choice of cells."""
    means = [fmean(of_seed) for of_seed in zip(*(cell.values() for cell in gains.values()), strict=True)]
    return paired_estimate(means, [0.0] * len(means))


def gains_table(
    results: Results, metric: str, found: dict[str, Gains], *, scored: Sequence[str], control: str | None = None
) -> str:
    """The `scored` variants, such as the baseline, end it with their scores. Gains are also set against `control`'s."""
    cells, lines = list(next(iter(found.values()), ())), []
    for variant, gains in found.items():
        means, lead = [fmean(gains[cell].values()) for cell in cells], None
        if control in found and control != variant:
            lead = mean_gain({cell: by_seed(gains[cell], found[control][cell]) for cell in cells})
        figures = (f"{figure:+.1f}" for figure in (np.median(means), np.min(means), *means))
        lines.append([variant, describe_difference(mean_gain(gains)), describe_difference(lead), *figures])
    for variant in scored:
        scores = [f"{row.estimate(metric).mean:.1f}" if (row := results.row(cell, variant)) else "" for cell in cells]
        lines += [[f"Score of {results.benchmark.phrase(variant)}", "", "", "", "", *scores]] * any(scores)
    return table(["Method and weight", "Mean gain", f"Lead over {control}", "Median", "Worst", *cells], lines)
