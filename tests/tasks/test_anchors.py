"""The default search: classes around anchor images, on features that are averaged over shifts and whitened."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from task_support import classifier, images
from uniform_prior.tasks import DivergentSearch, DivergentTaskSampler, Request
from uniform_prior.tasks.search.anchors import anchor_heads
from uniform_prior.tasks.search.shifts import shifted


def flat_model():
    return nn.Sequential(nn.Flatten(), nn.PReLU(init=1.0))  # the identity, with the parameter that a search needs


def task_of(data, model, seed=0, ways=2, per_class=10, **options):
    request = Request(data, model, ways=ways, per_class=per_class, seed=seed)
    return DivergentSearch(**options).propose(request, torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("shape", [(30, 8), (10, 50)])
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_the_heads_equal_the_formula(shape, scale):
    features = scale * (torch.randn(2, *shape, dtype=torch.float64) + 3)
    for rows, head in zip(features, anchor_heads(features, 3, whiten=True), strict=True):
        x = rows - rows.mean(0)
        ridge = x.square().sum(1).mean() * torch.eye(shape[1], dtype=torch.float64)
        weights = 2**0.5 * F.normalize(torch.linalg.solve(x.T @ x + ridge, x[:3].T).T)
        torch.testing.assert_close(head, torch.cat([weights.flatten(), -weights @ rows.mean(0)]))


def test_whitening_keeps_one_strong_direction_from_deciding_every_task():
    data = torch.randn(400, 8) * torch.tensor([10.0] + [3.0] * 7)

    def splits_along_it(**options):
        tasks = (task_of(data, flat_model(), seed, **options) for seed in range(30))
        return sum(abs(torch.corrcoef(torch.stack([t.images[:, 0], t.labels]))[0, 1]) > 0.8 for t in tasks)

    assert splits_along_it() < splits_along_it(whiten=False) / 2


def test_a_shift_moves_each_image_by_a_few_whole_pixels_and_repeats_its_edge():
    place = torch.cartesian_prod(torch.arange(28.0), torch.arange(42.0)).T.view(1, 2, 28, 42).expand(300, -1, -1, -1)
    moved = shifted(place, torch.Generator().manual_seed(0))
    offsets = (moved - place)[:, :, 14, 21]
    assert [set(axis.tolist()) for axis in offsets.T] == [set(range(-2, 3)), set(range(-3, 4))]
    expected = (place + offsets[..., None, None]).clamp(min=0).minimum(place.amax((2, 3), keepdim=True))
    assert torch.equal(moved, expected)


def test_shifts_change_the_labels_but_never_the_images_that_the_learner_gets():
    data, model = torch.rand(40, 1, 16, 16), flat_model()
    averaged, single = task_of(data, model), task_of(data, model, views=1)
    assert not torch.equal(averaged.images, single.images)
    assert (torch.cdist(averaged.images.flatten(1), data.flatten(1)).amin(1) < 0.1).all()


@pytest.mark.parametrize("shape", [(30,), (4, 30), (2, 3, 16, 16)])
def test_inputs_that_are_no_images_are_not_shifted(shape):
    data, model = torch.rand(40, *shape), flat_model()
    assert torch.equal(task_of(data, model).images, task_of(data, model, views=1).images)


def test_a_model_without_batch_norm_gets_a_task_at_the_first_attempt():
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 5))
    assert len(DivergentTaskSampler(images(), model, strategy=DivergentSearch(attempts=1))[0]["train"]) == 5


def test_a_model_that_ignores_its_input_is_named():
    model = classifier(5)
    nn.init.zeros_(model[0].weight)
    with pytest.raises(RuntimeError, match="depends on its input"):
        DivergentTaskSampler(images(), model)[0]


@pytest.mark.parametrize("option", ["teacher_lr", "index_lr", "robustness_lr", "dropout"])
def test_an_option_of_the_steps_warns_without_them(option):
    with pytest.warns(UserWarning, match=f"{option} can have no effect") as caught:
        [DivergentSearch(**{option: 0.1}, steps=steps) for steps in (0, 1)]
    assert [warning.filename for warning in caught] == [__file__]
