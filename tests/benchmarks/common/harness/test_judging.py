"""Intervals, convergence, verdicts, and how they are shown."""

import dataclasses
import math

import numpy as np
import pytest
from scipy import stats

from common.harness import Claim, Results
from common.harness.claims import findings, judge
from common.harness.intervals import Estimate, difference_of, mean_of
from common.harness.pages import for_terminal
from common.harness.summary import mean_change, summary
from common.harness.tables import describe_difference, metric_tables, table
from common.harness.training import LATE_SHARE, late_share
from toy_benchmark import BENCHMARK


def test_the_interval_is_that_of_the_paired_t_test_over_shared_seeds():
    ours, baseline = np.random.default_rng(0).normal(size=(2, 6))
    difference = difference_of(dict(enumerate(ours)), dict(reversed(list(enumerate(baseline[:5])))))
    assert difference.interval == pytest.approx(tuple(stats.ttest_rel(ours[:5], baseline[:5]).confidence_interval()))
    assert difference_of({0: 1.0}, {1: 1.0}) is None


@pytest.mark.parametrize(
    ("ours", "baseline", "shown", "reason"),
    [
        ([12, 22, 32], [10, 20, 30], "+2.00 [-0.03, +4.03]", "holds both"),  # equal by chance, as coarse scores are
        ([12, 12, 12], [10, 10, 10], "+2.00 (no spread)", "no spread"),
        ([12, 23, 34, math.nan], [10, 20, 30, 40], "diverged", "diverged"),
    ],
)
def test_neither_equal_differences_nor_a_diverged_run_settle_a_claim(ours, baseline, shown, reason):
    difference = difference_of(dict(enumerate(ours)), dict(enumerate(baseline)))
    verdict, why = judge(difference, 2, lower_is_better=False, baseline_converged=True, variant_converged=True)
    assert (describe_difference(difference), verdict) == (shown, "inconclusive")
    assert reason in why


@pytest.mark.parametrize(
    ("curve", "converged"),
    [
        (1 - np.exp(-np.arange(40) / 5), True),
        ([0, 5, 8, 9, 10, 9, 9, 8, 8, 7, 7], True),  # overfitting
        (np.arange(40), False),
        (np.sqrt(np.arange(40)), False),
        (np.zeros(40), False),
        (-np.arange(40), False),
        ([0, 5, 8, 9, 10, 9, 9, 0, 0, 0, 0], False),  # collapsed
        ([0, 1, 1, 1], False),
        ([0, *[1] * 20, math.nan], False),
    ],
)
def test_convergence(curve, converged):
    assert (late_share(list(map(float, curve))) <= LATE_SHARE) == converged


@pytest.mark.parametrize(
    ("differences", "gain", "changes", "verdict", "reason"),
    [
        ([3, 4, 5], 4.4, {}, "reproduced", ""),
        ([13, 14, 15], 4.4, {}, "reproduced", ""),
        ([-3, -4, -5], -4.4, {}, "reproduced", ""),
        ([3, 4, 5], None, {}, "reproduced", "in direction"),
        ([3, 4, 5], 18, {}, "not reproduced", "smaller"),
        ([-1, 0, 1], 4.4, {}, "not reproduced", "no clear effect"),
        ([3, 4, 5], -4.4, {}, "not reproduced", "opposite"),
        ([3, 4, 5], None, {"lower_is_better": True}, "not reproduced", "opposite"),
        ([-3, 2, 7], 4.4, {}, "inconclusive", "both zero and"),
        ([4.4, 4.5], 4.4, {}, "inconclusive", "fewer than 3"),
        ([-1, 0, 1], 4.4, {"baseline_converged": False}, "inconclusive", "baseline"),
        ([3, 4, 5], 4.4, {"baseline_converged": False}, "inconclusive", "baseline"),
        ([-1, 0, 1], 4.4, {"variant_converged": False}, "inconclusive", "method"),
    ],
)
def test_verdicts(differences, gain, changes, verdict, reason):
    facts = {"lower_is_better": False, "baseline_converged": True, "variant_converged": True} | changes
    found = judge(Estimate.of(differences), gain, **facts)
    assert found[0] == verdict
    assert reason in found[1]


def results_of(scale="cpu", benchmark=BENCHMARK, decay=(1.2, 2.3, 3.4), **changes):
    scores = {"plain": [1.0, 2.0, 3.0], "decay": decay}
    shared = {"cell": "small", "stands_for": "fast", "setup": "s", "converged": True, "departures": "a third"}
    shared |= {"command": f"python toy.py --scale {scale} --device cpu", **changes}
    records = [
        {"variant": variant, "seed": seed, "metrics": {"error": score}, "position": [0, position]}
        | {"baseline": "plain" if position else None, "settings": {}, "data": [{"label": "lines"}], **shared}
        for position, variant in enumerate(scores)
        for seed, score in enumerate(scores[variant])
    ]
    return Results(benchmark, scale, None, records)


