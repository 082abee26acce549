"""The one rule by which all of a paper's claims are judged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from common.harness.definition import Claim, Description
from common.harness.intervals import Estimate, difference_of
from common.harness.results import Results, Row

MIN_SEEDS = 3
REPRODUCED, NOT_REPRODUCED, INCONCLUSIVE, NOT_RUN = "reproduced", "not reproduced", "inconclusive", "not run"
AS_CLAIMED, IN_DIRECTION = "", "in direction; the paper gives no size"
SMALLER, OPPOSITE, NO_EFFECT = "a smaller effect", "the opposite effect", "no clear effect"


@dataclass(frozen=True)
class Finding:
    claim: Claim
    verdict: str
    reason: str = ""
    paper_gain: float | None = None
    difference: Estimate | None = None
    cell: str = ""
    scale: str = ""


def findings(benchmark: Description, scales: Sequence[Results]) -> list[Finding]:
    """Judge each claim on every cell that stands for the paper's, at every scale but `smoke`."""
    found = []
    for claim in benchmark.claims:
        metric = claim.metric or benchmark.headline
        gain = benchmark.paper_gain(claim.cell, claim.variant, claim.baseline, metric)
        tested = [
            finding
            for results in scales
            for row in results.rows
            if results.scale != "smoke" and (row.stands_for, row.variant) == (claim.cell, claim.variant)
            if (finding := _test(claim, metric, gain, results, row))
        ]
        found += tested or [Finding(claim, NOT_RUN, paper_gain=gain, cell=claim.cell)]
    return found


def _test(claim: Claim, metric: str, gain: float | None, results: Results, row: Row) -> Finding | None:
    baseline = results.row(row.cell, claim.baseline)
    if baseline is None or not (difference := difference_of(row.values(metric), baseline.values(metric))):
        return None
    if claim.relative_gain is not None:
        gain = claim.relative_gain * fmean(baseline.values(metric).values())
    verdict, reason = judge(
        difference,
        gain,
        lower_is_better=claim.lower_is_better,
        baseline_converged=baseline.converged,
        variant_converged=row.converged,
    )
    full_length = results.scale == "paper" or row.cell == claim.full_length_cell
    if verdict == NOT_REPRODUCED and claim.needs_paper_scale and not full_length:
        verdict, reason = INCONCLUSIVE, f"{reason}, but on a small fraction of the paper's training"
    return Finding(claim, verdict, reason, gain, difference, row.cell, results.scale)


def toward_claim(difference: Estimate, gain: float | None, *, lower_is_better: bool) -> list[float]:
    """The interval's ends, counted in the direction of the paper's effect."""
    direction = math.copysign(1, gain) if gain else -1 if lower_is_better else 1
    return sorted(direction * end for end in difference.interval)


def judge(
    difference: Estimate,
    gain: float | None,
    *,
    lower_is_better: bool,
    baseline_converged: bool,
    variant_converged: bool,
) -> tuple[str, str]:
    """Return the verdict on a paired difference, given the paper's, and its reason."""
    if difference.count < MIN_SEEDS:
        return INCONCLUSIVE, f"fewer than {MIN_SEEDS} seeds"
    if not math.isfinite(difference.mean):
        return INCONCLUSIVE, "a run diverged"
    if math.isnan(difference.interval[0]):
        return INCONCLUSIVE, "the seeds show no spread"
    if not baseline_converged:
        return INCONCLUSIVE, "the baseline had not converged"
    low, high = toward_claim(difference, gain, lower_is_better=lower_is_better)
    if high < abs(gain or 0):
        if not variant_converged:
            return INCONCLUSIVE, "short of the paper, but the method had not converged"
        return NOT_REPRODUCED, SMALLER if low > 0 else OPPOSITE if high < 0 else NO_EFFECT
    if low > 0:
        return REPRODUCED, AS_CLAIMED if gain else IN_DIRECTION
    return INCONCLUSIVE, "the interval holds both zero and the paper's effect" if gain else "the interval holds zero"
