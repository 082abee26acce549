"""The dataset of tasks that a user hands to a loader."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import Dataset, get_worker_info

from uniform_prior._migrations import pickled_sampler, sampler_state
from uniform_prior._support.argument_types import Images
from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.checks import is_count, is_integer, require, require_state
from uniform_prior._support.distributed import rank, world_size
from uniform_prior._support.precision import wide_default_dtype
from uniform_prior._support.randomness import generator_from
from uniform_prior.tasks.batch_shapes import collate_easyfsl, collate_learn2learn
from uniform_prior.tasks.episodes import Episode, collate, episode_of
from uniform_prior.tasks.epochs import EpochTracker
from uniform_prior.tasks.memory import FeatureMemory
from uniform_prior.tasks.strategies.augmented_views import AugmentedViews
from uniform_prior.tasks.strategies.base import Rejection, Strategy, Task
from uniform_prior.tasks.strategies.checks import checked_attempts
from uniform_prior.tasks.strategies.divergent import DivergentSearch
from uniform_prior.tasks.strategies.request import Request
from uniform_prior.tasks.torchmeta_sizes import sizes_of

if TYPE_CHECKING:
    from torchmeta.utils.data import MetaDataset

FORMAT_VERSION = 3
_TORCHMETA_TASKS = 1_000_000  # its loops count their batches and expect no end, yet a loader must shuffle the indices


class DivergentTaskSampler(Dataset[Episode]):
    """A dataset of few-shot tasks, made from unlabelled images.

    A strategy invents each task's classes. A batch holds `(inputs, targets)` of the support set under `"train"` and of
    the queries under `"test"`, and each task's weight under `"value"`. The default strategy reads the model as it
    trains, so its loader needs `num_workers=0`.

    Each pass of a loader is a new epoch, unless you choose the epoch with `set_epoch`. Task `i` depends only on the
    seed, epoch, rank and live model, and, where `AugmentedViews` finds neighbours, on the features that earlier tasks
    left in the sampler's memory.

    Args:
        dataset: A tensor of images, a torch `Dataset` or a torchmeta dataset. Its labels are ignored.
        model: The live model, which is never changed: a classifier with a `ways`-wide linear head, or an encoder.
            As in `train_encoder`, files, PIL images and `uint8` images are normalized for it, and `ImageFiles` without
            a `size` are read at the one that it expects. It may be None for a strategy that does not read it.
        ways: Classes in a task.
        shots: Support images per class. None puts all `pool_size` images in the support set, as the paper does.
        test_shots: Query images per class. With 0, or with `shots=None`, tasks have no `"test"`.
        num_tasks: Tasks in an epoch, on each rank.
        strategy: How images get their labels. The default is `DivergentSearch()`.
        seed: The seed of every random choice.
        pool_size: Images that one search looks at. The default is twice the episode's and at least 40, or 90 with
            `shots=None`, as far as the dataset has them.
        encoder: Whether the model's output is features even though it ends in a linear layer.

    Attributes:
        strategy: The strategy in use.
        collate: The `collate_fn` for a `DataLoader`. Its batches are those of torchmeta's `BatchMetaDataLoader`.
        collate_easyfsl: A `collate_fn` that gives one task as easyfsl does.
        collate_learn2learn: A `collate_fn` that gives one task as learn2learn does.

    Examples:
        >>> import torch
        >>> from torch.utils.data import DataLoader
        >>> from uniform_prior.tasks import AugmentedViews, DivergentTaskSampler
        >>> images = torch.rand(100, 1, 12, 12)
        >>> tasks = DivergentTaskSampler(images, None, ways=3, shots=2, test_shots=4, strategy=AugmentedViews())
        >>> batch = next(iter(DataLoader(tasks, batch_size=8, collate_fn=tasks.collate)))
        >>> (support, support_labels), (queries, query_labels) = batch["train"], batch["test"]
        >>> support_labels[0], queries.shape
        (tensor([0, 0, 1, 1, 2, 2]), torch.Size([8, 12, 1, 12, 12]))
    """

    collate = staticmethod(collate)
    collate_easyfsl = staticmethod(collate_easyfsl)
    collate_learn2learn = staticmethod(collate_learn2learn)

    def __init__(
        self,
        dataset: Images,
        model: nn.Module | None,
        *,
        ways: int = 5,
        shots: int | None = 1,
        test_shots: int = 5,
        num_tasks: int = 1000,
        strategy: Strategy | None = None,
        seed: int = 0,
        pool_size: int | None = None,
        encoder: bool = False,
    ) -> None:
        require(shots is None or is_count(shots), "shots", shots, "a positive integer or None")
        require(is_integer(test_shots) and test_shots >= 0, "test_shots", test_shots, "an integer of at least 0")
        require(is_count(num_tasks), "num_tasks", num_tasks, "a positive integer")
        self.strategy = DivergentSearch() if strategy is None else strategy
        _check_strategy(self.strategy, model)

        self._request = request = Request(
            dataset,
            model,
            ways=ways,
            per_class=None if shots is None else shots + test_shots,
            pool_size=pool_size,
            seed=seed,
            encoder=encoder,
        )
        if not self.strategy.reads_model:
            request.model = None  # it has said how to prepare the images, and a loader's workers need no copy
        if request.dataset_size < (needed := self.strategy._images_needed(request)):
            raise ValueError(
                f"Too few images: a task needs {needed}, but the dataset has {request.dataset_size}. "
                "Add images, or lower ways, shots, test_shots or pool_size."
            )
        self._shots, self._num_tasks = shots and int(shots), int(num_tasks)
        self._rank = rank()
        self._epochs = EpochTracker(self._num_tasks)

    @classmethod
    def from_torchmeta(
        cls, dataset: "MetaDataset", model: nn.Module | None = None, **options: Any
    ) -> "DivergentTaskSampler":
        """A stand-in for a torchmeta dataset, with its ways, shots and test shots, that reads none of its labels.

        The search needs a model, so without one the strategy is `AugmentedViews()`. An epoch has a million tasks.
        `options` are those of the constructor, and override all of this.
        """
        sizes = sizes_of(dataset)
        if not sizes:
            raise TypeError(
                f"from_torchmeta needs a torchmeta dataset of classification tasks, but got a {type(dataset).__name__}"
                ". For other images, call DivergentTaskSampler(dataset, model, ways=..., shots=...)."
            )
        if "shots" not in sizes and "shots" not in options:
            raise ValueError(
                'The dataset has no ClassSplitter into "train" and "test" from which to take the shots. '
                "Pass shots= and test_shots=."
            )
        if model is None and options.get("strategy") is None:
            options["strategy"] = AugmentedViews()
        options = {"num_tasks": _TORCHMETA_TASKS, **sizes, **options}
        return cls(dataset, model, **options)

    @property
    def ways(self) -> int:
        """The classes in a task."""
        return self._request.ways

    @property
    def shots(self) -> int | None:
        """The support images per class, or None if all `pool_size` images form the support set."""
        return self._shots

    @property
    def test_shots(self) -> int:
        """The queries that a class really has: 0 with `shots=None`."""
        return (self._request.per_class or 0) - (self._shots or 0)

    @property
    def num_classes_per_task(self) -> int:
        """torchmeta's name for `ways`."""
        return self._request.ways

    def __len__(self) -> int:
        """The tasks in an epoch, on each rank."""
        self._epochs.claim()  # a rank asks this before it starts its workers
        return self._num_tasks

    def __getitem__(self, index: int) -> Episode:
        """One task, as a dict of datasets: `inputs, targets = tasks[i]["train"][:]` gives its support set."""
        return self._serve([index], by_loader=False)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Episode]:
        """Loaders call this, so the tasks of a meta-batch are searched together."""
        return self._serve(indices, by_loader=True)

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0. Each epoch has its own tasks."""
        return self._epochs.epoch

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch. From then on it changes only when this is called again."""
        require(is_integer(epoch) and epoch >= 0, "epoch", epoch, "an integer of at least 0")
        self._epochs.set_epoch(int(epoch))

    def remaining(self) -> list[int]:
        """The tasks of this epoch that have not yet been served: a loader's `sampler` for resuming it."""
        served = self._epochs.served()
        return [index for index in range(len(self)) if index not in served]

    def state_dict(self) -> dict[str, Any]:
        """The seed, epoch and progress, and any remembered features, for a checkpoint. The model is not in it."""
        return {
            "version": FORMAT_VERSION,
            "settings": self._settings(),
            "seed": self._request.seed,
            "epoch": self.epoch,
            "served": torch.tensor(sorted(self._epochs.served()), dtype=torch.int64, device="cpu"),
            "memory": self._memory().state_dict(),
            "began_before_0_3": self._request._began_before_0_3,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes over the saved seed, epoch and progress. The model has a checkpoint of its own."""
        state = sampler_state(state)
        require_state(state, like=self.state_dict(), owner="DivergentTaskSampler")
        saved = state["settings"]
        if differences := [
            f"{name} was {saved.get(name)} and is {value}"
            for name, value in self._settings().items()
            if saved.get(name) != value
        ]:
            raise ValueError(f"The saved sampler gave other tasks: {'; '.join(differences)}. Create this one alike.")
        self._memory().load_state_dict(state["memory"])
        self._request.seed, self._request._began_before_0_3 = state["seed"], state["began_before_0_3"]
        self._epochs.restore(state["epoch"], state["served"].tolist())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rank": self._current_rank()}  # a spawned worker has no process group to ask

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickled_sampler(state, EpochTracker))

    def _serve(self, indices: Sequence[int], *, by_loader: bool) -> list[Episode]:
        if self.strategy.reads_model and get_worker_info() is not None:
            raise RuntimeError(
                f"{type(self.strategy).__name__} reads the live model, and a loader's worker holds only a "
                "stale copy. Create the loader with num_workers=0."
            )
        indices = [self._position(index) for index in indices]
        epochs = self._epochs.epochs_for(indices, by_loader=by_loader)
        generators = [
            generator_from(self._request.seed, epoch, self._current_rank(), index)
            for epoch, index in zip(epochs, indices, strict=True)
        ]
        with without_autocast("cpu"), wide_default_dtype():
            tasks = [replace(task, images=self._request._normalised(task.images)) for task in self._find(generators)]
        self._epochs.note(indices, epochs, by_loader=by_loader)
        return [episode_of(task, self._shots, generator) for task, generator in zip(tasks, generators, strict=True)]

    def _memory(self) -> FeatureMemory:
        return self._request._memory_for(self.strategy._images_remembered(self._request))

    def _current_rank(self) -> int:
        return rank() if world_size() > 1 else self._rank

    def _position(self, index: int) -> int:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Task {index} is out of range for {len(self)} tasks.")
        return operator.index(index) % len(self)

    def _settings(self) -> dict[str, Any]:
        request = self._request
        return {
            "ways": request.ways,
            "shots": self._shots,
            "shots + test_shots": request.per_class,
            "pool_size": request.pool_size,
            "the number of images": request.dataset_size,
            "strategy": type(self.strategy).__name__,
        }

    def _find(self, generators: Sequence[torch.Generator]) -> list[Task]:
        """Section 3.2: when a task is discarded, a new inner loop starts."""
        found: dict[int, Task] = {}
        rejections: list[list[Rejection]] = [[] for _ in generators]
        while waiting := [slot for slot in range(len(generators)) if slot not in found]:
            if len(rejections[waiting[0]]) == self.strategy.attempts:
                commonest, count = Counter(rejections[waiting[0]]).most_common(1)[0]
                raise RuntimeError(
                    f"{type(self.strategy).__name__} found no task in {self.strategy.attempts} attempts. "
                    f"In {count} of them {commonest.reason}. {commonest.remedy}"
                )
            outcomes = checked_attempts(self.strategy, self._request, [generators[slot] for slot in waiting])
            for slot, outcome in zip(waiting, outcomes, strict=True):
                if isinstance(outcome, Task):
                    found[slot] = outcome
                else:
                    rejections[slot].append(outcome)
        return [found[slot] for slot in range(len(generators))]


def _check_strategy(strategy: object, model: object) -> None:
    if not isinstance(strategy, Strategy):
        raise TypeError(f"strategy must be a Strategy object such as DivergentSearch(), but is {strategy!r}.")
    require(is_count(strategy.attempts), "The strategy's attempts", strategy.attempts, "a positive integer")
    if not isinstance(model, nn.Module) and (model is not None or strategy.reads_model):
        remedy = " Without a model, pass a strategy that reads none, such as AugmentedViews()." if model is None else ""
        raise TypeError(f"model must be the nn.Module that is being trained, but is a {type(model).__name__}.{remedy}")
