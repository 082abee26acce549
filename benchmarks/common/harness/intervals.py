"""Means over seeds, with Student's 95% interval."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from uniform_prior.comparison import paired_difference
from uniform_prior.evaluation import mean_interval


@dataclass(frozen=True)
class Estimate:
    """One seed gives no spread: its deviation and interval are NaN."""

    mean: float
    deviation: float
    count: int
    interval: tuple[float, float]

    @classmethod
    def of(cls, values: Sequence[float]) -> Estimate:
        if len(values) < 2:
            return cls(float(np.mean(values)), math.nan, len(values), (math.nan, math.nan))
        return cls(float(np.mean(values)), float(np.std(values, ddof=1)), len(values), mean_interval(values))

    def __format__(self, style: str) -> str:
        """As in `f"{gain:+.1f}"`, which gives `+1.5 [+1.1, +1.8]`, or the mean alone if there is no interval."""
        mean, low, high = (format(value, style) for value in (self.mean, *self.interval))
        return f"{mean} [{low}, {high}]" if math.isfinite(self.interval[0]) else mean


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Of independent estimates, each with seeds of its own, with Welch's interval. The count is the smallest."""
    from scipy.stats import t  # slow to import

    freedoms = np.array([each.count - 1 for each in estimates])
    variances = (np.array([each.interval[1] - each.mean for each in estimates]) / t.ppf(0.975, freedoms)) ** 2
    mean, total = float(np.mean([each.mean for each in estimates])), variances.sum()
    reach = float(t.ppf(0.975, total**2 / (variances**2 / freedoms).sum()) * total**0.5 / len(estimates))
    return Estimate(mean, math.nan, int(freedoms.min()) + 1, (mean - reach, mean + reach))


def by_seed(values: Mapping[int, float], baseline: Mapping[int, float]) -> dict[int, float]:
    """The differences, on the seeds that both have."""
    return {seed: values[seed] - baseline[seed] for seed in sorted(values.keys() & baseline.keys())}


def difference_of(values: Mapping[int, float], baseline: Mapping[int, float]) -> Estimate | None:
    seeds = by_seed(values, baseline)
    return paired_estimate([values[seed] for seed in seeds], [baseline[seed] for seed in seeds]) if seeds else None


def paired_estimate(scores: Sequence[float], baseline: Sequence[float]) -> Estimate:
    """With `compare`'s interval, which is NaN where the seeds show no spread. A run that diverged makes all NaN."""
    estimate = Estimate.of(np.subtract(scores, baseline).tolist())
    return (
        replace(estimate, interval=paired_difference(scores, baseline).interval)
        if math.isfinite(estimate.mean)
        else estimate
    )
