"""The finished runs of one benchmark at one scale, grouped into the rows of its table."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common.harness.definition import SCALES, Description
from common.harness.intervals import Estimate, difference_of
from common.harness.storage import Record, read_records


def result_path(folder: Path, benchmark: str, scale: str) -> Path:
    return folder / f"{benchmark}.{scale}.jsonl"


def artifact_path(folder: Path, run_id: str, name: str) -> Path:
    return folder / "artifacts" / run_id / name


@dataclass(frozen=True)
class Row:
    """One variant of one cell, with a record for each seed."""

    cell: str
    variant: str
    baseline: str | None
    stands_for: str
    records: Sequence[Record]

    @property
    def label(self) -> str:
        return f"{self.cell}: {self.variant}"

    @property
    def settings(self) -> dict[str, Any]:
        return self.records[0]["settings"]

    def values(self, metric: str) -> dict[int, float]:
        """A run that diverged counts as NaN: leaving it out would be picking seeds."""
        scores = {record["seed"]: record["metrics"][metric] for record in self.records if metric in record["metrics"]}
        return {seed: math.nan if score is None else score for seed, score in scores.items()}

    def estimate(self, metric: str) -> Estimate:
        return Estimate.of(list(self.values(metric).values()))

    def curves(self, name: str) -> dict[int, np.ndarray]:
        """By seed, the training curve of that name, as rows of a step and a value."""
        return {
            record["seed"]: np.array(stage["curves"][name], dtype=float)
            for record in self.records
            for stage in record["stages"].values()
            if name in stage["curves"]
        }

    @property
    def converged_runs(self) -> int:
        return sum(record["converged"] for record in self.records)

    @property
    def converged(self) -> bool:
        """Most of its runs did: a noisy curve fails the test now and then."""
        return 2 * self.converged_runs > len(self.records)


class Results:
    """Where a cell or a variant was run with several settings, only the latest count."""

    def __init__(self, benchmark: Description, scale: str, folder: Path, records: Sequence[Record]) -> None:
        self.benchmark, self.scale, self.folder = benchmark, scale, folder
        setups = {record["cell"]: record["setup"] for record in records}
        current = [record for record in records if record["setup"] == setups[record["cell"]]]
        latest = {(record["cell"], record["variant"]): record for record in current}
        self.rows: list[Row] = []
        for (cell, variant), last in sorted(
            latest.items(), key=lambda item: (item[1]["position"][0], item[0][0], item[1]["position"][1])
        ):
            same = [r for r in current if all(r[key] == last[key] for key in ("cell", "variant", "settings"))]
            same.sort(key=lambda record: record["seed"])
            self.rows.append(Row(cell, variant, last["baseline"], last["stands_for"], same))
        self.records = [record for row in self.rows for record in row.records]

    @classmethod
    def load_all(cls, benchmark: Description, folder: Path) -> list[Results]:
        """The results in `folder`, smallest scale first."""
        stored = {scale: read_records(result_path(folder, benchmark.name, scale)) for scale in SCALES}
        return [cls(benchmark, scale, folder, records) for scale, records in stored.items() if records]

    @property
    def metric(self) -> str:
        """The first that any row has."""
        recorded = (metric for metric in self.benchmark.metrics if any(row.values(metric) for row in self.rows))
        return next(recorded, self.benchmark.headline)

    def row(self, cell: str, variant: str | None) -> Row | None:
        return next((row for row in self.rows if (row.cell, row.variant) == (cell, variant)), None)

    def difference(self, row: Row, metric: str) -> Estimate | None:
        baseline = self.row(row.cell, row.baseline)
        return None if baseline is None else difference_of(row.values(metric), baseline.values(metric))

    def paper_difference(self, row: Row, metric: str) -> float | None:
        return self.benchmark.paper_gain(row.stands_for, row.variant, row.baseline, metric)

    def artifact(self, record: Record, name: str) -> Path:
        """What that run saved at `run.artifact(name)`. It is absent if only the result file was copied."""
        return artifact_path(self.folder, record["id"], name)

    def figure(self, name: str = "") -> Path:
        """Where to save a figure."""
        return self.folder / ".".join(filter(None, [self.benchmark.name, self.scale, name, "png"]))
