import pytest
import torch

import augmented_fewshot
import small_data
from benchmark_runs import dry_run, smoke
from common.nearest_mean import nearest_mean_accuracy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_data.write(tmp_path_factory.mktemp("data"), "omniglot", "mini_imagenet")


def test_variants_start_alike_and_each_changes_training(folder, tmp_path):
    results = smoke(augmented_fewshot.BENCHMARK, folder, tmp_path)
    for cell in augmented_fewshot.CELLS:
        curves = [row.records[0]["stages"]["train"]["curves"] for row in results.rows if row.cell == cell]
        assert len({curve["validation"][0][1] for curve in curves}) == 1
        assert len({str(curve["loss"]) for curve in curves}) == len(augmented_fewshot.VARIANTS)


def test_nearest_mean_accuracy_on_known_features():
    labels = torch.arange(10).repeat(20)[:-3]
    assert nearest_mean_accuracy(torch.eye(10)[labels], labels, shots=5, tasks=250, seed=0) == 100
    # Chance, which it would exceed if a query were also a support image.
    assert nearest_mean_accuracy(torch.eye(len(labels)), labels, shots=1, tasks=250, seed=0) == pytest.approx(20)


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["cpu", "paper"])
def test_every_configuration_takes_a_step(folder, scale):
    assert len(dry_run(augmented_fewshot.BENCHMARK, folder, scale=scale).rows) == 2 * len(augmented_fewshot.VARIANTS)
