import pytest
import torch

from allocations import largest_tensor
from uniform_prior import NearestMean
from uniform_prior.evaluation import few_shot, few_shot_accuracy


@pytest.fixture
def points():
    labels = torch.cat([torch.arange(160) % 8, torch.randint(3, (40,))])
    return torch.randn(8, 6)[labels] + torch.randn(200, 6), 7 * labels - 20


def tasks_of(labels, ways, each, count, seed=0):
    return torch.cat(
        list(few_shot_accuracy._draw_tasks(labels, ways, each, count, torch.Generator().manual_seed(seed)))
    )


@pytest.mark.parametrize("shots", [1, 5])
def test_it_is_nearest_mean_on_each_task(shots, points):
    features, labels = points
    scores = []
    for task in tasks_of(labels, 4, shots + 3, 30):
        support, queries = task[:, :shots].flatten(), task[:, shots:].flatten()
        predicted = NearestMean().fit(features[support], labels[support]).predict(features[queries])
        scores.append((predicted == labels[queries]).double().mean())
    mean, half = torch.stack(scores).mean().item(), 1.96 * torch.stack(scores).std().item() / 30**0.5
    found = few_shot(features, labels, ways=4, shots=shots, queries=3, tasks=30)
    assert 0.4 < mean < 0.95
    assert (found["accuracy"], *found["interval"]) == pytest.approx((mean, mean - half, mean + half), abs=1e-5)


@pytest.mark.parametrize("largest", [1000, 22])
def test_tasks_hold_distinct_classes_and_rows(largest, points, monkeypatch):
    monkeypatch.setattr(few_shot_accuracy, "_ROWS_A_CLASS", largest)
    labels = points[1]
    tasks = tasks_of(labels, 5, 16, 450)
    assert tasks.shape == (450, 5, 16)
    assert (labels[tasks] == labels[tasks[:, :, :1]]).all()
    assert all(len(task.unique()) == 80 and len(labels[task].unique()) == 5 for task in tasks)
    assert len(tasks.unique()) == labels.unique(return_counts=True)[1].clamp(max=largest).sum()


def test_a_seed_fixes_the_tasks_so_that_features_compare_in_pairs(points):
    features, labels = points
    worse, before = features + 0.3 * torch.randn_like(features), torch.get_rng_state()
    paired, alone = few_shot(features, labels, tasks=300, baseline=worse), few_shot(worse, labels, tasks=300)
    assert torch.equal(torch.get_rng_state(), before)
    assert paired["gain"] == pytest.approx(paired["accuracy"] - alone["accuracy"])
    low, high = paired["gain_interval"]
    assert 0 < low < high < low + alone["interval"][1] - alone["interval"][0]
    assert few_shot(worse.numpy(), labels.tolist(), tasks=300) == alone != few_shot(worse, labels, tasks=300, seed=1)


def test_an_offset_and_autocast_do_not_matter(points):
    features, labels = points
    with torch.autocast("cpu", torch.bfloat16):
        moved = few_shot(features + 1000, labels, tasks=100)["accuracy"]
    assert moved == pytest.approx(few_shot(features, labels, tasks=100)["accuracy"], abs=1e-3)


def test_features_without_information_score_chance(points):
    assert few_shot(torch.ones(200, 3), points[1], tasks=1) == {"accuracy": pytest.approx(0.2), "interval": (0, 1)}


def test_means_that_tie_share_the_query_in_every_task():
    labels = torch.arange(60) % 3
    features = torch.eye(2)[labels.clamp(max=1)]  # two of the three classes are alike
    assert few_shot(features, labels, ways=3, tasks=7)["interval"] == pytest.approx((2 / 3, 2 / 3))


@pytest.mark.parametrize("unit", [2.0**-90, 2.0**90])
def test_the_units_do_not_matter(unit, points):
    assert few_shot(unit * points[0], points[1], tasks=50) == few_shot(*points, tasks=50)


def test_tasks_of_many_ways_go_in_blocks_that_change_nothing(monkeypatch):
    features, labels = torch.randn(1200, 4), torch.arange(1200) % 300

    def score():
        return few_shot(features, labels, ways=300, queries=3, tasks=2)["accuracy"]

    expected = score()
    monkeypatch.setattr(few_shot_accuracy, "_ELEMENTS_AT_ONCE", 2**13)
    assert score() == expected
    assert largest_tensor(score) <= 2**13


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ways": 9}, "needs 9 classes, but the labels name 8"),
        ({"shots": 6}, "5 of the 8 classes have fewer, and class 1 has 20. Pass queries=14"),
        ({"shots": 20}, "Leave out the small classes"),
        ({"ways": 1}, "at least 2"),
        ({"tasks": 0}, "tasks must be"),
        ({"seed": None}, "seed must be"),
        ({"baseline": torch.ones(3, 3)}, "same inputs"),
        ({"baseline": torch.full((200, 3), torch.inf)}, "Sample 0 of baseline"),
    ],
)
def test_bad_input_is_named(change, message, points):
    with pytest.raises(ValueError, match=message):
        few_shot(*points, **change)
