"""A public signature tells a reader what to pass."""

import inspect
from importlib import import_module
from typing import Any

from support import public_modules


def public_functions():
    for module in map(import_module, public_modules()):
        for value in (getattr(module, name) for name in module.__all__):
            yield value
            members = inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else ()
            yield from (member for name, member in members if name == "__init__" or name[0] != "_")


def test_no_public_argument_is_typed_any():
    """`*args` and `**options` are passed on, and their docstrings say where."""
    ours = [each for each in public_functions() if str(getattr(each, "__module__", "")).startswith("uniform_prior")]
    vague = [
        f"{function.__qualname__}({parameter.name})"
        for function in filter(inspect.isroutine, ours)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.annotation in (Any, "Any", Any | None, "Any | None")
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    assert len(ours) > 100
    assert vague == []
