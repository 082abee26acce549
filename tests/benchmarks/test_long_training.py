import pytest

import long_training
import small_data
from benchmark_runs import smoke
from common.gain_curves import clear_at, gain_curve
from common.harness.intervals import Estimate


def test_each_curve_starts_level_and_ends_at_the_scored_gain(tmp_path):
    results = smoke(long_training.BENCHMARK, small_data.write(tmp_path / "data", "mnist", "usps", "cub"), tmp_path)
    assert len(results.rows) == 18
    for row in (row for row in results.rows if row.baseline):
        baseline = results.row(row.cell, row.baseline)
        gains = gain_curve(results, row)
        assert gains[0].mean == 0
        assert row.records[0]["stages"] != baseline.records[0]["stages"]
        if "CUB" in row.cell:  # where validation chooses the step that is scored
            assert (max(gains), row.records[0]["stages"]["train"]["steps"]) == (10, 100 if "tenth" in row.cell else 10)
        else:
            assert gains[max(gains)].mean == pytest.approx(results.difference(row, "score").mean, abs=1e-2)


def test_a_gain_is_clear_only_at_two_scores_in_a_row():
    means = {0: 0, 100: 5, 200: 0, 300: 5, 400: 5, 500: -5}
    curve = {updates: Estimate.of([mean - 0.1, mean, mean + 0.1]) for updates, mean in means.items()}
    assert clear_at(curve, lambda low, _: low > 0) == [300]
