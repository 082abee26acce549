import copy
from fractions import Fraction
from math import factorial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from torch import nn

from common.speed.search_plain import plain_search
from task_support import classifier, encoder, images
from uniform_prior.tasks import DivergentSearch, chance_of_distinct_classes
from uniform_prior.tasks.search.archive import Archive
from uniform_prior.tasks.search.balance import balanced_log_probabilities, most_confident
from uniform_prior.tasks.search.equations import jensen_shannon
from uniform_prior.tasks.search.inner_loop import search
from uniform_prior.tasks.search.mutation import mutate, sensitivity


def generators(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


CUDA = pytest.mark.cuda
MUTATED = {"anchors": False, "views": 1}


def archive_of(model, x, *, vectorized):
    archive = Archive(model, x, ways=3)
    archive.choose_paths(x.to(archive.body), vectorize=vectorized)
    assert archive.vectorized == vectorized
    return archive


def two_layers():
    first = nn.Conv2d(1, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()
    return nn.Sequential(*first, nn.Conv2d(4, 8, 3, stride=2, bias=False), *classifier()[1:])


@pytest.mark.parametrize(
    ("device", "vectorized"), [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=CUDA)]
)
@pytest.mark.parametrize("repaired", [False, True])
def test_the_search_equals_a_transcription_of_the_equations(device, vectorized, repaired):
    model, x = two_layers().double(), images(80).double().view(2, 40, 1, 6, 6)
    archive = archive_of(copy.deepcopy(model).to(device), x[0], vectorized=vectorized)
    assert archive.channels_last
    settings = DivergentSearch(steps=20, **MUTATED) if repaired else DivergentSearch.literal()
    found = search(settings, archive, x, generators(1, 2))
    assert found.values.any()
    for task, generator in enumerate(generators(1, 2)):
        scores, value = plain_search(model, x[task], generator, repaired=repaired)
        torch.testing.assert_close(found.scores[task].cpu(), scores, rtol=1e-6, atol=1e-6)
        assert float(found.values[task]) == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize("make_model", [classifier, encoder])
def test_tasks_searched_at_once_equal_tasks_searched_alone(device, make_model):
    model, x, settings = make_model().double(), images(60).view(2, 30, 1, 6, 6), DivergentSearch(steps=5)
    alone = search(settings, Archive(model, x[0], ways=3), x[1:], generators(2))
    together = search(settings, archive_of(model.to(device), x[0], vectorized=True), x, generators(1, 2))
    torch.testing.assert_close([part[1:].cpu() for part in together], list(alone), rtol=1e-5, atol=1e-5)


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


AWKWARD = {
    "view": (lambda x: x.view(len(x), -1), True, False),
    "raw memory": (lambda x: x.as_strided((len(x), 32), (32, 1)), None, False),
    "control flow": (lambda x: (x if x.sum() > 0 else -x).flatten(1), False, True),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize("kind", AWKWARD)
def test_a_model_that_a_fast_path_cannot_run_gets_the_same_search(device, kind):
    function, vectorized, channels_last = AWKWARD[kind]
    model = nn.Sequential(*encoder()[:-1], Applying(function), nn.Linear(32, 3)).double()
    x = images(60).double().view(2, 30, 1, 6, 6)
    archive = Archive(copy.deepcopy(model).to(device), x[0], ways=3)
    archive.choose_paths(x[0].to(device), vectorize=True)
    assert archive.channels_last == channels_last
    assert vectorized in (None, archive.vectorized)
    found = search(DivergentSearch(steps=4, **MUTATED), archive, x, generators(1, 2))
    expected, _ = plain_search(model, x[1], *generators(2), steps=4)
    torch.testing.assert_close(found.scores[1].cpu(), expected, rtol=1e-6, atol=1e-6)


def test_a_convolution_that_crashes_in_channels_last_is_spared_it():
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Conv2d(4, 8, 1, stride=2))
    assert not Archive(model, images(4), ways=3).channels_last


def test_the_teacher_moves_away_from_the_archive():
    model, x = classifier(), images(60)[None]
    archive = Archive(model, x[0], ways=3)
    recalled = model(x[0]).log_softmax(1).detach()[None]
    start, end = (
        jensen_shannon(recalled, search(settings, archive, x, generators(0)).scores)
        for settings in (DivergentSearch(steps=steps, quality=False, index_lr=1e-9) for steps in (0, 20))
    )
    assert end > 1.2 * start


@pytest.mark.parametrize(
    "make_model",
    [
        classifier,
        lambda: classifier().to(memory_format=torch.channels_last),
        lambda: nn.Sequential(nn.Conv2d(1, 4, 1), nn.Conv2d(4, 2, 3), nn.Flatten(), nn.Linear(32, 3, bias=False)).to(
            memory_format=torch.channels_last
        ),
        lambda: nn.Sequential(*classifier(), nn.LogSoftmax(1)),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, 3)),
        lambda: nn.Sequential(*encoder(), nn.utils.parametrizations.weight_norm(nn.Linear(32, 3))),
    ],
)
def test_the_archive_predicts_as_the_model_does(make_model):
    model, x = make_model(), images(10)
    archive = Archive(model, x, ways=3)
    logits = archive.logits(archive.head[None], archive.features(archive.body[None], x[None]))
    torch.testing.assert_close(logits[0].log_softmax(1), model(x).log_softmax(1))


