from itertools import permutations

import pytest
import torch
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from torch.nn.functional import normalize

from allocations import largest_tensor
from common.speed.timing import Bench
from uniform_prior.evaluation import retrieval, retrieval_scores

THEIR_NAMES = {"recall@1": "precision_at_1", "map@r": "mean_average_precision_at_r", "r_precision": "r_precision"}


@pytest.fixture
def points():
    labels = torch.cat([3 * torch.randint(9, (88,)), torch.tensor([1, 2])])  # uneven classes, and two of one row
    return torch.randn(25, 6)[labels] + torch.randn(90, 6), labels


@pytest.mark.parametrize("block", [1, 700, 10**6])
@pytest.mark.parametrize("separate", [False, True])
def test_blocks_of_any_size_give_the_scores_of_pytorch_metric_learning(separate, block, points, monkeypatch):
    monkeypatch.setattr(retrieval_scores, "_BLOCK", block)
    features, labels = points
    sets = (features[60:], labels[60:], features[:60], labels[:60]) if separate else points
    knn, cpu = CustomKNN(CosineSimilarity()), torch.device("cpu")
    theirs = AccuracyCalculator(include=tuple(THEIR_NAMES.values()), knn_func=knn, device=cpu).get_accuracy(*sets)
    ours = retrieval(*sets[:2], **dict(zip(("gallery", "gallery_labels"), sets[2:], strict=False)))
    assert all(0.1 < value < 0.9 for value in theirs.values())
    assert {name: ours[name] for name in THEIR_NAMES} == pytest.approx({a: theirs[b] for a, b in THEIR_NAMES.items()})


def test_recall_at_k_follows_its_definition_also_past_the_last_row(points):
    features, labels = (part[:88] for part in points)
    order = (normalize(features) @ normalize(features).T).fill_diagonal_(-2).argsort(descending=True)[:, :-1]
    hits = labels[order] == labels[:, None]
    found = retrieval(features, labels, k=[2, 4, 4, 500])
    assert list(found) == ["recall@2", "recall@4", "recall@500", "r_precision", "map@r"]
    assert [found[f"recall@{k}"] for k in (2, 4, 500)] == pytest.approx(
        [hits[:, :k].any(1).double().mean().item() for k in (2, 4, 500)]
    )


def test_units_types_class_ids_and_autocast_do_not_matter(points):
    features, labels = points[0].half().float(), points[1]
    expected = retrieval(features, labels)
    assert retrieval(features.half(), labels.tolist()) == expected
    assert retrieval(features.double().numpy(), (labels * -(10**12)).numpy()) == expected
    assert retrieval(features * 2.0**100, labels) == retrieval(features * 2.0**-100, labels) == expected
    with torch.autocast("cpu", torch.bfloat16):
        assert retrieval(features.requires_grad_(), labels[:, None]) == expected


@pytest.mark.parametrize("k", [1, (1, 5), (1, 100)])
@pytest.mark.parametrize("row", [torch.zeros(300), torch.arange(300.0).cos()], ids=["zeros", "one direction"])
def test_where_all_rows_tie_the_scores_are_those_of_chance_in_any_order(row, k):
    for labels in (torch.arange(100) < 10, torch.arange(100) >= 90):
        found = retrieval(torch.randn(3, 300), [True] * 3, gallery=row.expand(100, -1), gallery_labels=labels, k=k)
        assert (found["recall@1"], found["r_precision"]) == pytest.approx((0.1, 0.1))
    assert retrieval(row.expand(100, -1), torch.arange(100) // 10, k=k)["recall@1"] == pytest.approx(9 / 99)


@pytest.mark.parametrize("k", [(1,), (2, 4), (6,)])
def test_tied_scores_are_the_mean_over_every_order(k):
    angles, labels = torch.tensor([0.1, 0.1, 0.5, 0.5, 0.5, 0.9]), torch.tensor([0, 1, 1, 0, 1, 0])
    orders = torch.tensor(list(permutations(range(6))))
    hits = labels[orders.gather(1, angles[orders].argsort(stable=True))].double()
    expected = {f"recall@{depth}": hits[:, :depth].amax(1).mean().item() for depth in k}
    expected["r_precision"] = hits[:, :3].mean().item()
    expected["map@r"] = (hits * hits.cumsum(1) / torch.arange(1, 7))[:, :3].mean().item()
    gallery = torch.stack([angles.cos(), angles.sin()], 1)
    assert retrieval(torch.eye(2)[:1], [1], gallery=gallery, gallery_labels=labels, k=k) == pytest.approx(expected)


def test_binary_codes_and_copies_score_alike_in_any_order():
    labels, order = torch.arange(301) % 7, torch.randperm(301)
    for features in (torch.randn(301, 12).sign() / 12**0.5, torch.randn(20, 77)[torch.randint(20, (301,))]):
        assert retrieval(features[order], labels[order]) == pytest.approx(retrieval(features, labels))


def test_a_gallery_is_never_copied_whole():
    gallery, labels = torch.randn(20_000, 128).half(), torch.arange(20_000)
    assert largest_tensor(lambda: retrieval(gallery[:9], labels[:9], gallery=gallery, gallery_labels=labels)) <= 2**20


def test_memory_stays_near_one_block(monkeypatch):
    monkeypatch.setattr(retrieval_scores, "_BLOCK", 2**18)
    features, labels = torch.randn(2000, 4), torch.arange(2000) // 5
    assert 4 * 2**17 < Bench(torch.device("cpu")).peak_bytes(lambda: retrieval(features, labels)) < 1.5 * 4 * 2**18


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.arange(6)}, "No query has another sample"),
        ({"labels": torch.zeros(5)}, "5 labels for 6 samples"),
        ({"gallery": torch.ones(2, 3), "gallery_labels": ["0", "1"]}, "of the same type"),
        ({"labels": None}, "are None"),
        ({"labels": torch.rand(6)}, "fractions"),
        ({"labels": torch.eye(6)}, "argmax"),
        ({"features": torch.arange(6)}, "look like labels"),
        ({"features": torch.ones(6, 3).index_fill(0, torch.tensor(4), torch.nan)}, "Sample 4 of features holds NaN"),
        ({"features": torch.ones(6, 3, 2)}, "samples, width"),
        ({"features": (torch.ones(6, 3), None)}, "unpack what embed returns"),
        ({"gallery": torch.ones(6, 3)}, "belong together"),
        ({"gallery": torch.ones(2, 4), "gallery_labels": [0, 1]}, "width 3, and the gallery 4"),
        ({"gallery": torch.ones(0, 3), "gallery_labels": []}, "No query has another sample"),
        ({"k": 0}, "positive integer"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        retrieval(**{"features": torch.randn(6, 3), "labels": torch.arange(6) // 2} | change)
