import copy
from fractions import Fraction
from math import factorial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from task_support import classifier, encoder, images
from uniform_prior.tasks import DivergentSearch, chance_of_distinct_classes
from uniform_prior.tasks.archive import Archive
from uniform_prior.tasks.balance import balanced_log_probabilities, most_confident
from uniform_prior.tasks.mutation import mutate, sensitivity
from uniform_prior.tasks.search import Search, jensen_shannon


def generators(*seeds):
    return [torch.Generator().manual_seed(seed) for seed in seeds]


def naive_mutation(model, x, noise):
    squares = 0
    for output in range(3):
        gradients = torch.autograd.grad(model(x)[:, output].sum(), list(model.parameters()))
        squares += parameters_to_vector(gradients) ** 2
    scale = torch.tensor([1.0 if s == 0 else max(s, 0.01) for s in squares.sqrt().tolist()], dtype=torch.float64)
    teacher, sigma = copy.deepcopy(model), 1e-3
    while torch.equal(teacher(x).argmax(1), model(x).argmax(1)):
        change = (sigma * noise / scale).clamp(-0.2, 0.2)
        vector_to_parameters(parameters_to_vector(model.parameters()).detach() + change, teacher.parameters())
        sigma *= 2
    return teacher


def naive_search(model, x, generator, steps=20):
    """Sections 3.1 and 3.2 as printed, on three plain modules."""
    noise = torch.randn(len(parameters_to_vector(model.parameters())), generator=generator).double()
    kept = torch.rand(steps, len(x), 32, generator=generator) >= 0.5
    teacher, archive, robust = naive_mutation(model, x, noise), copy.deepcopy(model), copy.deepcopy(model)
    teacher_adam = torch.optim.Adam(teacher.parameters(), 1e-3)
    index_adam = torch.optim.Adam(archive[-1].parameters(), 1e-3, betas=(0.0, 0.999))
    robust_adam = torch.optim.Adam(robust.parameters(), 1e-3, betas=(0.0, 0.999))

    def minimise(adam, loss):
        adam.zero_grad()
        loss.backward()
        adam.step()

    for step in range(steps):
        minimise(index_adam, F.cross_entropy(archive(x), teacher(x).argmax(1)))
        minimise(robust_adam, F.cross_entropy(robust(x), teacher[-1](2 * kept[step] * teacher[:-1](x)).argmax(1)))
        p, q = archive(x).softmax(1).detach(), teacher(x).softmax(1)
        m = (p + q) / 2
        minimise(teacher_adam, -(0.5 * p * (p / m).log() + 0.5 * q * (q / m).log()).sum(1).mean())
    robustness, novelty = ((net(x).argmax(1) == teacher(x).argmax(1)).double().mean() for net in (robust, archive))
    return teacher(x).log_softmax(1).detach(), float(robustness - novelty)


@pytest.mark.parametrize("vectorized", [False, True])
def test_the_literal_search_equals_a_transcription_of_the_equations(vectorized):
    model, x = classifier().double(), images(80).double().view(2, 40, 1, 6, 6)
    archive = Archive(model, x[0], ways=3)
    archive.vectorized = vectorized
    found = Search(DivergentSearch.literal(), archive, x, generators(1, 2)).run()
    assert found.values.any()
    for task, generator in enumerate(generators(1, 2)):
        scores, value = naive_search(model, x[task], generator)
        torch.testing.assert_close(found.scores[task], scores)
        assert float(found.values[task]) == pytest.approx(value, abs=1e-6)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("make_model", [classifier, encoder])
def test_tasks_searched_at_once_equal_tasks_searched_alone(device, make_model):
    model, x, settings = make_model().double(), images(60).view(2, 30, 1, 6, 6), DivergentSearch(steps=5)
    alone = Search(settings, Archive(model, x[0], ways=3), x[1:], generators(2)).run()
    archive = Archive(model.to(device), x[0], ways=3)
    assert archive.vectorized == (device == "cuda")
    archive.vectorized = True
    together = Search(settings, archive, x, generators(1, 2)).run()
    torch.testing.assert_close([part[1:].cpu() for part in together], list(alone), rtol=1e-5, atol=1e-5)


def test_the_teacher_moves_away_from_the_archive():
    model, x = classifier(), images(60)[None]
    archive = Archive(model, x[0], ways=3)
    recalled = model(x[0]).log_softmax(1).detach()[None]
    start, end = (
        jensen_shannon(recalled, Search(settings, archive, x, generators(0)).run().scores)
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


def test_a_model_that_vmap_cannot_run_is_noticed():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x if x.sum() > 0 else -x)

    x = images(4)
    assert Archive(classifier(), x, ways=3)._can_vectorize(x)
    assert not Archive(nn.Sequential(nn.Flatten(), Branching(36, 3)), x, ways=3)._can_vectorize(x)


def test_jensen_shannon_equals_scipys():
    p, q = torch.randn(2, 1, 7, 4, dtype=torch.float64).mul(3).softmax(-1)
    assert float(jensen_shannon(p.log(), q.log())) == pytest.approx((jensenshannon(p[0], q[0], axis=1) ** 2).mean())


def test_sensitivities_of_zero_and_near_zero_are_replaced():
    weights = torch.ones(1, 3, requires_grad=True)
    logits = (weights @ torch.tensor([[0.0, 0.0], [0.001, 0.0], [3.0, 4.0]]))[:, None].expand(1, 2, 2)
    assert sensitivity(logits, weights)[0].tolist() == pytest.approx([1, 0.01, 10])


def test_each_task_gets_the_first_sigma_that_changes_a_prediction_and_changes_are_clipped():
    weights = torch.tensor([[0.003, 0.0], [0.1, 0.0], [5.0, 0.0]])
    mutated, changed = mutate(weights, torch.tensor([[0.0, 1.0]] * 3), lambda w: w[:, None])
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
def test_a_channels_last_model_stays_so_in_the_search(channels):
    model = torch.nn.Conv2d(channels, 4, 3).to(memory_format=torch.channels_last)
    pool, outputs = torch.rand(1, 4, channels, 6, 6), []
    model.register_forward_hook(lambda _, __, output: outputs.append(output))
    archive = Archive(model, pool[0], ways=3)
    archive.features(archive.body[None], pool)
    assert outputs[-1].is_contiguous(memory_format=torch.channels_last)
