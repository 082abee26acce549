"""A run: one method on all pairs and mixes of a cell."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import Tensor

from common.harness import Run
from common.shift.domains import targets_of
from common.shift.methods import METHODS, NONE, OURS, chooser, runs_network
from common.shift.metrics import ACCURACY, CALIBRATION, FRESH, measure
from common.shift.models import domains_of
from common.shift.settings import Settings
from common.shift.task import Source, Task, task_of

OWN_CALIBRATION = "own ECE"
_FEWEST_ROWS_PER_LABEL = 1.5  # a smaller draw would leave too few rows to score


def run(run: Run[Settings]) -> dict[str, float]:
    """Scores less the old head's on the same rows, so that runs from different machines can stand side by side.

    `source→target/mix` is a draw's gain in accuracy. `shift/mix/metric` and `no shift/mix/metric` are means over the
    pairs. Only the method "none" stores the old head's own scores.
    """
    settings, found, seconds = run.settings, defaultdict(list), []
    clock = time.process_time if run.device.type == "cpu" else time.perf_counter
    for task in _tasks(run):
        answers = task.parts(task.answers)[0]
        choose = chooser(settings.method)
        asked = [int(row) for row in choose(task.features()[1], settings.asked)] if choose else []
        task = replace(task, labels={row: int(answers[row]) for row in asked if answers[row] >= 0})
        started = clock()
        logits = METHODS[settings.method](task, **settings.options)
        seconds.append(clock() - started)

        scores = scores_of(task, logits, asked)
        own = {OWN_CALIBRATION: scores[CALIBRATION]}
        if settings.method != NONE:
            before = scores_of(task, METHODS[NONE](task), asked)
            scores = {metric: score - before[metric] for metric, score in scores.items()}
        source, target = task.source.domain.name, task.target.name
        found[f"{source}→{target}/{task.mix}"].append(scores.pop(ACCURACY))
        gives_probabilities = choose or settings.method in (NONE, OURS)
        for metric, score in (scores | own if gives_probabilities else {FRESH: scores[FRESH]}).items():
            if not math.isnan(score):
                found[f"{'no shift' if source == target else 'shift'}/{task.mix}/{metric}"].append(score)
    if settings.method != NONE:
        run.stages.clear()  # the source models' learning curves are stored once
    means = {name: round(fmean(scores), 2) for name, scores in found.items()}
    points = fmean(score for name, score in means.items() if "→" in name)
    return {"points": round(points, 2), "seconds": round(fmean(seconds), 4), **means}


def _tasks(run: Run[Settings]) -> Iterator[Task]:
    settings, domains = run.settings, domains_of(run)
    for source in (Source(run, domain, domains) for domain in domains if domain.training):
        if runs_network(settings.method, settings):
            _ = source.network  # built before the clock starts
        for target in targets_of(source.domain, domains, all_pairs=settings.all_pairs, seed=run.seed):
            tasks = (task_of(source, target, mix) for mix in settings.mixes)
            yield from (task for task in tasks if len(task.draw.adapted) >= _FEWEST_ROWS_PER_LABEL * settings.asked)


def scores_of(task: Task, logits: Sequence[Tensor], asked: list[int]) -> dict[str, float]:
    adapted, fresh = task.parts(task.answers)
    others = torch.ones(len(adapted), dtype=torch.bool)
    others[asked] = False
    return measure(logits[0].cpu()[others], adapted[others]) | {FRESH: measure(logits[1], fresh)[ACCURACY]}
