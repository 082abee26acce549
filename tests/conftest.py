import os
import random
from pathlib import Path

# Set before torch loads, so that the processes that tests start inherit it.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["UNIFORM_PRIOR_OFFLINE"] = "1"

import numpy as np
import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def _seed_everything():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def pytest_collectstart(collector):
    """For the tensors and layers that a module makes as it is imported, as in `parametrize`."""
    if isinstance(collector, pytest.Module):
        _seed_everything()


def pytest_fixture_setup(fixturedef):
    """A fixture that tests share is set up before `_seed`, and after whichever test came last."""
    if fixturedef.scope != "function":
        _seed_everything()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["UNIFORM_PRIOR_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _seed():
    _seed_everything()


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data sets."""
    folder = os.environ.get("UNIFORM_PRIOR_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real data: set UNIFORM_PRIOR_DATA to its folder")
    return Path(folder).resolve()
