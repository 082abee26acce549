"""Searches on Omniglot: beside plain code, at ten times the size, and on two ranks."""

import copy
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.launcher import LaunchConfig, elastic_launch

from common import data
from common.divergent.classes import as_in_reptile
from common.divergent.evaluation import TASKS_AT_ONCE, accuracy
from common.divergent.methods import batch_at
from common.divergent.models import reptile_network
from common.divergent.settings import META_BATCH, OMNIGLOT, PROTOCOLS, WAYS
from common.harness.randomness import generator_from
from common.nearest_mean import nearest_mean_accuracy
from common.networks import conv_blocks
from common.speed.search_plain import plain_search
from common.speed.timing import OURS, Bench, Row, Work, counted_operations
from uniform_prior.tasks import DivergentSearch, DivergentTaskSampler, Reptile, Request

_POOL, _SHOTS, _IMAGES_A_CLASS = 90, 10, 20


def search(bench: Bench) -> Iterator[Row]:
    if bench.smoke:
        images = torch.randint(256, (400, 1, 4, 4), dtype=torch.uint8)
    else:
        images = as_in_reptile(data.load("omniglot", os.environ.get("UNIFORM_PRIOR_DATA"))["val"], 28).images
    model = reptile_network("omniglot", images.shape[-1]).to(bench.device)
    steps = 1 if bench.smoke else DivergentSearch.literal().steps
    if bench.cuda:  # a GPU is far from full at the sizes of the CPU's rows
        yield _meta_batches(bench, model, images, steps)
    else:
        yield _one_search(bench, model, images, steps)
        yield _search_growth(bench, images)
        yield _nearest_mean_growth(bench)
    yield _fine_tuning_growth(bench, model, images)
    if not bench.cuda:
        loopback: dict[str, Any] = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
        ranks = LaunchConfig(min_nodes=1, max_nodes=1, nproc_per_node=2, run_id="speed", max_restarts=0, **loopback)
        yield elastic_launch(ranks, _two_ranks)(bench.smoke, images, steps)[0]  # torchrun, as a function


