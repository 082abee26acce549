"""Runs the user's function over settings and seeds, and keeps every finished score."""

import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from itertools import product
from typing import Any, TypeVar

from uniform_prior._support.checks import is_integer, require
from uniform_prior._support.extras import import_extra
from uniform_prior._support.student import require_confidence
from uniform_prior.comparison.result import Comparison
from uniform_prior.comparison.results_file import ResultsFile
from uniform_prior.comparison.runs import Run, as_python, describe, metrics_of
from uniform_prior.comparison.seeding import seeded
from uniform_prior.comparison.storage import record_of, stored_runs
from uniform_prior.comparison.verdicts import IGNORES_SEED, IGNORES_SETTING

Setting = TypeVar("Setting")
_NAME_OF_A_COST = re.compile(r"(?<![a-z])(loss|err|error|perplexity|nll|r?mse|mae)(?![a-z])", re.IGNORECASE)


def compare(
    train: Callable[[Setting, int], Any],
    settings: Mapping[str, Setting],
    *,
    seeds: int | Iterable[int] = 5,
    metric: str | None = None,
    higher_is_better: bool = True,
    confidence: float = 0.95,
    results_file: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Comparison:
    """Trains every setting on the same seeds, and reports which of them beat the first.

    If a run raises or is interrupted, the exception carries the finished runs as its `comparison` attribute. In a
    notebook, you can rescue them with `sys.last_value.comparison.save(path)`. Under `torchrun`, return the same score
    on every rank.

    Needs SciPy: `pip install 'uniform-prior[analysis]'`.

    Args:
        train: `train(setting, seed)` trains a fresh model and returns its score, or a dict of metrics. The global
            generators of Python, NumPy and torch are seeded for each call and restored after it.
        settings: A dict of named values that `train` understands and does not change. The first is the baseline.
        seeds: How many seeds, counted from 0, or the seeds themselves.
        metric: The entry of the dict to judge. The default is the first that is a single number.
        higher_is_better: False for a loss or an error rate.
        confidence: The chance that all the intervals hold at once.
        results_file: Each finished run is added to this file, and the runs that it holds are not repeated, even
            failed ones. Start a new file when `train` or the data change, since only a changed setting is noticed.
        progress: Whether to write a line to stderr after each run.

    Returns:
        The comparison. Print it for a table, or read its `scores` and `differences`.

    Examples:
        >>> from uniform_prior import compare
        >>> def train(weight, seed):  # yours trains a model, and returns its validation score
        ...     return 70 + seed + weight * (18 + seed)
        >>> result = compare(train, {"none": 0.0, "uniformity": 0.1}, seeds=5, progress=False)
        >>> gain = result.differences["uniformity"]
        >>> gain.verdict, [round(end, 1) for end in gain.interval]
        ('helps', [1.8, 2.2])
    """
    _check_settings(settings)
    seeds = listed_seeds(seeds, "seeds")
    require(metric is None or isinstance(metric, str), "metric", metric, "the name of one metric, or None")
    require(isinstance(higher_is_better, bool), "higher_is_better", higher_is_better, "True or False")
    require_confidence(confidence)
    import_extra("scipy.special", extra="analysis")

    descriptions = {name: describe(setting) for name, setting in settings.items()}
    file = None if results_file is None else ResultsFile(results_file)
    stored = {} if file is None else stored_runs(file, descriptions)
    # Seed by seed, so that an early end leaves whole pairs.
    plan = [(name, seed) for seed, name in product(seeds, settings)]
    runs = [stored[key] for key in plan if key in stored]
    comparison = Comparison(list(settings), seeds, runs, metric, higher_is_better, float(confidence))
    comparison._check_metric()
    waiting = [key for key in plan if key not in stored]
    if file is not None and waiting:
        file.append()  # fails now, rather than after a run, if the file cannot be written
    if file is not None and runs and progress:
        _say(f"Read {len(runs)} of {len(plan)} runs from {file.path}.")

    warned: set[str] = set()
    try:
        for name, seed in waiting:
            start = time.monotonic()
            with seeded(seed):
                metrics = metrics_of(train(settings[name], seed), bare_name=metric or "score")
            runs.append(Run(name, seed, descriptions[name], metrics))
            if file is not None:
                file.append(record_of(runs[-1]))
            comparison._check_metric()
            if progress:
                score = f"{comparison.metric} {runs[-1].score(comparison.metric):.6g}"
                took = timedelta(seconds=round(time.monotonic() - start))
                _say(f"[{len(runs)}/{len(plan)}] {name}, seed {seed}: {score} ({took})")
            for doubt in _doubts(comparison, name, changed=describe(settings[name]) != descriptions[name]):
                if doubt not in warned:
                    warned.add(doubt)
                    warnings.warn(doubt, stacklevel=2)
    except BaseException as error:
        vars(error)["comparison"] = comparison  # past the __setattr__ of a frozen exception
        if runs:
            has_scores = any(comparison.metric in run.metrics for run in runs)
            _say(f"\n{comparison}\n\n{_how_to_resume(file)}" if has_scores else _how_to_resume(file))
        raise
    return comparison


def _doubts(comparison: Comparison, name: str, *, changed: bool) -> list[str]:
    """Faults in `train` that are worth hearing of now, not after the last run."""
    difference = comparison.differences.get(name)
    doubts = [note for note in difference.notes if note in (IGNORES_SETTING, IGNORES_SEED)] if difference else []
    if changed:
        doubts.append("train changed this setting, so later seeds get another one. Make train work on a copy.")
    doubts = [f"{name!r}, in the runs so far: {doubt}" for doubt in doubts]
    if comparison._higher_is_better and _NAME_OF_A_COST.search(comparison.metric):
        doubts.append(
            f"A higher {comparison.metric!r} counts as better. If it is not, pass higher_is_better=False or another "
            "metric=, or call the result's by()."
        )
    return doubts


def _how_to_resume(file: ResultsFile | None) -> str:
    kept = "compare() stopped early. The finished runs are the exception's .comparison"
    if file is None:
        return f"{kept}: call its save(path), then pass results_file=path to resume."
    return f"{kept}. A call with the same results_file resumes from {file.path}."


def _say(text: str) -> None:
    # A closed pipe or terminal must not end hours of training, or hide the error that did.
    with suppress(OSError, ValueError):
        print(text, file=sys.stderr, flush=True)


def _check_settings(settings: object) -> None:
    example = 'a dict of at least two named settings, the baseline first, such as {"none": 0.0, "uniformity": 0.1}'
    if not isinstance(settings, Mapping):
        raise TypeError(f"settings must be {example}, but is a {type(settings).__name__}.")
    require(len(settings) >= 2, "settings", settings, example)
    for name in settings:
        require(isinstance(name, str), "The name of a setting", name, "a string")


def listed_seeds(seeds: Any, name: str) -> list[int]:
    values = as_python(seeds)
    listed = list(range(values) if is_integer(values) else values if isinstance(values, Iterable) else ())
    sound = all(is_integer(seed) and 0 <= seed < 2**32 for seed in listed) and len(set(listed)) == len(listed) >= 2
    require(sound, name, seeds, "a count of at least 2, or two or more different integers from 0 to 2**32 - 1")
    return [int(seed) for seed in listed]