def test_the_table_sets_the_papers_figures_beside_ours():
    (text,) = metric_tables(BENCHMARK, results_of())
    rows = [[text.strip() for text in line.split("|")[1:-1]] for line in text.splitlines()]
    assert text.startswith('**small**, with 3 seeds. Differences are from "plain".')
    assert ["plain", "2.00 ± 1.00", "", "0.25"] in rows
    assert ["decay", "2.30 ± 1.10", "+0.30 [+0.05, +0.55]", "0.5 (+0.25)"] in rows


def test_a_table_drops_empty_columns_and_says_a_constant_one_once():
    text = table(["Name", "Score", "Empty", "Seeds"], [["a", "1.0", "", "3"], ["b", "1.0", "", "3"]])
    assert (text.splitlines()[0], text.splitlines()[-1]) == ("| Name | Score |", "Seeds in every row: 3.")


def test_the_mean_of_settings_keeps_every_seed_and_has_welchs_interval():
    few, many = np.random.default_rng(0).normal(size=3), np.random.default_rng(1).normal(3, 4, size=12)
    expected = stats.ttest_ind(few / 2, -many / 2, equal_var=False).confidence_interval()
    assert mean_of([Estimate.of(few), Estimate.of(many)]).interval == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({}, "Yes, in small runs. Our runs scored 2.3, and differed from the baseline by +0.3 [+0.1, +0.5]."),
        ({}, "The paper reports 0.5 and a difference of +0.2."),
        ({"decay": (1.1, 2.11, 3.12)}, "Yes, in small runs, but by less than in the paper."),
        ({"decay": (0.99, 2.0, 3.01)}, "Not in small runs: there was no clear gain."),
        ({"decay": (0.5, 1.6, 2.5)}, "Not in small runs: the score got worse."),
        ({"decay": (0.0, 2.0, 4.0)}, "Undecided in small runs: the interval holds both"),
        ({"decay": (1.3,)}, "Undecided in small runs: fewer than 3 seeds."),
        ({"decay": (1.2, 2.3, None)}, "Undecided in small runs: a run diverged."),
        ({"converged": False}, "Some runs had not converged."),
        ({"scale": "smoke"}, "Its figures mean nothing."),
        ({"scale": "paper"}, "Yes, in runs at --scale paper."),
        ({"scale": "paper", "command": "toy --device cuda --steps 5"}, "in runs at --scale paper --steps 5."),
        ({"scale": "paper", "data": [{"label": "lines (subset: 9 of 90)"}]}, "paper on a subset of the data."),
    ],
)
def test_the_summary_follows_the_results_and_names_their_scale(changes, said):
    (sentence,) = summary(BENCHMARK, [results_of(**changes)])
    assert said in sentence


def test_a_script_without_claims_gets_a_sentence_too():
    plain = dataclasses.replace(BENCHMARK, claims=(), summary=lambda results: mean_change(results, ["absent"]))
    assert summary(plain, [results_of(benchmark=dataclasses.replace(plain, phrases={"plain": "no decay"}))]) == [
        'In small runs, "decay" raised squared error compared with no decay. '
        'The difference was +0.3 [+0.1, +0.5] in the experiment "small".'
    ]
    assert "no variant has a baseline" in summary(plain, [results_of(decay=())])[0]


def test_the_terminal_gets_the_summary_first_and_little_else():
    records = [record | {"cell": f"{index} " * 70} for index in range(50) for record in results_of().records]
    lines = for_terminal(BENCHMARK, Results(BENCHMARK, "cpu", None, records)).splitlines()
    assert lines[0].startswith("Table 1. Does decay matter? Yes")
    assert (len(lines) < 27, max(map(len, lines)) <= 100, lines[-1]) == (True, True, "... and 88 more")


def test_every_claim_gets_a_verdict_and_smoke_runs_give_none():
    assert [f.verdict for f in findings(BENCHMARK, [results_of()])] == ["reproduced", "not run"]
    assert [f.verdict for f in findings(BENCHMARK, [results_of("smoke")])] == ["not run", "not run"]


def test_a_relative_claim_scales_with_our_baseline():
    benchmark = dataclasses.replace(BENCHMARK, claims=[Claim("4.6", "fast", "decay", "plain", relative_gain=0.3)])
    [finding] = findings(benchmark, [results_of(benchmark=benchmark)])
    assert (finding.paper_gain, finding.verdict) == (pytest.approx(0.6), "not reproduced")


@pytest.mark.parametrize(
    ("scale", "full_length", "verdict"),
    [("cpu", "another", "inconclusive"), ("cpu", "small", "not reproduced"), ("paper", None, "not reproduced")],
)
def test_only_a_run_as_long_as_the_papers_refutes_a_claim_that_needs_one(scale, full_length, verdict):
    claim = Claim("4.6", "fast", "decay", "plain", relative_gain=0.3, needs_paper_scale=True)
    benchmark = dataclasses.replace(BENCHMARK, claims=[dataclasses.replace(claim, full_length_cell=full_length)])
    assert [finding.verdict for finding in findings(benchmark, [results_of(scale, benchmark)])] == [verdict]


def test_names_stay_text_in_a_table():
    last = table(["Name"], [["a|b <i> [c](d)\n*e* snake_case"]]).splitlines()[-1]
    assert last == r"| a\|b \<i> [c]\(d) \*e\* snake_case |"
