import pytest
import torch

from task_support import classifier, images, positions
from uniform_prior.tasks import DivergentSearch, DivergentTaskSampler, FixedRandomLabels, RandomLabels, Umtra
from uniform_prior.tasks.search.archive import Archive
from uniform_prior.tasks.search.inner_loop import search


def labels_by_image(strategy, shots):
    data, seen = images(40), {}
    tasks = DivergentTaskSampler(data, None, ways=2, shots=shots, num_tasks=10, strategy=strategy, pool_size=20)
    for epoch in range(2):
        tasks.set_epoch(epoch)
        for episode in tasks:
            inputs, targets = episode["train"][:]
            for position, label in zip(positions(inputs, data), targets.tolist(), strict=True):
                seen.setdefault(position, set()).add(label)
    return list(seen.values())


@pytest.mark.parametrize("shots", [5, None])
def test_fixed_labels_stay_and_random_ones_do_not(shots):
    fixed, drawn = labels_by_image(FixedRandomLabels(), shots), labels_by_image(RandomLabels(), shots)
    assert {frozenset(labels) for labels in fixed} == {frozenset([0]), frozenset([1])}
    assert sum(len(labels) == 2 for labels in drawn) > 25


def test_too_few_images_of_a_fixed_label_are_an_error():
    with pytest.raises(RuntimeError, match="fewer than 6 images"):
        DivergentTaskSampler(images(30), None, strategy=FixedRandomLabels())[0]


def test_an_umtra_class_is_one_image_and_its_copies():
    data = 10 * torch.arange(5.0).view(5, 1, 1, 1)
    strategy = Umtra(lambda batch: batch.add_(torch.rand(())))
    inputs = DivergentTaskSampler(data, None, shots=4, test_shots=0, strategy=strategy)[0]["train"][:][0].view(5, 4)
    assert sorted(inputs.amin(1).tolist()) == [0, 10, 20, 30, 40]
    assert (inputs.amax(1) - inputs.amin(1) < 1).all()


def test_an_augmentation_must_keep_the_shape():
    with pytest.raises(ValueError, match="its input's shape"):
        DivergentTaskSampler(images(), None, strategy=Umtra(lambda batch: batch[0]))[0]


def test_the_printed_teacher_collapses_and_the_default_does_not():
    """A wide head, as in the paper's network, can shift a class's logit for all images at once."""
    layers = torch.nn.Flatten(), torch.nn.Linear(36, 256), torch.nn.BatchNorm1d(256), torch.nn.ReLU()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(256, 5))
    printed, default = (
        DivergentTaskSampler(images(), model, shots=None, strategy=strategy)[0]["train"][:][1].bincount()
        for strategy in (DivergentSearch.literal(quality=False), None)
    )
    assert (printed >= 5).sum() <= 2
    assert default.tolist() == [18] * 5
    unbalanced = DivergentSearch(steps=20, balanced=False, new_head=False, quality=False, attempts=2)
    with pytest.raises(RuntimeError, match="balanced=True"):
        DivergentTaskSampler(images(), model, strategy=unbalanced)[0]


def test_tasks_without_value_are_rejected_unless_quality_is_off():
    options = {"steps": 5, "index_lr": 0.05, "robustness_lr": 1e-9, "attempts": 2}
    with pytest.raises(RuntimeError, match=r"no task in 2 attempts.*value was not positive"):
        DivergentTaskSampler(images(), classifier(5), strategy=DivergentSearch(**options))[0]
    episode = DivergentTaskSampler(images(), classifier(5), strategy=DivergentSearch(**options, quality=False))[0]
    assert episode["value"][0] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"steps": -1},
        {"views": 0},
        {"whiten": 1},
        {"teacher_lr": 0},
        {"index_lr": float("nan")},
        {"dropout": 1},
        {"attempts": 0},
    ],
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DivergentSearch(**options)


def test_on_wide_features_tasks_keep_their_value_only_with_the_slower_index():
    def mean_value(strategy):
        torch.manual_seed(0)
        layers = torch.nn.Flatten(), torch.nn.Linear(144, 2048), torch.nn.BatchNorm1d(2048), torch.nn.ReLU()
        pools, generators = torch.rand(5, 60, 1, 12, 12), [torch.Generator().manual_seed(seed) for seed in range(5)]
        archive = Archive(torch.nn.Sequential(*layers), pools[0, :4], ways=5)
        return search(strategy, archive, pools, generators).values.mean().item()

    assert mean_value(DivergentSearch(steps=20, anchors=False, index_lr=1e-3)) == pytest.approx(0.0, abs=0.05)
    assert mean_value(DivergentSearch(steps=20, anchors=False)) == pytest.approx(0.7, abs=0.1)
