"""Imports an optional package on demand."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def import_extra(module: str, *, extra: str) -> ModuleType:
    """Says which extra installs a missing package. One that only lacks a dependency keeps its own error."""
    package = module.partition(".")[0]
    if find_spec(package) is None:
        message = f"{package} is needed here, but is not installed. Run: pip install 'uniform-prior[{extra}]'"
        raise ModuleNotFoundError(message, name=package)
    return import_module(module)
