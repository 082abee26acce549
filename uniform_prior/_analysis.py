"""Imports the packages of the `analysis` extra on demand."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


def import_analysis(module: str) -> ModuleType:
    package = module.partition(".")[0]
    if find_spec(package) is None:
        message = f"{package} is needed here, but is not installed. Run: pip install 'uniform-prior[analysis]'"
        raise ModuleNotFoundError(message, name=package)
    return import_module(module)
