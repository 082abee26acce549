"""Prints what each part of adapt_head adds. It patches private names, so it lives here and not among the benchmarks.

PYTHONPATH=benchmarks python tests/transfer/ablate_adapt_head.py --data DATA --out runs/ablation

Three constants guard against cases that these pairs lack. Each has a unit test that fails without it:

- SMALL_SHIFT: test_a_small_shift_of_narrow_features_does_not_merge_classes_that_overlap
- OVERSHOOT: test_a_shift_towards_a_class_is_not_taken_for_new_proportions
- TEMPERATURE: test_labels_too_few_to_tell_the_classes_apart_do_not_spoil_a_weak_head
"""

import math
import warnings
from collections import defaultdict
from dataclasses import replace
from unittest.mock import patch

import torch

import domain_shift
from common.harness import main
from common.shift.metrics import measure
from common.shift.models import domains_of
from common.shift.settings import LONG_TAIL, ONE_CLASS, QUARTER, SAME, UNKNOWN
from common.shift.task import Source, task_of
from uniform_prior import adapt_head, rows_to_label
from uniform_prior.evaluation import mean_interval
from uniform_prior.transfer import adapted_head, decision, domains, realignment, sampling

MIXES = (SAME, LONG_TAIL, QUARTER)
SOLVE = realignment.Realignment._solve


def constant(name, value):
    return patch.object(realignment, name, value)


def no_source_classes(model, mix, sums, lead):
    return 0 * sums, 0 * mix


def without_the_old_head(model, start, evidence, labelled):
    model._space.doubt *= 0
    return SOLVE(model, start, realignment._Term(*(0 * part for part in evidence)), labelled)


# The change, the mixes, what adapt_head is given, and the score.
ABLATIONS = {
    "No source classes": (
        patch.object(realignment.Realignment, "_source_classes", no_source_classes),
        MIXES,
        "",
        "accuracy",
    ),
    "No limit on the lead": (constant("LEAD", math.inf), MIXES, "", "accuracy"),
    "LEAD_IN_DOUBT = 0": (constant("LEAD_IN_DOUBT", 0), MIXES, "", "accuracy"),
    "PULL = 0": (constant("PULL", 0), MIXES, "", "accuracy"),
    "No neighbours": (patch.object(domains, "between_neighbours", lambda *_: 0), MIXES, "", "accuracy"),
    "No neighbours, one class": (
        patch.object(domains, "between_neighbours", lambda *_: 0),
        (ONE_CLASS,),
        "",
        "accuracy",
    ),
    "No unit length": (patch.object(sampling, "_FEW_ANSWERS", -1), MIXES, "", "accuracy"),
    "No estimated mix": (constant("_log_shares", torch.zeros_like), (QUARTER,), "", "accuracy"),
    "ROUNDS = 12": (constant("ROUNDS", 12), MIXES, "", "accuracy"),
    "No LEAN": (constant("LEAN", math.inf), (ONE_CLASS,), "", "accuracy"),
    "No LEAN, other mixes": (constant("LEAN", math.inf), MIXES, "", "accuracy"),
    "d = 0": (
        patch.object(realignment.Realignment, "_solve", without_the_old_head),
        MIXES,
        "few source rows",
        "accuracy",
    ),
    "SLACK = 0": (constant("SLACK", 0), (SAME,), "shares, few target rows", "accuracy"),
    "No familiarity": (patch.object(adapted_head, "familiarity", lambda old: 1), (UNKNOWN,), "", "unknowns"),
    "MOVED = 0.5": (constant("MOVED", 0.5), (UNKNOWN,), "no shift", "accuracy"),
    "LABEL_RIDGE = 1": (constant("LABEL_RIDGE", 1.0), MIXES, "labels", "accuracy"),
    "LABEL_PULL = PULL": (constant("LABEL_PULL", realignment.PULL), MIXES, "labels", "accuracy"),
    "No test of the labelled rows": (
        patch.object(decision, "are_representative", lambda *_: True),
        (SAME,),
        "labels of mistakes",
        "accuracy",
    ),
}
differences = defaultdict(list)


def scores(task, given):
    (source, target, _), truth, options = task.features(), task.parts(task.answers)[0], {}
    if given == "few source rows":
        answers = task.head(source).argmax(1)
        source = torch.cat([source[answers == label][:5] for label in answers.unique()])
    if given == "shares, few target rows":
        target, truth, options = target[:64], truth[:64], {"class_shares": "source"}
    scored = torch.ones(len(target), dtype=torch.bool)
    if given.startswith("labels"):
        mistakes = (task.head(target).argmax(1) != truth).nonzero()[:20, 0].tolist()
        asked = rows_to_label(target, 20) if given == "labels" else mistakes
        scored[asked], options = False, {"labels": {row: int(truth[row]) for row in asked}}
    return lambda: measure(adapt_head(task.head, source, target, **options)(target)[scored], truth[scored])


def run(run):
    found = domains_of(run)
    for source in (Source(run, domain, found) for domain in found if domain.training):
        for target in found:
            known = {}
            for name, (change, mixes, given, metric) in ABLATIONS.items():
                if (target is source.domain) == (given == "no shift"):
                    pair = []
                    for mix in mixes:
                        if (mix, given) not in known:
                            score = scores(task_of(source, target, mix), given)
                            known[mix, given] = score, score()
                        score, whole = known[mix, given]
                        with change:
                            pair.append(score()[metric] - whole[metric])
                    differences[name].append(sum(pair) / len(pair))
    return {"points": 0.0}


def cells(options):
    tuning = (cell for cell in domain_shift.cells(options) if cell.settings.family in ("PACS", "EuroSAT", "Digits"))
    return [replace(cell, variants={"none": {}}) for cell in tuning]


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "adapt_head")
    try:
        main(replace(domain_shift.BENCHMARK, run=run, cells=cells, seeds={"smoke": 1, "cpu": 1, "paper": 1}))
    finally:
        for name, values in differences.items():
            low, high = mean_interval(values)
            print(f"{name}: {sum(values) / len(values):+.1f} [{low:+.1f}, {high:+.1f}], {len(values)} pairs")
