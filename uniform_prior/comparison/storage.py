"""A comparison's runs as the lines of its results file."""

import math
from collections.abc import Mapping
from typing import Any

from uniform_prior._support.checks import is_integer
from uniform_prior.comparison.results_file import ResultsFile
from uniform_prior.comparison.runs import Run

FORMAT = "uniform-prior/compare"
VERSION = 1


def stored_runs(file: ResultsFile, settings: Mapping[str, str]) -> dict[tuple[str, int], Run]:
    """The runs of these settings, given as descriptions by name. Of two lines for one run the first counts."""
    runs: dict[tuple[str, int], Run] = {}
    for number, record in file.read().items():
        run = _run_in(record, place=f"Line {number} of {file.path}")
        if run.name not in settings:
            continue
        if run.setting != settings[run.name]:
            raise ValueError(
                f"{file.path} has scores for {run.name!r} as {run.setting}, but that setting is now "
                f"{settings[run.name]}. Give the new setting a new name, or choose another file."
            )
        runs.setdefault((run.name, run.seed), run)
    return runs


def record_of(run: Run) -> dict[str, Any]:
    """NaN and infinity are stored as text, which tells them apart."""
    metrics = {name: value if math.isfinite(value) else str(value) for name, value in run.metrics.items()}
    return {"format": FORMAT, "version": VERSION, **vars(run), "metrics": metrics}


def _run_in(record: dict[str, Any], *, place: str) -> Run:
    if record.get("format") != FORMAT:
        raise ValueError(f"{place} was not written by compare(). Choose another file, or delete that line.")
    if record.get("version") != VERSION:
        raise ValueError(
            f"{place} has format version {record.get('version')!r}, but this release reads {VERSION}. "
            "Update uniform-prior, or choose another file."
        )
    try:
        metrics = {name: float(value) for name, value in record["metrics"].items()}
        if isinstance(record["name"], str) and is_integer(record["seed"]):
            return Run(record["name"], record["seed"], record["setting"], metrics)
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise ValueError(f"{place} needs a name, a seed, a setting and numbers as metrics. Fix or delete that line.")
