"""All that a result of the suite depends on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    task: str
    steps: int
    lr: float
    scored: str  # "validation" or "test"
    smoke: bool = False
    method: str = "none"
    weight: float = 0.0
