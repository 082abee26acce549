"""Where each method's pre-training tasks come from."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Generator, Tensor, nn
from torch.utils.data import DataLoader

from common.divergent.augmentation import low_augmentation
from common.divergent.classes import labelled_tasks, with_labels
from common.divergent.settings import META_BATCH, WAYS, Settings
from common.harness.randomness import generator_from
from uniform_prior.tasks import DivergentSearch, DivergentTaskSampler, FixedRandomLabels, RandomLabels, Strategy, Umtra

MetaBatches = Callable[[int], Mapping[str, Any]]


def strategy_of(settings: Settings) -> Strategy:
    search = DivergentSearch(
        steps=settings.search_steps,
        quality=settings.quality,
        balanced=settings.balanced,
        new_head=settings.new_head,
        anchors=settings.anchors,
        whiten=settings.whiten,
        views=settings.views,
        attempts=100,  # half a million tasks meet rare runs of rejections
    )
    return {
        "search": search,
        "default": DivergentSearch(),
        "random labels": RandomLabels(),
        "warm adam": RandomLabels(),
        "fixed labels": FixedRandomLabels(),
        "umtra": Umtra(low_augmentation),
    }[settings.method]


def meta_batches(
    settings: Settings, classes: Tensor, model: nn.Module, seed: int, strategy: Strategy | None = None
) -> MetaBatches:
    """From a meta-step's number to its batch."""
    if settings.method == "supervised":
        return lambda step: {
            "train": with_labels(
                labelled_tasks(classes, META_BATCH, settings.train_shots, generator_from("supervised", seed, step))
            )
        }
    tasks = DivergentTaskSampler(
        classes.flatten(0, 1),
        model,
        ways=WAYS,
        shots=settings.train_shots if settings.method == "umtra" else settings.kept_shots,
        test_shots=0,
        num_tasks=settings.tasks,
        strategy=strategy or strategy_of(settings),
        seed=seed,
        pool_size=None if settings.method == "umtra" else settings.pool_size,
    )
    tasks.set_epoch(0)
    return lambda step: batch_at(tasks, range(step * META_BATCH, (step + 1) * META_BATCH))


def batch_at(tasks: DivergentTaskSampler, indices: Iterable[int]) -> Mapping[str, Any]:
    """Through a loader, so that the tasks are searched together. Its own generator spares the global one."""
    return next(iter(DataLoader(tasks, batch_sampler=[list(indices)], collate_fn=tasks.collate, generator=Generator())))
