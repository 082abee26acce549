"""The example benchmark runs, and the result format is described in full."""

import small_data
from benchmark_runs import smoke
from common.harness import example, storage


def test_the_example_learns_and_every_field_is_documented(tmp_path):
    results = smoke(example.BENCHMARK, small_data.write(tmp_path / "data", "mnist"), tmp_path / "out")
    assert results.rows[0].values("accuracy")[0] > 50
    assert [name for name in results.records[0] if f"`{name}`" not in storage.__doc__] == []
