"""The accuracy of the nearest class mean on random few-shot tasks."""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from uniform_prior._support.argument_types import Features, LabelList
from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.checks import is_count, is_integer, require
from uniform_prior._support.labels import ABOUT_MINUS_ONE, NO_LABEL, Labels, as_labels, warn_of_minus_ones
from uniform_prior.features.rows import as_rows, closeness_to, precise, require_finite

_TASKS_A_DRAW = 200  # changing it changes the tasks of every seed
_ROWS_A_CLASS = 1000  # tasks come from a random sample of a larger class, so that their cost does not follow its size
_ELEMENTS_AT_ONCE = 2**20


def few_shot(
    features: Features,
    labels: LabelList,
    *,
    ways: int = 5,
    shots: int = 1,
    queries: int = 15,
    tasks: int = 2000,
    seed: int = 0,
    baseline: Features | None = None,
) -> dict[str, Any]:
    """Scores features by their accuracy on random few-shot tasks, such as 5-way 1-shot.

    Each query is classified on its own by the nearest class mean, as with `NearestMean`, and ties count as chance.
    The same labels and seed give the same tasks. The interval covers the draw of tasks, not your choice of samples.

    Args:
        features: A matrix of shape (samples, width).
        labels: An integer, boolean or string for each sample. Every class needs `shots + queries` samples. Those
            marked None, NaN or -1 are left out.
        ways: The number of classes in a task.
        shots: The number of labelled examples per class.
        queries: The number of samples to classify per class.
        tasks: The number of tasks to draw.
        seed: The seed that chooses the tasks.
        baseline: Other features of the same inputs. The result then also has the paired `"gain"` over them, and its
            `"gain_interval"`.

    Returns:
        A dict with the mean `"accuracy"`, from 0 to 1, and its 95% `"interval"` as (low, high).

    Examples:
        >>> import torch
        >>> from uniform_prior.evaluation import few_shot
        >>> labels = torch.arange(200) % 10
        >>> features = torch.eye(10)[labels] + 0.05 * torch.randn(200, 10)
        >>> scores = few_shot(features, labels, ways=5, shots=1, baseline=torch.randn(200, 10))
        >>> round(scores["accuracy"], 1), round(scores["gain"], 1)  # noise is right one time in five
        (1.0, 0.8)
    """
    for name, value, least in (("ways", ways, 2), ("shots", shots, 1), ("queries", queries, 1), ("tasks", tasks, 1)):
        require(is_count(value) and value >= least, name, value, f"an integer of at least {least}")
    require(is_integer(seed), "seed", seed, "an integer")
    compared = {"features": as_rows(features).detach()}
    given = as_labels(labels, len(compared["features"]))
    if baseline is not None:
        compared["baseline"] = as_rows(baseline, "baseline").detach()
        if len(compared["baseline"]) != len(given.numbers):
            raise ValueError(
                f"baseline has {len(compared['baseline']):,} samples, and the features {len(given.numbers):,}. "
                "Give features of the same inputs, in the same order."
            )
    _require_enough(given, ways, shots, queries)
    warn_of_minus_ones(given.minus_ones)
    for name, rows in compared.items():
        require_finite(rows, name)

    labelled = (given.numbers != NO_LABEL).nonzero()[:, 0]
    drawn = _draw_tasks(given.numbers[labelled], ways, shots + queries, tasks, torch.Generator().manual_seed(int(seed)))
    scores = torch.cat(
        [torch.stack([_accuracies(rows, labelled[part], shots) for rows in compared.values()]) for part in drawn], 1
    )
    result = {"accuracy": float(scores[0].mean()), "interval": _interval(scores[0], lowest=0)}
    if baseline is not None:
        gains = scores[0] - scores[1]
        result |= {"gain": float(gains.mean()), "gain_interval": _interval(gains, lowest=-1)}
    return result


