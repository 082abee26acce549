"""Gives a known set's classes their published names, and refuses classes that would make a score wrong."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

from .errors import DataError
from .files import Files
from .samples import Sample

DIGITS = tuple("0123456789")
Naming = Callable[[str], str]


def digit(name: str) -> str:
    """A network trained on one digit set is scored on another, so a label must be the digit itself."""
    if not (found := re.fullmatch(r"\D*0*(\d)\D*", name)):
        raise ValueError(f"a class is named {name!r}. Name or number each class as its digit, from 0 to 9")
    return found[1]


def snake_case(name: str) -> str:
    """CIFAR-FS is split by names such as `maple_tree`."""
    return re.sub(r"[\s-]", "_", name.lower())


def renamed(samples: list[Sample], naming: Naming, files: Files) -> list[Sample]:
    try:
        names = {name: naming(name) for name in sorted({sample.class_name for sample in samples})}
    except ValueError as error:
        raise DataError(f"In {files}, {error}.") from error
    if all(old == new for old, new in names.items()):
        return samples
    return [replace(sample, class_name=names[sample.class_name]) for sample in samples]


def refuse_repeats(samples: list[Sample], files: Files) -> None:
    """Masks or crops beside the images would count as further classes."""
    first: dict[str, str] = {}
    for name in sorted({sample.class_name for sample in samples}):
        if (other := first.setdefault(name.rpartition("/")[2], name)) != name:
            raise DataError(f"In {files}, {other} and {name} are the same class. Give the path of one copy of it.")


def refuse_shared(parts: Mapping[str, list[Sample]], files: Files) -> None:
    """Some copies of a few-shot set are divided by image, for ordinary classification."""
    first: dict[str, str] = {}
    for split, samples in parts.items():
        for name in sorted({sample.class_name for sample in samples}):
            if (other := first.setdefault(name, split)) != split:
                raise DataError(
                    f"In {files}, the class {name!r} is in both the {other} and the {split} split. "
                    "Few-shot scores need unseen classes, so use a copy that is divided by class."
                )
