"""What a speed measurement yields."""

from __future__ import annotations

from dataclasses import dataclass, field

OURS = "ours"


@dataclass(frozen=True)
class Timing:
    """Of one call."""

    seconds: float  # the median over rounds
    quartiles: tuple[float, float]
    peak_bytes: int | None  # of tensors, above those alive before the call


@dataclass(frozen=True)
class Target:
    """A figure, and its bound if it has one."""

    name: str
    value: float
    unit: str = "×"
    at_most: float | None = None
    at_least: float | None = None

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.value <= self.at_most
        return None if self.at_least is None else self.value >= self.at_least


@dataclass
class Row:
    """One piece of work, done by our code and by others."""

    work: str
    timings: dict[str, Timing] = field(default_factory=dict)
    floor_seconds: float | None = None
    matrix_rate: float | None = None  # operations a second
    targets: list[Target] = field(default_factory=list)
    note: str = ""

    def speedup(self, other: str, at_least: float | None = None) -> Row:
        ratio = self.timings[other].seconds / self.timings[OURS].seconds
        return self.add(Target(f"speed over {other}", ratio, at_least=at_least))

    def over_floor(self, at_most: float | None = None) -> Row:
        if self.floor_seconds is None:
            raise ValueError(f"{self.work} has no floor. Time it with operations=.")
        return self.add(Target("time over the floor", self.timings[OURS].seconds / self.floor_seconds, at_most=at_most))

    def add(self, target: Target) -> Row:
        self.targets.append(target)
        return self
