import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration

from support import run

CAN_SIMULATE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("", marks=pytest.mark.skipif(not CAN_SIMULATE, reason="torch is too old"), id="simulated"),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ],
)
def test_the_public_api_agrees_with_the_cpu(device, monkeypatch):
    monkeypatch.setenv("TEST_DEVICE", device)
    cases = Path(__file__).with_name("on_device.py")
    assert " passed" in run(sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", cases)
