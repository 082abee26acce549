"""The sentences that open a script's output and its page: a verdict on each of the paper's tables, or a mean gain."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from statistics import fmean

from common.harness import claims
from common.harness.benchmark import Benchmark
from common.harness.claims import Finding
from common.harness.intervals import Estimate, mean_of
from common.harness.results import Results, Row
from common.harness.tables import in_a_sentence

_ANSWERS = {
    claims.AS_CLAIMED: "Yes, in {}.",
    claims.IN_DIRECTION: "Yes, in {}.",
    claims.SMALLER: "Yes, in {}, but by less than in the paper.",
    claims.NO_EFFECT: "Not in {}: there was no clear gain.",
    claims.OPPOSITE: "Not in {}: the score got worse.",
}


@dataclass(frozen=True)
class Answer:
    """To the question that one table of a paper asks."""

    source: str
    question: str
    verdict: str = "This has not been run."
    evidence: str = ""
    command: str = ""

    def __str__(self) -> str:
        return f"{self.source}. {self.question} {self.verdict} {self.evidence}".rstrip()


def summary(benchmark: Benchmark, scales: Sequence[Results]) -> list[str]:
    """Paragraphs of plain text, on the largest scale."""
    if not scales:
        return ["No results are published."]
    results = scales[-1]
    if results.scale == "smoke":
        return ["The smoke scale only shows that the code runs. Its figures mean nothing."]
    if answered := [str(answer) for answer in answers(benchmark, scales) if answer.evidence]:
        return answered
    first = [row.variant for row in results.rows if results.difference(row, results.metric)][:1]
    clause = (benchmark.summary and benchmark.summary(results)) or mean_change(results, first)
    return [f"In {_runs(results.scale, results.rows)}, {clause or 'no variant has a baseline to compare with'}."]


def mean_change(results: Results, variants: Sequence[str], metric: str = "", cells: Container[str] = ()) -> str:
    """For `Benchmark.summary`: the first variant's mean change in `cells`, or in all, then the others' in the same."""
    metric = metric or results.metric
    rows = [row for row in results.rows if (not cells or row.cell in cells) and results.difference(row, metric)]
    if not (own := [row for row in rows if row.variant in variants[:1]]):
        return ""
    found = {(row.cell, row.variant): gain for row in rows if (gain := results.difference(row, metric))}
    changes, phrase = {}, results.benchmark.phrase
    for variant in variants:
        gains = [found[row.cell, variant] for row in own if (row.cell, variant) in found]
        if len(gains) == len(own):
            changes[phrase(variant)] = gains[0] if len(own) == 1 else Estimate.of([gain.mean for gain in gains])
    where = f'in the experiment "{own[0].cell}"' if len(own) == 1 else f"on average over {len(own)} cases"
    baseline = " or ".join(dict.fromkeys(phrase(str(row.baseline)) for row in own))
    return changed(results.benchmark.metrics.get(metric, metric), changes, baseline, where)


def changed(score: str, changes: Mapping[str, Estimate], baseline: str, where: str) -> str:
    """For `Benchmark.summary`: how the first method differs from the baseline, then how its controls do.

    The methods and the baseline are named as a sentence would name them, such as "the plain model".
    """
    (method, change), *controls = changes.items()
    low, high = change.interval
    verb = "raised" if low > 0 else "lowered" if high < 0 else "did not clearly change"
    text = f"{method} {verb} {in_a_sentence(score)} compared with {baseline}"
    if math.isnan(low):
        text = f"{method} was compared with {baseline} in {in_a_sentence(score)}, without an interval"
    text += f". The difference was {change:+.1f}{' points' * score.endswith('(%)')} {where}"
    others = " and ".join(f"{other:+.1f} for {name}" for name, other in controls)
    return text + (others and f", against {others}")


def answers(benchmark: Benchmark, scales: Sequence[Results]) -> list[Answer]:
    """One for each question of the claims, from the largest scale that has run it."""
    questions = sorted({(claim.source, claim.question) for claim in benchmark.claims if claim.question})
    found = {asked: Answer(*asked) for asked in questions}
    for results, (source, question) in product(scales, questions):
        table = [f for f in claims.findings(benchmark, [results]) if f.claim.source == source and f.difference]
        asked = [finding for finding in table if finding.claim.question == question]
        if asked := [finding for finding in asked if finding.paper_gain is not None] or asked:
            found[source, question] = _answer(results, asked, table)
    return list(found.values())


def _answer(results: Results, asked: Sequence[Finding], table: Sequence[Finding]) -> Answer:
    claim, benchmark = asked[0].claim, results.benchmark
    metric = claim.metric or benchmark.headline
    rows, baselines, controls = (
        [row for finding in asked if (row := results.row(finding.cell, variant))]
        for variant in (claim.variant, claim.baseline, claim.control)
    )
    gain = mean_of([finding.difference for finding in asked if finding.difference])
    paper_gain = _mean([finding.paper_gain for finding in asked])
    paper_score = _mean([benchmark.paper_figure(finding.claim.cell, claim.variant, metric) for finding in asked])
    ours = f"Our runs scored {fmean(row.estimate(metric).mean for row in rows):.1f}"
    ours += f" on average over {len(asked)} settings" * (len(asked) > 1)
    ours += f", and differed from the baseline by {gain:+.1f}."
    paper = "Our copy of the paper lacks this score."
    if paper_score is not None:
        paper = f"The paper reports {paper_score:{'.1f' if len(asked) > 1 else 'g'}}"
        paper += "." if paper_gain is None else f" and a difference of {paper_gain:+.1f}."

    # The verdict says what these runs show. Whether they had converged is said apart.
    _, reason = claims.judge(
        gain, paper_gain, lower_is_better=claim.lower_is_better, baseline_converged=True, variant_converged=True
    )
    verdict = _ANSWERS.get(reason, f"Undecided in {{}}: {reason}.").format(_runs(results.scale, rows))
    evidence = [_tally(table), "Some runs had not converged." * any(not row.converged for row in (*rows, *baselines))]
    if len(gains := [own for row in controls if (own := results.difference(row, metric))]) == len(asked):
        evidence.insert(0, f"The difference for {claim.control}, a control, was {mean_of(gains):+.1f}.")
    command = f"python benchmarks/{benchmark.name}.py --scale {results.scale}{_flags(rows)}"
    return Answer(claim.source, claim.question, verdict, " ".join(filter(None, [ours, paper, *evidence])), command)


def _tally(table: Sequence[Finding]) -> str:
    ends = [
        claims.toward_claim(f.difference, f.paper_gain, lower_is_better=f.claim.lower_is_better)
        for f in table
        if f.difference and f.difference.count >= claims.MIN_SEEDS
    ]
    agree, disagree = sum(low > 0 for low, _ in ends), sum(high < 0 for _, high in ends)
    said = f"{agree or 'none'} clearly went the paper's way and {disagree or 'none'} the other way"
    return f"Of {len(table)} comparisons, {said}." if len(table) > 1 and agree + disagree else ""


def _mean(figures: Sequence[float | None]) -> float | None:
    return None if None in figures else fmean(figure or 0 for figure in figures)


def _flags(rows: Sequence[Row]) -> str:
    """The script's own, which follow the device in a recorded command."""
    commands = (record["command"].partition(" --device ")[2] for row in rows for record in row.records)
    return "".join(dict.fromkeys(f" {flags}" for command in commands if (flags := command.partition(" ")[2])))


def _runs(scale: str, rows: Sequence[Row]) -> str:
    """Flags can shrink the `paper` scale, and so can a subset of the data, so both are named."""
    if scale != "paper":
        return "small runs"
    subset = any("subset" in data["label"] for row in rows for data in row.records[0]["data"])
    return f"runs at --scale paper{_flags(rows)}" + " on a subset of the data" * subset
