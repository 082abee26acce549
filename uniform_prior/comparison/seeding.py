"""The global generators of Python, NumPy and torch, seeded for one run."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    import numpy as np  # comes with scipy

    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        for devices in (torch.cuda, torch.xpu):
            if devices.is_initialized():
                restore.callback(devices.set_rng_state_all, devices.get_rng_state_all())
            else:  # nothing is drawn yet, and reading the state would start the device, which breaks a later fork
                restore.callback(devices.manual_seed_all, torch.initial_seed())
        if torch.backends.mps.is_available():
            restore.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        yield
