"""Processor time, which other work on the machine hardly changes."""

import time
from collections.abc import Mapping


class Stopwatch:
    """Adds up the time that this process spends inside `with`. List it in a run's `state`, and it resumes."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> None:
        self._started = time.process_time()

    def __exit__(self, *_: object) -> None:
        self.seconds += time.process_time() - self._started

    def state_dict(self) -> dict[str, float]:
        return {"seconds": self.seconds}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.seconds = state["seconds"]
