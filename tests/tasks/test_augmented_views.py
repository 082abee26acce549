import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from task_support import assert_same, encoder, images, positions, tensors
from uniform_prior.tasks import Augmentation, AugmentedViews, DivergentTaskSampler, show_views


def unchanged(batch):
    return batch


def clusters(count, size):
    """Image `i` is a noisy copy of pattern `i // size`."""
    return images(count).repeat_interleave(size, 0) + 0.05 * images(count * size, seed=1)


def pixels():
    """An encoder whose features are the pixels."""
    return nn.Sequential(nn.Flatten(), nn.LayerNorm(36))


def served(data, strategy, ways, shots=1, tasks=25):
    """The positions of each class's images, in the last of several tasks."""
    sampler = DivergentTaskSampler(data, pixels(), ways=ways, shots=shots, test_shots=0, strategy=strategy)
    found = [positions(sampler[index]["train"][:][0], data) for index in range(tasks)]
    return torch.tensor(found[-1]).view(ways, shots)


def test_the_classes_are_distinct_images_that_the_model_finds_alike():
    data = clusters(20, 8)
    confused = served(data, AugmentedViews(augment=unchanged, confusers=3), ways=4, shots=2)
    assert (confused[:, 0] == confused[:, 1]).all()
    assert (len(confused.unique()), len((confused // 8).unique())) == (4, 1)
    assert len((served(data, AugmentedViews(augment=unchanged, confusers=0), ways=4) // 8).unique()) > 1


def test_an_images_twin_is_spared_from_being_another_class():
    assert len((served(clusters(50, 2), AugmentedViews(augment=unchanged, confusers=1), ways=2) // 2).unique()) == 2


def test_pseudo_labels_put_twins_in_one_class_and_no_image_in_two():
    classes = served(clusters(30, 2), AugmentedViews(augment=unchanged, confusers=0, pseudo_labels=1), ways=16, shots=2)
    assert (classes[:, 0] // 2 == classes[:, 1] // 2).all()
    assert (classes[:, 0] != classes[:, 1]).sum() >= 8
    assert len(classes.unique()) == sum(len(members.unique()) for members in classes)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("preset", [Augmentation.for_strokes, Augmentation.for_photos])
def test_the_pixels_choose_the_default_augmentation_as_in_train_encoder(channels, preset):
    data = torch.rand(20, channels, 24, 24)
    if preset() == Augmentation.for_strokes():
        data[:, :, torch.arange(24) != 9] = 0
    assert show_views(data).tobytes() == show_views(data, augment=preset()).tobytes()
    default, named = (
        tensors(DivergentTaskSampler(data, None, strategy=AugmentedViews(augment=augment, confusers=0))[0])
        for augment in (None, preset())
    )
    assert_same(default, named)
    assert len(torch.cat([default["train"][0], default["test"][0]]).unique(dim=0)) == 30


@pytest.mark.parametrize("count", [5, 6, 40])
def test_a_data_set_as_small_as_a_task_serves(count):
    strategy = AugmentedViews(augment=unchanged, confusers=3, pseudo_labels=0.5, memory=1)
    assert len(served(images(count), strategy, ways=5, tasks=3).unique()) == 5


def test_a_resumed_sampler_serves_the_same_tasks_and_nothing_else_changes():
    model, strategy = encoder(), AugmentedViews(confusers=3, pseudo_labels=0.5, memory=70)
    unbroken, resumed = (DivergentTaskSampler(images(), model, strategy=strategy, num_tasks=8) for _ in range(2))
    weights, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.inference_mode():
        unbroken.__getitems__(range(4))
    torch.save(unbroken.state_dict(), file := io.BytesIO())
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(*([tensors(tasks[index]) for index in tasks.remaining()] for tasks in (resumed, unbroken)))
    assert_same((model.state_dict(), torch.get_rng_state()), (weights, random_state))


def test_only_the_random_choice_works_in_a_worker():
    def first_batch(strategy):
        tasks = DivergentTaskSampler(images(), encoder(), strategy=strategy, num_tasks=1)
        return next(iter(DataLoader(tasks, collate_fn=tasks.collate, num_workers=1)))

    assert first_batch(AugmentedViews())["test"][0].shape == (1, 25, 1, 6, 6)
    with pytest.raises(RuntimeError, match="num_workers=0"):
        first_batch(AugmentedViews(confusers=3))


@pytest.mark.parametrize(
    "option",
    [{"augment": Augmentation}, {"confusers": -1}, {"pseudo_labels": 2}, {"memory": 0}],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))} must be"):
        AugmentedViews(**option)


@pytest.mark.parametrize(
    ("shape", "augment", "message"),
    [
        ((9, 8, 8, 3), None, "channels last.*permute"),
        ((9, 8, 8, 1), None, "channels last.*permute"),
        ((9, 1, 8, 8), lambda batch: (255 * batch).byte(), "must return floats"),
        ((9, 1, 8, 8), lambda batch: batch / 0, "NaN or infinity"),
        ((9, 1, 8, 8), Augmentation.for_strokes, r"Augmentation\.for_strokes\(\)"),
    ],
)
def test_views_that_would_be_garbage_are_refused(shape, augment, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DivergentTaskSampler(torch.rand(shape), None, strategy=AugmentedViews(augment=augment))[0]
