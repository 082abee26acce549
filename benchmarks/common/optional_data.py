"""Some sets have no public download. A script that compares on several sets goes on without those."""

from collections.abc import Iterable
from typing import Any

from common import data
from common.harness import Options


def present(names: Iterable[str], options: Options, **shape: Any) -> dict[str, data.Data]:
    """The sets that are there or can be fetched. Says which are left out, and how to get them."""
    found = {}
    for name in dict.fromkeys(names):
        try:
            found[name] = data.load(name, options.data, **shape)
        except data.DataMissing as error:
            if options.rank == 0:
                print(f"Leaving out what needs {name}. {error}", flush=True)
    return found
