"""What every benchmark script is built on. example.py is a small script to start from."""

from common.harness.batches import Batches
from common.harness.benchmark import Benchmark
from common.harness.cli import main
from common.harness.definition import Cell, Claim, Options
from common.harness.jobs import added_setting
from common.harness.results import Results, Row
from common.harness.run import Run

__all__ = ["Batches", "Benchmark", "Cell", "Claim", "Options", "Results", "Row", "Run", "added_setting", "main"]
