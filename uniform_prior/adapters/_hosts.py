"""Imports a host library on demand."""

import importlib
from types import ModuleType


def import_host(module: str, *, extra: str) -> ModuleType:
    """Import `module`, or say which extra of this package installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # A host that is installed but lacks a dependency of its own keeps its own, more exact, error.
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"This adapter needs {module}, which is not installed. Run: pip install 'uniform-prior[{extra}]'",
            name=error.name,
        ) from error
