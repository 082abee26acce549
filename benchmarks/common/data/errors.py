"""The two ways in which data can fail a benchmark."""

from collections.abc import Iterator
from contextlib import contextmanager


class DataMissing(FileNotFoundError):
    """The set is not there and could not be fetched. A benchmark may mark its cells "not run"."""


class DataError(ValueError):
    """The set is there, but damaged, incomplete or in an unknown layout."""


@contextmanager
def reading(where: object) -> Iterator[None]:
    """Name the file when a parser fails on it: each library has its own exceptions, and few give the name."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:
        raise DataError(
            f"Cannot read {where} ({type(error).__name__}: {error}). Replace it with a sound copy."
        ) from error
