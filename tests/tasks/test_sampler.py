import copy
import io
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from support import run_page
from task_support import assert_same, classifier, encoder, images, positions, tensors
from uniform_prior import Adversarial, UniformityRegularizer
from uniform_prior.tasks import DivergentSearch, DivergentTaskSampler, FixedRandomLabels, RandomLabels, Umtra

QUICK = DivergentSearch(steps=3, robustness_lr=0.05)


def noisy(batch):
    return batch + torch.randn_like(batch) + random.random() + np.random.rand()


STRATEGIES = [QUICK, DivergentSearch(steps=1, quality=False), RandomLabels(), FixedRandomLabels(), Umtra(noisy)]


def sampler(data=None, model=None, **options):
    options = {"ways": 3, "shots": 2, "test_shots": 3, "num_tasks": 6, "strategy": QUICK} | options
    return DivergentTaskSampler(images() if data is None else data, model or classifier(), **options)


class Augmented(Dataset):
    """Vast, and drawing from every global generator."""

    reads = 0

    def __len__(self):
        return 10**12

    def __getitem__(self, index):
        self.reads += 1
        return noisy(torch.zeros(1, 6, 6)), object()


@pytest.mark.parametrize("strategy", [None, *STRATEGIES])
@pytest.mark.parametrize("make_model", [classifier, encoder])
def test_episodes_have_exactly_the_asked_classes_and_share_no_image(strategy, make_model):
    tasks = sampler(model=make_model(), strategy=strategy)
    batch = next(iter(DataLoader(tasks, batch_size=2, collate_fn=tasks.collate)))
    assert list(batch) == ["train", "test", "value"]
    assert batch["train"][0].shape == (2, 6, 1, 6, 6)
    assert batch["train"][1].tolist() == [[0, 0, 1, 1, 2, 2]] * 2
    assert batch["test"][1].tolist() == [[0, 0, 0, 1, 1, 1, 2, 2, 2]] * 2
    assert batch["value"].shape == (2, 1)
    assert ((batch["value"] > 0) & (batch["value"] <= 1)).all()
    for support, query in zip(batch["train"][0], batch["test"][0], strict=True):
        assert len(torch.cat([support, query]).unique(dim=0)) == 15


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_whole_batch_is_the_support_set(strategy):
    episode = sampler(shots=None, strategy=strategy)[0]
    assert list(episode) == ["train", "value"]
    assert len(episode["train"][:][0].unique(dim=0)) == 90


def test_a_whole_batch_is_as_even_as_its_size_allows():
    assert sampler(shots=None, pool_size=20)[0]["train"][:][1].bincount().tolist() == [7, 7, 6]


def test_no_test_shots_leave_no_query_set():
    assert list(sampler(test_shots=0)[0]) == ["train", "value"]


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_task_depends_on_seed_epoch_and_index_and_not_on_its_batch(strategy):
    model = classifier()
    tasks = sampler(Augmented(), model, strategy=strategy)
    alone = tensors(tasks[1])
    torch.manual_seed(5), random.seed(5), np.random.seed(5)
    assert_same(tensors(tasks.__getitems__([3, 1])[1])["train"], alone["train"])
    others = [tasks[2], sampler(Augmented(), model, strategy=strategy, seed=1)[1]]
    tasks.set_epoch(1)
    for other in [*others, tasks[1]]:
        assert not torch.equal(tensors(other)["train"][0], alone["train"][0])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_the_model_and_the_global_random_state_are_untouched(strategy):
    model = nn.Sequential(*encoder(), nn.Dropout(), nn.Linear(32, 3))
    model(images(4)).sum().backward()

    def state():
        return copy.deepcopy([model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()])

    before, python, numpy = state(), random.getstate(), np.random.get_state()
    sampler(Augmented(), model, strategy=strategy)[0]
    assert_same(state(), before)
    assert random.getstate() == python
    np.testing.assert_equal(np.random.get_state(), numpy)
    assert all(module.training and not module._forward_hooks for module in model.modules())


def test_the_search_reads_the_live_model():
    model = classifier()
    tasks = sampler(model=model)
    before = tensors(tasks[0])
    model.load_state_dict(classifier().state_dict())
    assert not torch.equal(tensors(tasks[0])["train"][0], before["train"][0])


def test_the_search_does_not_feed_a_regularizer():
    model = classifier()
    regularizer = UniformityRegularizer(model[3], divergence=Adversarial())
    sampler(model=model)[0]
    with pytest.raises(RuntimeError, match="never ran"):
        regularizer()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_mode_of_the_loop_does_not_matter(mode):
    model = classifier()
    expected = tensors(sampler(model=model)[0])
    with mode():
        assert_same(tensors(sampler(model=model)[0]), expected)


