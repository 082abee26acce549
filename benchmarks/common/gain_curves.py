"""The plot and the summary of long_training.py: test scores against the number of discriminator updates."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from pathlib import Path

import numpy as np

from common.harness import Results, Row
from common.harness.claims import MIN_SEEDS
from common.harness.intervals import Estimate, paired_estimate
from common.harness.plots import drawing
from uniform_prior import Adversarial

AUTHORS_UPDATES = 1000  # their 200 epochs of CUB are about 10,000 steps


def gain_curve(results: Results, row: Row) -> dict[int, Estimate]:
    """By the number of updates, the difference from the baseline at the same step, over the seeds that both have."""
    baseline = results.row(row.cell, row.baseline)
    ours, theirs = row.curves("test"), baseline.curves("test") if baseline else {}
    gains = np.array([ours[seed][:, 1] - theirs[seed][:, 1] for seed in sorted(ours.keys() & theirs.keys())])
    estimates = [paired_estimate(column, [0.0] * len(column)) for column in gains.T.tolist()]
    return dict(zip(_updates(results, row), estimates, strict=True)) if estimates else {}


def _updates(results: Results, row: Row) -> list[int]:
    """A variant without a discriminator takes the count of the one beside it, at the same step."""
    slow = any(other.settings.get("authors_recipe") for other in results.rows if other.cell == row.cell)
    steps = next(iter(row.curves("test").values()))[:, 0]
    return np.ceil(steps / (Adversarial.for_metric_learning().update_every if slow else 1)).astype(int).tolist()


def window(results: Results) -> str:
    """For `Benchmark.summary`: whether a gain on CUB comes before the harm, and when each is clear."""
    rows = [row for row in results.rows if "CUB" in row.cell and row.settings["uniformity"]]
    curves = [(row, curve) for row in rows if (curve := gain_curve(results, row))]
    if not curves or any(curve[0].count < MIN_SEEDS for _, curve in curves):
        return ""
    ahead = any(clear_at(curve, lambda low, _: low > 0) for _, curve in curves)
    sentences = [f"the adversarial regularizer had {'a' if ahead else 'no'} window of clear gain in Recall@1 on CUB"]
    for row, curve in curves:
        best = max(list(curve)[1:], key=lambda updates: curve[updates].mean)
        behind = clear_at(curve, lambda _, high: high < 0)
        sentences.append(
            f'In "{row.cell}", {results.benchmark.phrase(row.variant)} did best against the plain model after '
            f"{best:,} discriminator updates, with {curve[best]:+.1f} points, and "
            + (f"was first clearly behind after {behind[0]:,}" if behind else "never fell clearly behind")
        )
        if gain := curve.get(AUTHORS_UPDATES):
            sentences.append(f"At the authors' length of {AUTHORS_UPDATES:,} updates, the difference was {gain:+.1f}")
    return ". ".join(sentences)


def clear_at(curve: Mapping[int, Estimate], holds: Callable[[float, float], bool]) -> list[int]:
    """Where it holds of the interval and of the next one: among twenty, one may well miss zero by chance."""
    return [at for at, after in pairwise(curve) if holds(*curve[at].interval) and holds(*curve[after].interval)]


def plot_gain_curves(results: Results) -> Path:
    cells = list(dict.fromkeys(row.cell for row in results.rows))
    colours = {variant: f"C{n}" for n, variant in enumerate(dict.fromkeys(row.variant for row in results.rows))}
    with drawing(results, (9, 1 + 2.7 * len(cells))) as figure:
        for cell, (scores, gains) in zip(cells, figure.subplots(len(cells), 2, squeeze=False), strict=True):
            rows = [row for row in results.rows if row.cell == cell]
            for row in rows:
                colour, curves = colours[row.variant], np.array(list(row.curves("test").values()))
                scores.plot(_updates(results, row), curves[..., 1].mean(0), color=colour, label=row.variant)
                if curve := gain_curve(results, row):
                    gains.plot(list(curve), [gain.mean for gain in curve.values()], color=colour)
                    lows, highs = zip(*(gain.interval for gain in curve.values()), strict=True)
                    gains.fill_between(list(curve), lows, highs, color=colour, alpha=0.15)
            for axes in (scores, gains):
                axes.set_xlabel("Discriminator updates")
                if "CUB" in cell:
                    axes.axvline(AUTHORS_UPDATES, color="0.3", linestyle=":", label="the authors' length")
            scores.set_title(f"{cell} ({rows[0].records[0]['hardware']['name']})", loc="left", fontsize=10)
            scores.set_ylabel("Recall@1 (%)" if "CUB" in cell else "Accuracy (%)")
            scores.legend(frameon=False, fontsize=8)
            gains.set_ylabel("Points over none [95%]")
            gains.axhline(0, color="grey", linewidth=0.8)
    return results.figure()