def _ours(model: nn.Module, images: Tensor, *, steps: int, tasks: int = 1, pool: int = _POOL) -> Work:
    """All of one attempt at each task, from reading the images to choosing the surest. 0 steps are the default."""
    request = Request(images, model, ways=WAYS, per_class=min(_SHOTS, pool // WAYS), pool_size=pool)
    strategy = DivergentSearch(steps=steps, anchors=False, views=1) if steps else DivergentSearch()
    return lambda: strategy.propose_batch(request, [generator_from(task) for task in range(tasks)])


def _plain(model: nn.Sequential, images: Tensor, steps: int) -> object:
    """The same search as ours: its images and its random draws."""
    generator = generator_from(0)
    pool = Request(images).draw(_POOL, generator).to(next(model.parameters()).device)
    return plain_search(model, pool, generator, steps=steps)


def _one_search(bench: Bench, model: nn.Sequential, images: Tensor, steps: int) -> Row:
    ours = _ours(model, images, steps=steps)
    operations = counted_operations(ours)
    channels_last = copy.deepcopy(model).to(memory_format=torch.channels_last)
    layers = nn.Sequential(*(layer for layer in channels_last if isinstance(layer, nn.Conv2d)))
    pool = images[:_POOL] / 255

    def convolve() -> object:
        output = layers(pool)
        return torch.autograd.grad(output, list(layers.parameters()), output.detach())

    passes = round(operations / counted_operations(convolve))
    works: dict[str, Work] = {
        OURS: ours,
        "plain": partial(_plain, model, images, steps),
        "plain, channels last": partial(_plain, channels_last, images, steps),
        "its convolutions alone": lambda: [convolve() for _ in range(passes)],
        "the default, without steps": _ours(model, images, steps=0),
    }
    return bench.time(f"One search of {steps} steps on Omniglot", works, memory=True)


def _meta_batches(bench: Bench, model: nn.Sequential, images: Tensor, steps: int) -> Row:
    sizes = {f"{tasks} at once": tasks for tasks in (1, META_BATCH, 4 * META_BATCH)}
    works = {name: _ours(model, images, steps=steps, tasks=tasks) for name, tasks in sizes.items()}
    works["plain, one search"] = partial(_plain, model, images, steps)
    works[f"the default, {META_BATCH} at once"] = _ours(model, images, steps=0, tasks=META_BATCH)
    return bench.time(f"Searches of {steps} steps on Omniglot", works, memory=True)


def _search_growth(bench: Bench, images: Tensor) -> Row:
    width, pool, steps = (2, 10, 1) if bench.smoke else (16, _POOL, 3)
    narrow, wide = (
        nn.Sequential(*conv_blocks(1, [channels] * 4, stride=2, ending=[nn.ReLU()]), nn.Flatten())
        for channels in (width, 10 * width)
    )
    ours = partial(_ours, steps=steps, pool=pool)
    grown = {
        "10× the pool": ours(narrow, images, pool=10 * pool),
        "10× the width": ours(wide, images),
        "10× the meta-batch": ours(narrow, images, tasks=10),
        "10× the dataset": ours(narrow, images.repeat(10, 1, 1, 1)),
    }
    title = f"Search, {steps} steps, growth from {width} channels and {pool} images"
    return bench.growth(title, ours(narrow, images), grown)


def _nearest_mean_growth(bench: Bench) -> Row:
    tasks, classes, width = (200, WAYS, 2) if bench.smoke else (1000, 423, 256)
    labels = torch.arange(classes).repeat_interleave(_IMAGES_A_CLASS)
    score = partial(nearest_mean_accuracy, torch.randn(len(labels), width), labels, shots=5, seed=0, tasks=tasks)
    grown = {"10× the tasks": partial(score, tasks=10 * tasks)}
    return bench.growth(f"Evaluation by nearest mean, growth from {tasks:,} tasks", score, grown)


def _fine_tuning_growth(bench: Bench, model: nn.Sequential, images: Tensor) -> Row:
    tasks, classes = TASKS_AT_ONCE[bench.device.type], images.unflatten(0, (-1, _IMAGES_A_CLASS))
    settings = replace(PROTOCOLS[OMNIGLOT], evaluation_steps=1) if bench.smoke else PROTOCOLS[OMNIGLOT]
    score = partial(accuracy, Reptile(model), classes, settings, shots=5, seed=0, tasks=tasks)
    grown = {"10× the tasks": partial(score, tasks=10 * tasks)}
    return bench.growth(f"Evaluation by fine-tuning, growth from one batch of {tasks}", score, grown, rounds=1)


def _two_ranks(smoke: bool, images: Tensor, steps: int) -> Row:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = reptile_network("omniglot", images.shape[-1])
    strategy = DivergentSearch(steps=steps, quality=not smoke)  # a single step gives no task any value
    tasks = DivergentTaskSampler(
        images, model, ways=WAYS, shots=_SHOTS, test_shots=0, pool_size=_POOL, strategy=strategy
    )
    reptile = Reptile(model)

    def four_tasks(ranks: int, *, learn: bool = False) -> None:
        if dist.get_rank() < ranks:
            batch = batch_at(tasks, range(4 // ranks))
            if learn:
                reptile.step(batch)
        dist.barrier()

    one, apart, joined = "one rank", "two independent processes", "two ranks"
    works = {one: partial(four_tasks, 1), apart: partial(four_tasks, 2), joined: partial(four_tasks, 2, learn=True)}
    # With no least duration, both ranks make the same number of calls.
    row = Bench(torch.device("cpu"), smoke).time("Searching under torchrun", works, seconds=0)
    dist.barrier()  # without it, torch 2.6 can hang as it destroys the group
    dist.destroy_process_group()
    row.note = "Each time is for four tasks. Only the two ranks also take Reptile's step, to exchange their weights."
    return row
