"""Checks on arguments."""

import math
from numbers import Integral, Real


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_count(value: object) -> bool:
    return is_integer(value) and value > 0  # type: ignore[operator]


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def require(holds: bool, name: str, value: object, expected: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {expected}, but is {value!r}.")
