import math
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, normalize, pad

from common.dml import scores
from common.dml.backbones import build_backbone, cut_off_early_stages, random_weights
from common.dml.inputs import CachedViews, ClassBatches, Crops, draws_of, frozen_views
from common.dml.objectives import OBJECTIVES
from common.dml.small_maps import SmallMapConv, speed_up_small_maps
from common.dml.table import SMOKE
from common.dml.training import rate_factor

CPU = torch.device("cpu")


@pytest.fixture
def points():
    labels = torch.arange(30) % 5
    return torch.randn(5, 8)[labels] + torch.randn(30, 8), labels


def test_recall_leaves_out_the_query(points):
    embeddings, labels = points
    similarity = (normalize(embeddings) @ normalize(embeddings).T).fill_diagonal_(-2)
    expected = 100 * (labels[similarity.argmax(dim=1)] == labels).float().mean().item()
    assert 20 < expected < 100
    assert scores.recall_at_1(embeddings, labels) == pytest.approx(expected)


def test_nmi_of_perfect_and_of_unrelated_clusters():
    labels = torch.arange(32) % 4
    assert scores.nmi(torch.eye(4)[labels] * (1 + 9 * torch.rand(32, 1)), labels) == pytest.approx(100)
    assert scores.nmi(torch.eye(4)[torch.arange(32) // 8], labels) == pytest.approx(0, abs=1e-6)


def test_a_diverged_model_scores_nan(points):
    features, labels = points
    features[3, 0] = math.nan
    values = [score(features, labels) for score in (scores.recall_at_1, scores.map_at_r, scores.nmi)]
    assert all(map(math.isnan, values))


@pytest.mark.parametrize("name", OBJECTIVES)
def test_each_loss_follows_its_equation(name, points):
    embeddings, labels = normalize(points[0]), points[1]
    objective = OBJECTIVES[name](5, 8)
    torch.manual_seed(1)
    actual = objective(3 * embeddings, labels)
    torch.manual_seed(1)
    if name == "normalised softmax":
        expected = cross_entropy(embeddings @ normalize(objective.loss.W, dim=0) / 0.05, labels)
    elif name == "multi-similarity":
        terms = []
        for anchor, similarity in enumerate(embeddings @ embeddings.T):
            same, other = (
                similarity[(labels == labels[anchor]) & (torch.arange(30) != anchor)],
                similarity[labels != labels[anchor]],
            )
            same, other = same[same - 0.1 < other.max()], other[other + 0.1 > same.min()]
            if len(same):
                terms.append(
                    (-2 * (same - 0.5)).exp().sum().log1p() / 2 + (40 * (other - 0.5)).exp().sum().log1p() / 40
                )
        expected = torch.stack(terms).mean()
    else:
        anchors, positives, negatives = (embeddings[rows] for rows in objective.miner(3 * embeddings, labels))
        near, far = (anchors - positives).norm(dim=1), (anchors - negatives).norm(dim=1)
        triplets = [max(a - 1.2 + 0.2, 0) + max(1.2 - b + 0.2, 0) for a, b in zip(near, far, strict=True)]
        active = [loss for loss in triplets if loss > 0]
        assert ((near > 1.0) & (far < 1.4)).any()  # or dividing by active pairs would give the same
        expected = sum(active) / len(active) if name == "margin" else near.mean() + (1 - far).relu().mean()
    torch.testing.assert_close(actual, expected)
    assert bool(objective.lr) == bool(list(objective.parameters()))


def test_batches_hold_two_images_a_class_and_depend_on_seed_and_step_alone():
    labels = torch.tensor([0, 1, 1, 2, 2, 2, 3, 3, 4, 4])
    batches, drawn = ClassBatches(labels, 4, 6), {}
    for key in [(0, 0), (0, 1), (1, 0), (0, 0)]:
        torch.rand(3)
        before = torch.get_rng_state()
        with draws_of(*key):
            rows = batches.draw()
        assert torch.equal(torch.get_rng_state(), before)
        assert drawn.setdefault(key, rows.tolist()) == rows.tolist()
        assert labels[rows].unique(return_counts=True)[1].tolist() == [2, 2, 2]
        assert len(rows.unique()) == 6 - (0 in rows)
        assert labels[rows].max() < 4
    assert len({tuple(rows) for rows in drawn.values()}) == 3


@pytest.mark.parametrize("device", [CPU, pytest.param(torch.device("cuda"), marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("name", "last", "side"), [("resnet18", "layer4", 32), ("inception_v3", "Mixed_7c", 76)])
def test_cached_stages_give_the_whole_models_output(device, name, last, side):
    settings = replace(SMOKE, backbone=name, size=(side, side))
    model = build_backbone(random_weights(name), settings.size, settings.embedding).to(device)
    with torch.no_grad():  # or an untrained Inception's features would overflow half precision
        for _ in range(3):
            model.train()(torch.randn(4, 3, side, side, device=device))
    model.eval()
    images, rows = torch.randint(256, (6, 3, side + 4, side + 4), dtype=torch.uint8), torch.tensor([4, 0, 2])
    crops = Crops(images, settings, model.pretrained_cfg, device)
    expected = model(crops.for_evaluation(rows))
    cached = CachedViews(frozen_views(cut_off_early_stages(model), crops, images=6, views=3), device)
    assert (model(cached.for_evaluation(rows)) - expected).norm() < 1e-2 * expected.norm()
    assert len(cached.for_training(torch.zeros(40, dtype=torch.long)).unique(dim=0)) == 3
    assert {name.partition(".")[0] for name, _ in model.named_parameters()} == {last, "fc"}


def test_schedules():
    assert [rate_factor("step", share) for share in (0, 0.3, 0.4, 0.99)] == pytest.approx([1, 1, 0.3, 0.09])
    assert [rate_factor("cosine", share) for share in (0, 0.5, 1)] == pytest.approx([1, 0.5, 0])
    assert rate_factor("none", 0.9) == 1


@pytest.mark.parametrize("width", [8, 128, 512])
def test_one_close_negative_pair_costs_no_other_anchor_its_triplet(width):
    embeddings, labels = torch.randn(32, width), torch.arange(16).repeat_interleave(2)
    embeddings[2] = embeddings[0] + 0.01
    anchors, positives, negatives = OBJECTIVES["margin"](16, width).miner(embeddings, labels)
    assert anchors.tolist() == list(range(32))
    assert positives.tolist() == [row ^ 1 for row in range(32)]
    assert (labels[negatives] != labels).all()


def test_negatives_are_drawn_against_the_density_of_their_distance():
    width, distances = 5, [0.1, 0.5, 1.0, 1.4, 1.95]
    angles = torch.cat([torch.zeros(100), 2 * (torch.tensor(distances) / 2).asin().repeat(2)])
    embeddings = pad(torch.stack([angles.cos(), angles.sin()], 1), (0, width - 2))
    labels = torch.cat([torch.zeros(100, dtype=torch.long), torch.arange(1, 6).repeat(2)])
    miner = OBJECTIVES["contrastive"](6, width).miner
    drawn = torch.cat([labels[miner(embeddings, labels)[2]][:100] for _ in range(200)])
    weights = torch.zeros(6)
    for label, distance in enumerate(distances, 1):
        distance = max(distance, 0.5)
        weights[label] = 1 / (distance ** (width - 2) * (1 - distance**2 / 4) ** ((width - 3) / 2))
    torch.testing.assert_close(drawn.bincount() / len(drawn), weights / weights.sum(), atol=0.012, rtol=0)


def test_opposite_embeddings_give_a_finite_loss():
    embeddings = torch.tensor([[1.0], [1.0], [-1.0], [-1.0]]).expand(4, 8)
    assert OBJECTIVES["margin"](2, 8)(embeddings, torch.tensor([0, 0, 1, 1])) == 0


@pytest.mark.parametrize("size", [(1, 1), (2, 5), (3, 4), (4, 4), (5, 4)])
def test_small_maps_get_the_values_and_gradients_of_plain_convolution(size):
    layers = [torch.nn.Conv2d(3, 5, 3, padding=1, bias=False), torch.nn.Conv2d(5, 2, 3, 2, padding=1, bias=False)]
    plain, fast = (torch.nn.Sequential(*layers).double() for _ in range(2))
    speed_up_small_maps(fast, height=size[0])
    assert [isinstance(layer, SmallMapConv) for layer in fast] == [size[0] <= 4, False]
    maps = torch.randn(6, 3, *size, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(fast(maps), plain(maps))
    (ours, of_weight), expected = (
        torch.autograd.grad(block(maps).square().sum(), (maps, block[0].weight)) for block in (fast, plain)
    )
    torch.testing.assert_close((ours, of_weight.permute(3, 2, 0, 1) if size[0] <= 4 else of_weight), expected)
