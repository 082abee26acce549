import pytest
import torch

import divergent_long
import small_data
from benchmark_runs import first_weights, smoke
from common.divergent.watching import likeness, stability


def test_variants_start_alike_learn_differently_and_are_timed(tmp_path):
    with first_weights() as started:
        data = small_data.write(tmp_path / "data", "omniglot")
        results = smoke(divergent_long.BENCHMARK, data, tmp_path / "out", "--only", "Omniglot")
    weights = started["Omniglot, transductive"]
    assert len(set(weights.values())) == 1
    curves = [row.records[0]["stages"]["train"]["curves"] for row in results.rows if row.curves("loss")]
    assert len({str(curve["loss"]) for curve in curves}) == len(weights) + 2 == 7  # two learn prototypes
    assert all(curve["seconds"][0][1] == 0 < curve["seconds"][-1][1] for curve in curves)
    untrained = results.row("Omniglot, transductive", "random initialization")
    zero_head = results.row("Omniglot, transductive", "zero head, untrained")
    assert zero_head.values("rank") == untrained.values("rank") != results.rows[0].values("rank")


def test_the_ablations_differ_from_each_other_and_never_score_a_test_class(tmp_path):
    data, flags = small_data.write(tmp_path / "data", "omniglot"), ("--validate", "--only", ": no ")
    results = smoke(divergent_long.BENCHMARK, data, tmp_path / "out", *flags)
    records = [row.records[0] for row in results.rows]
    assert {record["settings"]["splits"] for record in records} == {"validate"}
    assert len({str(record["stages"]["train"]["curves"]["loss"]) for record in records}) == 4


def test_likeness_is_that_of_the_classes_directions():
    labels, classes = torch.arange(5).repeat(2, 1), torch.eye(10).view(2, 5, 10)
    assert likeness(classes, labels) == 0
    assert likeness(classes[[0, 0]], labels) == pytest.approx((5 + 20 / 16) / 25)


def test_features_that_ignore_position_are_stable_and_pixels_of_noise_are_not():
    noise = torch.randn(200, 4, 8, 8)
    assert stability(lambda images: images.mean((2, 3)), noise) == pytest.approx(1)
    assert stability(torch.nn.Flatten(), noise) == pytest.approx(0, abs=0.02)
