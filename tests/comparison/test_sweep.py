import math
import random

import numpy as np
import pytest
import torch

from uniform_prior import compare
from uniform_prior.comparison import sweep

CANDIDATES = {"none": [0], "ours": [1, 5, 3], "L2": [2, -1, -2]}
RUNS = 7 * 3 + 3 * 5


def score(setting, seed):
    return setting + random.Random(f"{setting} {seed}").gauss(0, 0.1)


def recording(calls, stop_after=None):
    def train(setting, seed):
        if len(calls) == stop_after:
            raise KeyboardInterrupt
        calls.append((setting, seed))
        return score(setting, seed)

    return train


def test_against_is_a_comparison_with_that_setting_first():
    result = compare(score, {"none": 0, "ours": 1, "L2": 2})
    other = result.against("L2")
    assert str(other) == str(compare(score, {"L2": 2, "none": 0, "ours": 1}))
    assert (result.differences["ours"].verdict, other.differences["ours"].verdict) == ("helps", "hurts")
    with pytest.raises(ValueError, match=r"one of the settings \['none', 'ours', 'L2'\], but is 'l2'"):
        result.against("l2")


@pytest.mark.parametrize(("higher_is_better", "ours", "control"), [(True, 5, 2), (False, 1, -2)])
def test_it_is_a_comparison_of_the_best_settings_on_fresh_seeds(higher_is_better, ours, control):
    result = sweep(recording(calls := []), CANDIDATES, higher_is_better=higher_is_better)
    assert result.chosen == {"none": 0, "ours": ours, "L2": control}
    expected = compare(score, result.chosen, seeds=range(1000, 1005), higher_is_better=higher_is_better)
    assert result.differences == expected.differences
    assert str(result.against("L2")).endswith(str(expected.against("L2")))
    assert len(set(calls)) == len(calls) == RUNS
    assert {tuple(scores) for scores in result.tuning.scores.values()} == {(0, 1, 2)}


@pytest.mark.parametrize("weights", [np.arange(1, 4), torch.arange(1, 4), range(1, 4)])
def test_arrays_of_weights_serve_as_lists(weights):
    assert str(sweep(score, {"none": [0], "ours": weights})) == str(sweep(score, {"none": [0], "ours": [1, 2, 3]}))


def test_the_printout_names_the_winners_and_one_at_an_end():
    lines = str(sweep(score, CANDIDATES)).splitlines()
    assert lines[1:3] == ["  ours: 5", "  L2: 2 (at an end of its list: a better one may lie beyond)"]


def test_the_luck_that_wins_the_choice_is_not_in_the_verdict():
    def noise(setting, seed):
        return random.Random(f"{setting} {seed}").gauss(0, 1)

    chosen, confirmed = [], []
    for study in range(20):
        result = sweep(noise, {"none": [study], "ours": [(study, n) for n in range(6)]}, seeds=2, progress=False)
        chosen.append(max(difference.mean for difference in result.tuning.differences.values()))
        confirmed.append(result.differences["ours"].mean)
    assert sum(chosen) / 20 > 0.5
    assert abs(sum(confirmed) / 20) < 0.3


def test_another_metric_judges_the_same_choice():
    result = sweep(lambda *run: {"validation": score(*run), "test": -score(*run)}, CANDIDATES)
    tested = result.by("test", higher_is_better=True)
    assert (tested.chosen["ours"], tested.differences["ours"].verdict) == (5, "hurts")


def test_a_candidate_that_fails_once_is_not_chosen():
    assert sweep(lambda *run: math.nan if run == (5, 1) else score(*run), CANDIDATES).chosen["ours"] == 3


def test_counted_fresh_seeds_avoid_those_of_the_choice():
    assert list(sweep(score, CANDIDATES, seeds=[1000, 1002], fresh_seeds=2).scores["ours"]) == [1001, 1003]


@pytest.mark.parametrize("stop_after", [4, 21, 25])
@pytest.mark.parametrize("has_file", [False, True])
def test_it_resumes_from_either_stage(stop_after, has_file, tmp_path):
    path, calls = tmp_path / "runs.jsonl", []
    with pytest.raises(KeyboardInterrupt) as caught:
        sweep(recording(calls, stop_after), CANDIDATES, results_file=path if has_file else None)
    if not has_file:
        caught.value.comparison.save(path)
    assert str(sweep(recording(calls), CANDIDATES, results_file=path)) == str(sweep(score, CANDIDATES))
    assert len(calls) == RUNS


def test_a_saved_sweep_serves_longer_lists_with_a_new_winner(tmp_path):
    sweep(score, CANDIDATES).save(path := tmp_path / "runs.jsonl")
    longer = {"none": [0], "ours": [9, 1, 5, 3], "L2": [-9, 2, -1, -2]}
    assert sweep(recording(calls := []), longer, results_file=path).chosen["ours"] == 9
    assert {setting for setting, _ in calls} == {9, -9}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidates": {"none": 0, "ours": [1, 2]}}, "lists of settings"),
        ({"candidates": {"ours": [1, 2]}}, "two or more"),
        ({"candidates": {"none": [0], "ours": []}}, "lists of settings"),
        ({"candidates": {"none": [0], 1: [1]}}, "a string"),
        ({"candidates": {"none": [0], "ours": [1, 2], "L2": [3]}}, "unequal numbers"),
        ({"candidates": {"L2": [3, 4], "ours": [1, 2, 5]}}, "unequal numbers"),
        ({"candidates": {"none": [0], "ours": [lambda: 1, lambda: 2]}}, "same repr"),
        ({"fresh_seeds": [2, 3]}, r"\[2\] are in both"),
        ({"fresh_seeds": 1}, "fresh_seeds must be"),
    ],
)
def test_bad_input_is_named_before_any_run(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(recording([], stop_after=0), **{"candidates": CANDIDATES} | options)
