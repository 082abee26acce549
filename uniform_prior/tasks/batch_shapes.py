"""Collate functions that give a task in the shape of another few-shot library."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from uniform_prior.tasks.episodes import Episode


def collate_easyfsl(episodes: Sequence[Episode] | Episode) -> tuple[Tensor, Tensor, Tensor, Tensor, list[int]]:
    """One task as easyfsl's `episodic_collate_fn` gives it: support images and labels, query images and labels, ids.

    The ids are `0, ..., ways - 1`, since a task's classes are not classes of the dataset.
    """
    support, support_labels, query, query_labels = _single_task(episodes, "easyfsl")
    return support, support_labels, query, query_labels, support_labels.unique().tolist()


def collate_learn2learn(episodes: Sequence[Episode] | Episode) -> tuple[Tensor, Tensor]:
    """One task as learn2learn's `taskset.sample()` gives it: `(data, labels)`, class by class.

    A class's support images come before its queries, so `partition_task` finds the sampler's own split.
    """
    support, support_labels, query, query_labels = _single_task(episodes, "learn2learn")
    labels, order = torch.cat([support_labels, query_labels]).sort(stable=True)
    return torch.cat([support, query])[order], labels


def _single_task(episodes: Sequence[Episode] | Episode, library: str) -> tuple[Tensor, ...]:
    if isinstance(episodes, Mapping):  # from tasks[i], or a loader with batch_size=None
        episodes = [episodes]
    if len(episodes) != 1:
        raise ValueError(
            f"A batch of {library} holds one task, but this one has {len(episodes)}. Create the loader with "
            "batch_size=1, or use tasks.collate for several tasks a batch."
        )
    if "test" not in episodes[0]:
        raise ValueError(
            f"A task of {library} has queries, but with test_shots=0 or shots=None the sampler gives none. "
            "Create it with shots and test_shots of at least 1."
        )
    return *episodes[0]["train"][:], *episodes[0]["test"][:]