@pytest.mark.parametrize("change", [nn.DataParallel, lambda m: m.eval(), lambda m: m.requires_grad_(False)])
def test_wrapping_or_freezing_the_model_does_not_matter(change):
    model = classifier()
    assert_same(tensors(sampler(model=model)[0]), tensors(sampler(model=change(model))[0]))


def test_a_half_precision_model_is_searched_in_float32():
    half = classifier().bfloat16()
    assert_same(tensors(sampler(model=half)[0]), tensors(sampler(model=copy.deepcopy(half).float())[0]))


def test_only_the_searched_images_are_read():
    data = Augmented()
    tasks = sampler(data, strategy=DivergentSearch(steps=1, quality=False))
    assert data.reads == 0
    tasks[0]
    assert data.reads == 40


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.numpy(),
        lambda x: TensorDataset(x / 255, torch.zeros(len(x))),
        lambda x: [{"label": None, "image": image} for image in x],
        lambda x: [{"image": 255 - image, "pixel_values": image / 255} for image in x],
        lambda x: [{"image": 1 - image / 255, "pixel_values": image[None] / 255} for image in x],
        lambda x: [{"image": object(), "pixel_values": [(image / 255).numpy()]} for image in x],
        lambda x: [{"image": object(), "pixel_values": (image / 255).tolist()} for image in x],
        lambda x: [{"img": 255 - image, "x": image / 255} for image in x],
        lambda x: [{"image": "photo.png", "img": image, "x": torch.ones(2)} for image in x],
        lambda x: [({"image": image, "pixel_values": None}, 0) for image in x],
    ],
)
def test_every_form_of_data_gives_the_same_tasks(form):
    pixels, model = torch.randint(256, (60, 1, 6, 6), dtype=torch.uint8), classifier()
    assert_same(tensors(sampler(form(pixels), model)[0]), tensors(sampler(pixels / 255, model)[0]))


def test_a_saved_sampler_resumes_inside_its_epoch():
    model = classifier()
    tasks = sampler(model=model, seed=7)
    tasks.set_epoch(3)
    loader = iter(DataLoader(tasks, batch_size=2, collate_fn=tasks.collate))
    next(loader)
    torch.save(tasks.state_dict(), file := io.BytesIO())
    resumed = sampler(model=model)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    resumed.set_epoch(3)
    assert resumed.remaining() == [2, 3, 4, 5]
    rest = DataLoader(resumed, batch_size=2, collate_fn=resumed.collate, sampler=resumed.remaining())
    assert_same(list(rest), list(loader))
    resumed.set_epoch(4)
    assert resumed.remaining() == list(range(6))


def test_another_samplers_state_is_refused():
    with pytest.raises(ValueError, match="shots was 1 and is 2"):
        sampler().load_state_dict(sampler(shots=1).state_dict())
    with pytest.raises(ValueError, match="in format 4"):
        sampler().load_state_dict(sampler().state_dict() | {"version": 4})


def test_workers_serve_the_same_tasks_and_follow_the_epoch():
    tasks = DivergentTaskSampler(images(), None, strategy=RandomLabels(), num_tasks=4)
    workers = DataLoader(tasks, collate_fn=tasks.collate, num_workers=2, persistent_workers=True)
    for epoch in range(2):
        tasks.set_epoch(epoch)
        assert_same(list(workers), list(DataLoader(tasks, collate_fn=tasks.collate)))


def test_the_search_refuses_a_workers_stale_model():
    tasks = sampler()
    with pytest.raises(RuntimeError, match="num_workers=0"):
        next(iter(DataLoader(tasks, collate_fn=tasks.collate, num_workers=1)))


def test_iteration_ends_and_negative_indices_count_from_the_end():
    tasks = sampler(strategy=RandomLabels())
    assert len(list(tasks)) == 6
    assert_same(tensors(tasks[-1]), tensors(tasks[5]))


