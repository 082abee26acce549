"""One setting against the baseline: Student's interval on the paired differences, and what it allows us to say."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from uniform_prior._support.checks import require
from uniform_prior._support.student import (
    as_scores,
    half_width,
    require_confidence,
    standard_deviation,
    student_quantile,
)

Verdict = Literal["helps", "hurts", "no clear difference", "no verdict"]
Pair = tuple[float, float]  # the setting's score and the baseline's

IGNORES_SETTING = (
    "It scored exactly as the baseline did on every seed. Check that train uses its setting. "
    "The default regularizer also changes nothing if the features never collapse."
)
IGNORES_SEED = "Every seed gave the same scores. Check that train uses its seed and sets no fixed one of its own."
POWER = 0.8
MOST_SEEDS = 1000
_ROUNDING = 1e-6  # of the largest score, which may have been a float32


@dataclass(frozen=True)
class Difference:
    """A setting's score minus the baseline's, with a paired t interval.

    Leaving out runs that failed flatters the side that failed. A verdict therefore stands only if it goes against that
    side, or if both failed on the same seeds.

    Attributes:
        mean: The mean difference, over the seeds on which both have a finite score.
        interval: Its low and high end, or two NaNs where the runs show no spread to build it from.
        pairs: The number of those seeds.
        verdict: `"helps"`, `"hurts"`, `"no clear difference"`, or `"no verdict"` with the reason in `notes`.
        seeds_needed: With no clear difference, roughly how many seeds in all would detect a difference of this size
            with 80% power. It is None beyond 1,000.
        notes: What to know before trusting the figures.
    """

    mean: float
    interval: tuple[float, float]
    pairs: int
    verdict: Verdict
    seeds_needed: int | None = None
    notes: tuple[str, ...] = ()


def paired_difference(
    scores: Iterable[float], baseline: Iterable[float], *, higher_is_better: bool = True, confidence: float = 0.95
) -> Difference:
    """Judges runs that you trained elsewhere as `compare` would. Both lists hold one score per seed, in the same order.

    Needs SciPy: `pip install 'uniform-prior[analysis]'`.

    Examples:
        >>> from uniform_prior.comparison import paired_difference
        >>> gain = paired_difference([72.1, 75.4, 73.0], baseline=[70.1, 72.4, 69.0])
        >>> gain.verdict, [round(end, 1) for end in gain.interval]
        ('helps', [0.5, 5.5])
    """
    ours, theirs = dict(enumerate(as_scores(scores, "scores"))), dict(enumerate(as_scores(baseline, "baseline")))
    require(len(ours) == len(theirs), "The length of baseline", len(theirs), f"that of scores, {len(ours)}")
    require(isinstance(higher_is_better, bool), "higher_is_better", higher_is_better, "True or False")
    require_confidence(confidence)
    return judge(ours, theirs, higher_is_better=higher_is_better, error_rate=1 - confidence)


def judge(
    scores: Mapping[int, float], baseline: Mapping[int, float], *, higher_is_better: bool, error_rate: float
) -> Difference:
    """`error_rate` is the chance that this one interval may miss the true difference."""
    shared = [(scores[seed], baseline[seed]) for seed in scores if seed in baseline]
    pairs = [pair for pair in shared if all(map(math.isfinite, pair))]
    difference = _from_finite(pairs, higher_is_better, error_rate)
    return difference if len(pairs) == len(shared) else _allowing_for_failures(difference, shared)


def average(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else math.nan


def _from_finite(pairs: Sequence[Pair], higher_is_better: bool, error_rate: float) -> Difference:
    count, mean = len(pairs), average([score - base for score, base in pairs])
    if obstacle := _obstacle(pairs):
        return Difference(mean, (math.nan, math.nan), count, "no verdict", notes=(obstacle,))
    deviation = _deviation(pairs)
    half = half_width(deviation, count, error_rate=error_rate)
    interval = mean - half, mean + half
    if abs(mean) > half:
        return Difference(mean, interval, count, "helps" if (mean > 0) == higher_is_better else "hurts")
    return Difference(mean, interval, count, "no clear difference", _seeds_needed(mean, deviation, count, error_rate))


def _obstacle(pairs: Sequence[Pair]) -> str | None:
    if len(pairs) < 2:
        return "An interval needs two seeds on which both it and the baseline have a finite score."
    if all(score == base for score, base in pairs):
        return IGNORES_SETTING
    return IGNORES_SEED if len(set(pairs)) == 1 else None


def _deviation(pairs: Sequence[Pair]) -> float:
    deviation = standard_deviation([score - base for score, base in pairs])
    scores = sorted(score for pair in pairs for score in pair)
    rounding = _ROUNDING * max(map(abs, scores))
    if deviation > rounding:
        return deviation
    # Coarse scores, such as accuracy on a small set, give equal differences by chance, which would pass for
    # certainty. Each of a pair's scores is only known to one step, with the variance step² / 12.
    step = min((high - low for low, high in pairwise(scores) if high - low > rounding), default=0.0)
    return max(deviation, step / math.sqrt(6))


def _seeds_needed(mean: float, deviation: float, count: int, error_rate: float) -> int | None:
    """The fewest seeds that find a difference of this size and spread with the chance `POWER`."""

    def enough(seeds: int) -> bool:
        standard_errors = student_quantile(seeds, 1 - error_rate / 2) + student_quantile(seeds, POWER)
        return standard_errors * deviation / math.sqrt(seeds) <= abs(mean)

    options = range(count + 1, MOST_SEEDS + 1)
    first = bisect_left(options, True, key=enough)
    return options[first] if first < len(options) else None


def _allowing_for_failures(difference: Difference, shared: Sequence[Pair]) -> Difference:
    """Leaving out a failed run flatters its side, so a verdict only stands if it goes against that side."""
    failed = [(not math.isfinite(score), not math.isfinite(base)) for score, base in shared]
    own, baselines = map(sum, zip(*failed, strict=True))
    note = f"Of {len(shared)} seeds, it gave NaN or infinity on {own} and the baseline on {baselines}."
    flatters_setting = (True, False) in failed and difference.verdict != "hurts"
    flatters_baseline = (False, True) in failed and difference.verdict != "helps"
    if flatters_setting or flatters_baseline:
        note += " Those are left out, which flatters the side that failed. To count them, return a worst-case score."
        return replace(difference, verdict="no verdict", seeds_needed=None, notes=(note, *difference.notes))
    return replace(difference, notes=(f"{note} Those are left out.", *difference.notes))