def _require_enough(labels: Labels, ways: int, shots: int, queries: int) -> None:
    classes, sizes = labels.classes, labels.numbers[labels.numbers != NO_LABEL].bincount()
    if len(classes) < ways:
        raise ValueError(
            f"A task needs {ways} classes, but the labels name {len(classes)}. Lower ways. {ABOUT_MINUS_ONE}"
        )
    if small := int((sizes < shots + queries).sum()):
        fewest = int(sizes.min())
        lower = f"Pass queries={fewest - shots}, or leave" if fewest > shots else "Leave"
        raise ValueError(
            f"A task needs {shots + queries} samples per class (shots={shots}, queries={queries}), but {small} of "
            f"the {len(classes)} classes have fewer, and class {classes[sizes.argmin()]!r} has {fewest}. "
            f"{lower} out the small classes."
        )


def _draw_tasks(labels: Tensor, ways: int, each: int, tasks: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Row numbers as (tasks, ways, each): distinct classes, and distinct rows of each."""
    sizes = labels.unique(return_counts=True)[1]
    starts, longest = sizes.cumsum(0) - sizes, min(int(sizes.max()), max(_ROWS_A_CLASS, each))
    order = torch.arange(len(labels), device="cpu")
    if sizes.max() > longest:
        order = torch.randperm(len(labels), generator=generator, device="cpu")
    by_class = order[labels[order].argsort(stable=True)]
    for done in range(0, tasks, _TASKS_A_DRAW):
        count = min(_TASKS_A_DRAW, tasks - done)
        chosen = _distinct_draws(sizes.new_full((count,), len(sizes)), len(sizes), ways, generator)
        members = _distinct_draws(sizes[chosen].flatten(), longest, each, generator)
        yield by_class[starts[chosen, None] + members.view(count, ways, each)]


def _distinct_draws(limits: Tensor, longest: int, count: int, generator: torch.Generator) -> Tensor:
    """For each limit, `count` different numbers below it and below `longest`."""
    drawn = []
    for part in limits.split(max(1, _ELEMENTS_AT_ONCE // longest)):
        lots = torch.rand(len(part), longest, generator=generator, dtype=torch.float32, device="cpu")
        drawn.append(lots.masked_fill_(torch.arange(longest, device="cpu") >= part[:, None], -1).topk(count).indices)
    return torch.cat(drawn)


def _accuracies(features: Tensor, tasks: Tensor, shots: int) -> Tensor:
    """One for each task, on the CPU."""
    _, ways, each = tasks.shape
    rows_at_once = max(1, _ELEMENTS_AT_ONCE // max(features.shape[1], ways))
    truth = torch.arange(ways, device=features.device).repeat_interleave(each - shots)
    accuracies = []
    for part in tasks.to(features.device).split(max(1, rows_at_once // (ways * each))):
        closeness, credits = closeness_to(precise(features[part[:, :, :shots]]).mean(2)), []
        queries = part[:, :, shots:].flatten(1)
        for block, classes in zip(queries.split(rows_at_once, 1), truth.split(rows_at_once), strict=True):
            with without_autocast(features.device):
                scores = closeness(precise(features[block]))
            nearest = scores == scores.amax(2, keepdim=True)
            right = nearest.gather(2, classes.expand_as(block)[..., None])[..., 0]
            credits.append(right.cpu().double() / nearest.sum(2).clamp(min=1).cpu())
        accuracies.append(torch.cat(credits, 1).mean(1))
    return torch.cat(accuracies)


def _interval(scores: Tensor, *, lowest: float) -> tuple[float, float]:
    """The normal approximation, which few-shot papers use. One task says nothing of the spread."""
    if len(scores) == 1:
        return float(lowest), 1.0
    mean, half = float(scores.mean()), NormalDist().inv_cdf(0.975) * float(scores.std()) / math.sqrt(len(scores))
    return max(mean - half, float(lowest)), min(mean + half, 1.0)
