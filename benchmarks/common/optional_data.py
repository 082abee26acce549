"""Some sets have no public download. A script that compares on several sets goes on without those."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from common import data
from common.harness import Options
from common.harness.pages import wrapped

Loaded = TypeVar("Loaded")


def present(names: Iterable[str], options: Options, **shape: Any) -> dict[str, data.Data]:
    """The sets that are there or can be fetched. Says which are left out, and how to get them."""
    found = {name: try_loading(name, options, partial(data.load, name, **shape)) for name in dict.fromkeys(names)}
    return {name: loaded for name, loaded in found.items() if loaded is not None}


def try_loading(name: str, options: Options, load: Callable[[Path | None], Loaded]) -> Loaded | None:
    try:
        return load(options.data)
    except data.DataMissing as error:
        if options.rank == 0:
            print(wrapped(f"Leaving out what needs {name}. {error}"), file=sys.stderr)
        return None