def test_jensen_shannon_equals_scipys():
    p, q = torch.randn(2, 1, 7, 4, dtype=torch.float64).mul(3).softmax(-1)
    assert float(jensen_shannon(p.log(), q.log())) == pytest.approx((jensenshannon(p[0], q[0], axis=1) ** 2).mean())


def test_sensitivities_of_zero_and_near_zero_are_replaced():
    weights = torch.ones(1, 3, requires_grad=True)
    logits = (weights @ torch.tensor([[0.0, 0.0], [0.001, 0.0], [3.0, 4.0]]))[:, None].expand(1, 2, 2)
    assert sensitivity(logits, weights)[0].tolist() == pytest.approx([1, 0.01, 10])


def test_each_task_gets_the_first_sigma_that_changes_a_prediction_and_changes_are_clipped():
    weights = torch.tensor([[0.003, 0.0], [0.1, 0.0], [5.0, 0.0]], requires_grad=True)
    noise = torch.tensor([[0.0, 1.0]] * 3)
    mutated, changed = mutate(weights, weights[:, None], noise, lambda w: w[:, None])
    assert mutated[:, 1].tolist() == pytest.approx([0.004, 0.128, 0.2])
    assert changed.tolist() == [True, True, False]


def test_balancing_undoes_a_collapse():
    logits = torch.randn(1, 90, 5) + torch.tensor([50.0, 0, 0, 0, 0])
    counts = balanced_log_probabilities(logits).argmax(-1)[0].bincount(minlength=5)
    assert 13 <= counts.min() <= counts.max() <= 23


def test_classes_get_their_most_confident_images():
    rows, labels = most_confident(torch.tensor([[0.6, 0.4], [0.1, 0.9], [0.8, 0.2], [0.5, 0.5], [0.3, 0.7]]), 2)
    assert dict(zip(rows.tolist(), labels.tolist(), strict=True)) == {2: 0, 0: 0, 1: 1, 4: 1}


@given(st.integers(2, 6), st.integers(1, 4), st.integers(0, 9))
def test_even_tied_scores_give_distinct_images_and_full_classes(ways, per_class, spare):
    rows, labels = most_confident(torch.zeros(ways * per_class + spare, ways), per_class)
    assert len(set(rows.tolist())) == ways * per_class
    assert labels.bincount().tolist() == [per_class] * ways


@pytest.mark.parametrize(("c", "m", "n", "percent"), [(1200, 20, 5, 99.2), (64, 600, 5, 85.2)])
def test_the_papers_chances_of_distinct_classes(c, m, n, percent):
    assert round(100 * chance_of_distinct_classes(classes=c, images_per_class=m, batch_size=n), 1) == percent


@given(st.integers(1, 12), st.integers(2, 6), st.integers(1, 12))
def test_the_chance_equals_equation_11(c, m, n):
    if n > c * m:
        with pytest.raises(ValueError, match="batch_size"):
            chance_of_distinct_classes(classes=c, images_per_class=m, batch_size=n)
        return
    exact = n <= c and Fraction(factorial(c) * m**n * factorial(c * m - n), factorial(c - n) * factorial(c * m))
    assert chance_of_distinct_classes(classes=c, images_per_class=m, batch_size=n) == pytest.approx(float(exact))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_run_in_channels_last(channels, layout):
    model = torch.nn.Conv2d(channels, 4, 3).to(memory_format=layout)
    pool, outputs = torch.rand(1, 4, channels, 6, 6), []
    model.register_forward_hook(lambda _, __, output: outputs.append(output))
    archive = Archive(model, pool[0], ways=3)
    archive.features(archive.body[None], pool)
    assert outputs[-1].is_contiguous(memory_format=torch.channels_last)
