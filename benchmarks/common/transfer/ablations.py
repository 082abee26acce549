"""What the Uniformizer loses without each of its constants. These runs see only the tuning cases."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from common.transfer.plain import Constants, uniformized

UNCHANGED = "unchanged"
_CHANGES: dict[str, dict[str, Any]] = {
    "no compression": {"compression": 0},
    "compression always": {"long_tail": -torch.inf, "collapsed": 0},
    "all rows in place of neighbours": {"searches": 0},
    "one search for neighbours": {"searches": 1},
    "k = 1": {"neighbours": 1},
    "differences of any length": {"even_lengths": False},
    "L = 0": {"most_shrinkage": 0},
    "c = 0": {"ridge": 0},
    "no least ridge": {"least_ridge": 0},
    "no 1 / n": {"sampling_ridge": 0},
    "s = 0": {"stretch": 0},
    "the whole mean always": {"few_dimensions": 0},
    "a = 1": {"labelled_ridge": 1},
    "b = 0": {"few_classes": 0},
    "e = 0.01": {"least_signal": 0.01},
    "κ = 1000": {"full_signal": 1000},
    "κ = 0.04": {"full_signal": 0.04},
}
_WITHOUT_LABELS, _WITH_LABELS = list(_CHANGES)[:12], ["a = 1", "e = 0.01", "κ = 1000", "κ = 0.04"]
_FEW_ROWS = 100

Outputs = Iterator[tuple[str, Tensor]]


def without_labels(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    return _changed(rows, None, scored, _WITHOUT_LABELS)


def on_few_rows(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    return _changed(rows[torch.randperm(len(rows))[:_FEW_ROWS]], None, scored, ["L = 0", "c = 0", "no 1 / n", "s = 0"])


def with_labels(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    return _changed(rows, labels, scored, _WITH_LABELS)


def with_coarse_labels(rows: Tensor, labels: Tensor, scored: Tensor) -> Outputs:
    return _changed(rows, labels % 2, scored, ["b = 0", "c = 0"])


def _changed(rows: Tensor, labels: Tensor | None, scored: Tensor, names: Sequence[str]) -> Outputs:
    for name in (UNCHANGED, *names):
        yield name, uniformized(rows, labels, scored, replace(Constants(), **_CHANGES.get(name, {})))
