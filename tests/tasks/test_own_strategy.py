"""Strategies as a user writes them, from public names."""

import copy
import random

import pytest
import torch

from support import ROOT, code_blocks
from task_support import assert_same, classifier, images, positions, tensors
from uniform_prior.tasks import (
    AugmentedViews,
    DivergentSearch,
    DivergentTaskSampler,
    RandomLabels,
    Rejection,
    Request,
    Strategy,
    Task,
)

PAGE = ROOT / "docs/extending.md"
IMAGES, LABELS = images(4), torch.tensor([0, 1, 0, 1])


class Calling(Strategy):
    def __init__(self, function, attempts=1):
        self.function, self.attempts = function, attempts

    def propose(self, request, generator):
        return self.function(request, generator)


def sampler(strategy, shots=1):
    return DivergentTaskSampler(images(), classifier(2), ways=2, shots=shots, test_shots=1, strategy=strategy)


def test_the_manuals_strategy_is_short_cuts_a_line_into_classes_and_rejects_a_collapsed_model():
    (block,) = (block for block in code_blocks(PAGE, "python") if "(Strategy)" in block)
    assert len(block.splitlines()) < 30
    exec(block, names := {})
    assert names["batch"]["train"][0].shape == (4, 6, 1, 12, 12)

    line = Request(torch.randperm(6).float()[:, None], torch.nn.BatchNorm1d(1), ways=3, per_class=2)
    task = names["Slices"]().propose(line, torch.Generator())
    assert (task.images.flatten() // 2).tolist() in (task.labels.tolist(), task.labels.flip(0).tolist())
    torch.nn.init.constant_(names["encoder"][0].bias, -100)
    with pytest.raises(RuntimeError, match=r"Slices found no task in 3 attempts.*same features.*collapsed"):
        names["tasks"][0]


@pytest.mark.parametrize(
    ("returned", "error", "message"),
    [
        (None, TypeError, "Calling.propose must return Task.*returned None"),
        ((IMAGES, LABELS), TypeError, "returned a tuple"),
        ([Task(IMAGES, LABELS)], TypeError, "returned a list"),
        (Task(list(IMAGES), LABELS), TypeError, "images must be one tensor.*a list"),
        (Task(IMAGES[:0], LABELS[:0]), TypeError, "not empty"),
        (Task(IMAGES, LABELS.tolist()), TypeError, "integer tensor.*a list"),
        (Task(IMAGES, LABELS.float()), TypeError, "integer tensor.*float32"),
        (Task(IMAGES, LABELS[:3]), TypeError, r"shape \(4,\).*shape \(3,\)"),
        (Task(IMAGES, LABELS + 1), ValueError, "run from 1 to 2"),
        (Task(IMAGES, LABELS - 1), ValueError, "run from -1 to 0"),
        (Task(IMAGES, LABELS * 0), ValueError, r"which is 2, but its classes have \[4, 0\]"),
        (Task(IMAGES, LABELS, 0), ValueError, "above 0, but is 0"),
        (Task(IMAGES, LABELS, torch.tensor(torch.nan)), ValueError, "above 0, but is nan"),
        (Task(IMAGES, LABELS, torch.ones(2)), ValueError, "finite number"),
    ],
)
def test_a_wrong_return_value_is_explained(returned, error, message):
    with pytest.raises(error, match=message):
        sampler(Calling(lambda *_: returned))[0]


@pytest.mark.parametrize(("returned", "message"), [([], "0 outcomes"), (Task(IMAGES, LABELS), "a Task")])
def test_a_batch_needs_an_outcome_for_each_generator(returned, message):
    class Batched(RandomLabels):
        def propose_batch(self, request, generators):
            return returned

    with pytest.raises(TypeError, match=f"Batched.propose_batch.*returned {message}"):
        sampler(Batched())[0]


@pytest.mark.parametrize(
    ("function", "attempts", "error", "message"),
    [
        (lambda request, _: request.features(IMAGES), 1, RuntimeError, "reads_model = True"),
        (lambda request, generator: request.draw(201, generator), 1, ValueError, "dataset's size, 200"),
        (None, 0, ValueError, "attempts must be a positive integer"),
    ],
)
def test_other_mistakes_are_explained(function, attempts, error, message):
    with pytest.raises(error, match=message):
        sampler(Calling(function, attempts))[0]


def test_whole_batches_may_be_uneven_and_other_types_are_converted():
    task = Task(IMAGES, torch.tensor([True, True, True, False]), torch.tensor(0.5, requires_grad=True))
    episode = tensors(sampler(Calling(lambda *_: task), shots=None)[0])
    assert_same(episode["train"][1], task.labels.long()[positions(episode["train"][0], IMAGES)])
    assert episode["value"].tolist() == [0.5]


def test_global_draws_are_the_tasks_own_and_leave_the_users_alone():
    tasks = sampler(Calling(lambda *_: Task(torch.rand(4, 1), LABELS, 1 + random.random())))
    before = torch.get_rng_state(), random.getstate()
    first, second = tensors(tasks[0]), tensors(tasks[1])
    assert_same((torch.get_rng_state(), random.getstate()), before)
    torch.rand(1), random.random()
    assert_same(tensors(tasks[0]), first)
    assert first["value"] != second["value"]


def test_only_rejected_tasks_are_tried_again():
    asked = []

    class Choosy(RandomLabels):
        attempts = 3

        def propose_batch(self, request, generators):
            asked.append(len(generators))
            return [self.propose(request, generators[0]), *[Rejection("", "")] * (len(generators) - 1)]

    assert len(sampler(Choosy()).__getitems__([0, 1, 2])) == 3
    assert asked == [3, 2, 1]


def test_features_are_what_enters_the_head_and_the_model_stays_as_it_is():
    model = classifier()
    before = copy.deepcopy(model.state_dict())
    features = Request(images(), model, ways=3).features(IMAGES)
    assert_same(model.state_dict(), before)
    torch.testing.assert_close(features, model[:-1](IMAGES))


@pytest.mark.parametrize("strategy", [DivergentSearch(steps=1, quality=False), AugmentedViews(confusers=1)])
def test_the_librarys_strategies_answer_a_users_request(strategy):
    task = strategy.propose(Request(images(), classifier(), ways=3, per_class=2), torch.Generator())
    assert task.images.shape == (6, 1, 6, 6)
    assert task.labels.bincount().tolist() == [2, 2, 2]
