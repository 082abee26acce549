"""The ways and shots of a torchmeta data set, read without importing torchmeta."""

import warnings
from typing import Any


class Default(int):
    """A size that the caller left out, as opposed to the same number passed on purpose."""


def sizes_of(dataset: Any) -> dict[str, int]:
    """Those of `ways`, `shots` and `test_shots` that the data set fixes."""
    if not hasattr(dataset, "sample_task") or not hasattr(dataset, "num_classes_per_task"):
        return {}
    sizes = {"ways": dataset.num_classes_per_task}
    transform = getattr(dataset, "dataset_transform", None)
    for step in getattr(transform, "transforms", [transform]):
        splits = getattr(step, "splits", {})
        holds_shares = hasattr(step, "min_num_samples")  # a WeightedClassSplitter
        if set(splits) in ({"train"}, {"train", "test"}) and not holds_shares:
            sizes |= {"shots": splits["train"], "test_shots": splits.get("test", 0)}
    return sizes


def warn_of_other_sizes(dataset: Any, **sizes: int | None) -> None:
    """Whoever wraps a 20-way data set and names no ways hardly expects 5."""
    if sizes["shots"] is None:
        del sizes["test_shots"]
    if differences := [
        f"{name}={sizes[name]} where the data set has {theirs}"
        for name, theirs in sizes_of(dataset).items()
        if isinstance(sizes.get(name), Default) and sizes[name] != theirs
    ]:
        warnings.warn(
            f"The sampler uses its default {', and '.join(differences)}. Pass the sizes that you want, or take the "
            "data set's with DivergentTaskSampler.from_torchmeta(dataset, model).",
            stacklevel=3,
        )
