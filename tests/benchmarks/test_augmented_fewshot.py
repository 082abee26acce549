import pytest
import torch
from torch import nn

import augmented_fewshot
import small_data
from benchmark_runs import dry_run, first_weights, smoke
from common.augmented.cells import CONTROLS, MINI_IMAGENET, OMNIGLOT, OURS, PEERS
from common.augmented.contrastive import signed_conv4
from common.augmented.settings import Settings
from common.nearest_mean import nearest_mean_accuracy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_data.write(tmp_path_factory.mktemp("data"), "omniglot", "mini_imagenet", "usps")


def test_variants_start_alike_and_each_changes_training(folder, tmp_path):
    with first_weights() as started:
        results = smoke(augmented_fewshot.BENCHMARK, folder, tmp_path, "--only", "ways", "mini-ImageNet:")
    for cell, (_, variants) in augmented_fewshot.CELLS.items():
        curves = [row.records[0]["stages"]["train"]["curves"]["loss"] for row in results.rows if row.cell == cell]
        assert len(set(map(str, curves))) == len(variants)
        first, *others = (started[cell][name] for name in variants if name != augmented_fewshot.UMTRA)
        assert set(others) == {first}


def test_train_encoder_runs_beside_its_controls_and_peers(folder, tmp_path):
    chosen = ["standard split: train", "equal time", "USPS, held out: train", "Omniglot's validation"]
    results = smoke(augmented_fewshot.BENCHMARK, folder, tmp_path, "--only", *chosen)
    ours = results.row(OMNIGLOT, OURS).records[0]["metrics"]
    assert min(ours["20-way 5-shot"], ours["5-shot"], ours["5-shot, no Uniformizer"]) > 50
    assert {row.variant for row in results.rows if row.cell == MINI_IMAGENET} == {*CONTROLS, OURS, *PEERS}
    assert results.row(MINI_IMAGENET, "SimCLR").baseline == OURS
    assert results.row("USPS, held out", OURS).baseline == "raw pixels"
    assert not list(tmp_path.rglob("*.pt"))


def test_the_encoder_has_four_convolutions_and_signed_features():
    encoder = signed_conv4(1, Settings(dataset="", side=28))
    assert [layer.weight.shape[0] for layer in encoder if isinstance(layer, nn.Conv2d)] == [64] * 4
    assert sum(isinstance(layer, nn.ReLU) for layer in encoder) == 3
    assert encoder(torch.rand(4, 1, 28, 28)).min() < 0


def test_nearest_mean_accuracy_on_known_features():
    labels = torch.arange(10).repeat(20)[:-3]
    assert nearest_mean_accuracy(torch.eye(10)[labels], labels, shots=5, tasks=250, seed=0) == 100
    # Chance, which it would exceed if a query were also a support image.
    assert nearest_mean_accuracy(torch.eye(len(labels)), labels, shots=1, tasks=250, seed=0) == pytest.approx(20)


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["cpu", "paper"])
def test_every_configuration_takes_a_step(folder, scale):
    cells = {row.cell for row in dry_run(augmented_fewshot.BENCHMARK, folder, scale=scale).rows}
    assert cells >= {*augmented_fewshot.CELLS, OMNIGLOT, MINI_IMAGENET, "USPS, held out"}
