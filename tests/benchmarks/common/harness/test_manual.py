"""docs/benchmarks.md says what the harness does."""

import re
from pathlib import Path

import small_data
from benchmark_runs import smoke
from common.harness.options import _common_flags

PAGE = (Path(__file__).parents[4] / "docs" / "benchmarks.md").read_text(encoding="utf-8")


def test_the_example_learns_and_every_flag_and_field_is_documented(tmp_path):
    names = {"__name__": "builtins"}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    results = smoke(names["BENCHMARK"], small_data.write(tmp_path / "data", "mnist"), tmp_path / "out")
    assert results.rows[0].values("accuracy")[0] > 50
    flags = re.findall(r"--[a-z-]+", _common_flags(names["BENCHMARK"]).format_usage())
    assert [name for name in [*flags, *results.records[0]] if not re.search(f"`{name}[` ]", PAGE)] == []
