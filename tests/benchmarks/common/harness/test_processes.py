"""Real processes: killed, side by side, and under torchrun."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import toy_benchmark
from common.harness import main
from support import ROOT

SCRIPT = Path(toy_benchmark.__file__)
FLAGS = ["--device", "cpu", "--scale", "cpu", "--seeds", "2"]


def launch(out, *flags, launcher=(), **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "benchmarks"])), **variables}
    command = [sys.executable, *launcher, str(SCRIPT), *FLAGS, "--out", str(out), *flags]
    # This returns only once every process that holds the pipes has ended, so an orphan would show as a timeout.
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)


def lines(out):
    return [json.loads(line) for line in (out / "toy_benchmark.cpu.jsonl").read_text().splitlines()]


def outcome(out):
    return sorted((record["id"], record["metrics"]["error"], record["stages"]) for record in lines(out))


def processes(out):
    return {record["metrics"]["process"] for record in lines(out)}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    main(toy_benchmark.BENCHMARK, [*FLAGS, "--workers", "1", "--out", str(out)])
    assert (out / "toy_benchmark.cpu.png").read_bytes().startswith(b"\x89PNG")
    return outcome(out)


def test_a_killed_process_resumes_with_nothing_lost_or_counted_twice(tmp_path, capsys, expected):
    killed = launch(tmp_path, "--checkpoint-seconds", "0", TOY_KILL_AT="1 1 4")
    assert killed.returncode == -signal.SIGKILL
    assert [record["seed"] for record in lines(tmp_path)] == [0, 0, 0, 0]
    main(toy_benchmark.BENCHMARK, [*FLAGS, "--workers", "1", "--out", str(tmp_path)])
    assert "seed 1, second, from step 4" in capsys.readouterr().err
    assert outcome(tmp_path) == expected


@pytest.mark.slow
def test_workers_share_the_runs_and_one_takes_over_from_a_killed_one(tmp_path, expected):
    flags = ["--workers", "2", "--checkpoint-seconds", "0", "--meet", "2"]
    finished = launch(tmp_path, *flags, TOY_KILL_AT="0 1 4", TOY_KILL_RANK="1")
    assert finished.returncode == 0, finished.stderr
    assert "seed 0, second, from step 4" in finished.stderr
    assert outcome(tmp_path) == expected


@pytest.mark.slow
def test_workers_end_with_their_parent(tmp_path):
    killed = launch(tmp_path, "--workers", "2", "--meet", "2", "--steps", "1000000000", TOY_KILL_AT="0 0 0")
    assert killed.returncode == -signal.SIGKILL


def test_torchrun_shares_the_runs_and_reports_once(tmp_path, expected):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    finished = launch(tmp_path, "--meet", "2", launcher=torchrun)
    assert finished.returncode == 0, finished.stderr
    assert outcome(tmp_path) == expected
    assert len(processes(tmp_path)) == 2
    assert finished.stdout.count("All the tables:") == 1