def test_the_smallest_possible_data_set_is_enough():
    data = images(15)
    episode = tensors(sampler(data)[0])
    assert sorted(positions(torch.cat([episode["train"][0], episode["test"][0]]), data)) == list(range(15))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": images(14)}, ValueError, "needs 15, but the dataset has 14"),
        ({"data": images(40), "pool_size": 50}, ValueError, "needs 50"),
        ({"data": DataLoader(images())}, TypeError, "pass its .dataset"),
        ({"data": "photos/"}, TypeError, "ImageFiles"),
        ({"data": ["a.png"] * 50}, TypeError, "ImageFiles"),
        ({"data": [None] * 50}, TypeError, "ToTensor"),
        ({"data": [{"photo": 0}] * 50}, TypeError, "keys"),
        ({"data": [torch.zeros(1, 6, 6 + i % 2) for i in range(20)]}, ValueError, "resizes"),
        ({"data": images() / 0}, ValueError, "NaN or infinity"),
        ({"data": images().movedim(1, -1)}, ValueError, "channels come first"),
        ({"data": torch.ones(50, 1, 6, 6)}, RuntimeError, "no task in 30 attempts.*fewer distinct images"),
        ({"model": classifier(10)}, ValueError, "head of width 10, but ways is 3"),
        ({"model": nn.Flatten()}, ValueError, "no parameters"),
        ({"model": nn.Sequential(nn.Flatten(), nn.LSTM(36, 3))}, TypeError, "returned a tuple"),
        ({"model": classifier}, TypeError, "nn.Module"),
        ({"strategy": DivergentSearch}, TypeError, r"such as DivergentSearch\(\)"),
        ({"ways": 1}, ValueError, "ways"),
        ({"shots": 0}, ValueError, "shots"),
        ({"test_shots": -1}, ValueError, "test_shots"),
        ({"num_tasks": 1.5}, ValueError, "num_tasks"),
        ({"pool_size": 14}, ValueError, "at least 15"),
    ],
)
def test_bad_input_names_its_cause(options, error, message):
    with pytest.raises(error, match=message):
        sampler(**options)[0]


def test_an_embedding_layer_can_be_declared():
    assert len(sampler(model=classifier(10), encoder=True)[0]["train"]) == 6


@pytest.mark.cuda
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("data_device", ["cpu", "cuda"])
def test_on_a_gpu(strategy, data_device):
    tasks = sampler(images().to(data_device), classifier().cuda(), strategy=strategy)
    before = torch.cuda.get_rng_state()
    inputs, targets = tasks.collate(tasks.__getitems__([0, 1]))["train"]
    assert inputs.device.type == targets.device.type == data_device
    assert targets.tolist() == [[0, 0, 1, 1, 2, 2]] * 2
    assert_same(torch.cuda.get_rng_state(), before)


def test_the_manuals_examples_run():
    names = run_page("docs/divergent-search.md")
    assert names["reptile"].state_dict()["steps"] == 4
    assert names["predictions"].shape == (10,)
    assert len(names["views"][0]["test"]) == 32


@pytest.mark.parametrize("last", [torch.nn.Softmax(1), torch.nn.LogSoftmax(1)])
def test_a_wrong_head_is_seen_behind_a_softmax(last):
    with pytest.raises(ValueError, match="width 10, but ways is 5"):
        DivergentTaskSampler(images(), classifier(10).append(last))[0]


def test_a_model_that_holds_tensors_with_a_graph_gives_the_same_task():
    model = classifier(5)
    expected = DivergentTaskSampler(images(), model)[0]["train"][:]
    model.kept = copy.deepcopy(model)(images(4))
    torch.testing.assert_close(DivergentTaskSampler(images(), model)[0]["train"][:], expected)


def test_the_smallest_episode_finds_a_task():
    episode = DivergentTaskSampler(images(), classifier(2), ways=2, shots=1, test_shots=1)[0]
    assert episode["train"][:][1].tolist() == episode["test"][:][1].tolist() == [0, 1]


def test_labels_in_the_place_of_images_are_refused():
    swapped = torch.utils.data.TensorDataset(torch.arange(200), images())
    with pytest.raises(ValueError, match="image before the label"):
        DivergentTaskSampler(swapped, classifier(5))[0]


def test_a_state_of_format_1_still_loads():
    settings = {"ways": 5, "shots": 1, "shots + test_shots": 6, "pool_size": 60, "the number of images": 200}
    stored = {"version": 1, "settings": settings | {"strategy": "RandomLabels"}, "seed": 7, "epoch": 2}
    loaded, expected = (
        DivergentTaskSampler(images(), None, strategy=RandomLabels(), num_tasks=3, seed=seed) for seed in (0, 7)
    )
    loaded.load_state_dict(stored | {"served": torch.tensor([0, 2])})
    expected.set_epoch(2)
    assert loaded.remaining() == [1]
    assert_same(tensors(loaded[1]), tensors(expected[1]))


@pytest.mark.parametrize(
    ("strategy", "shots"),
    [(DivergentSearch(), 1), (DivergentSearch(), None), (DivergentSearch(steps=1, quality=False), 1)],
)
def test_copies_of_an_image_never_land_in_different_classes(strategy, shots):
    distinct = images(60)
    data = torch.cat([distinct, distinct[:20], distinct[:1].expand(40, -1, -1, -1)])
    tasks = DivergentTaskSampler(data, classifier(), ways=3, shots=shots, pool_size=50, strategy=strategy)
    for index in range(5):
        parts = [part[:] for name, part in tasks[index].items() if name != "value"]
        found, labels = map(torch.cat, zip(*parts, strict=True))
        shown = positions(found, distinct)
        assert len(shown) == (18 if shots else 50)
        assert len(set(zip(shown, labels.tolist(), strict=True))) == len(set(shown)) >= 18
