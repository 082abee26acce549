"""The ways and shots of a torchmeta dataset, read without importing torchmeta."""

from typing import Any


def sizes_of(dataset: Any) -> dict[str, int]:
    """Those of `ways`, `shots` and `test_shots` that the dataset fixes."""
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
