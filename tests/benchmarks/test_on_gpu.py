import os
import signal
import subprocess
import sys

import pytest
import torch

from support import ROOT

SCRIPT = ROOT / "benchmarks/on_gpu.sh"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs bash and timeout")


def started(folder, stage_does, *stages):
    """With a stand-in for Python that finds a GPU, and prints how it was called."""
    python = folder / "python"
    python.write_text(f'#!/bin/sh\n[ "$1" = -c ] && exit\necho $$ "$@"\n[ "$2" = --report ] || {stage_does}\n')
    python.chmod(0o755)
    return subprocess.Popen(["env", f"PYTHON={python}", SCRIPT, *stages], stdout=subprocess.PIPE, text=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(("stage", "message"), [("digit", "digit is no stage"), ("digits", "finds no GPU")])
def test_it_stops_at_once_if_it_cannot_run(stage, message):
    command = ["env", f"PYTHON={sys.executable}", SCRIPT, stage]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 2
    assert message in ended.stderr


def test_a_signal_ends_the_stage_and_starts_no_other(tmp_path):
    with started(tmp_path, "exec sleep 20", "tests", "speed") as script:
        stage = int(script.stdout.readline().split()[0])
        # A background job, as this test may be, ignores Ctrl-C.
        script.send_signal(signal.SIGTERM if signal.getsignal(signal.SIGINT) == signal.SIG_IGN else signal.SIGINT)
        assert (script.stdout.read(), script.wait()) == ("", 130)
    with pytest.raises(ProcessLookupError):
        os.kill(stage, 0)


@pytest.mark.parametrize(
    ("stage", "status", "reported"), [("digits", 124, True), ("digits", 1, False), ("tests", 124, False)]
)
def test_only_a_resumable_stage_may_run_out_of_time_and_then_it_reports(tmp_path, stage, status, reported):
    with started(tmp_path, f"exit {status}", stage) as script:
        assert ("--report" in script.stdout.read(), script.wait()) == (reported, 0 if reported else 1)
