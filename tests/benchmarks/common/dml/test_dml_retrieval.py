import math

import pytest
import torch
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN

from common.dml import scores
from common.speed.timing import Bench

SCORES = {"precision_at_1": scores.recall_at_1, "mean_average_precision_at_r": scores.map_at_r}


@pytest.mark.parametrize("block", [1, 700, 10**6])
@pytest.mark.parametrize("name", SCORES)
def test_blocks_of_any_size_give_the_score_of_pytorch_metric_learning(name, block, monkeypatch):
    monkeypatch.setattr(scores, "_BLOCK", block)
    labels = torch.cat([3 * torch.randint(9, (88,)), torch.tensor([1, 2])])  # uneven classes, and two of one image
    embeddings = torch.randn(25, 6)[labels] + torch.randn(90, 6)
    knn = CustomKNN(CosineSimilarity())
    calculator = AccuracyCalculator(include=(name,), k="max_bin_count", knn_func=knn, device=torch.device("cpu"))
    expected = 100 * calculator.get_accuracy(embeddings, labels)[name]
    assert 10 < expected < 90
    assert SCORES[name](embeddings, labels) == pytest.approx(expected)


@pytest.mark.parametrize("score", SCORES.values())
def test_without_classmates_there_is_no_score(score):
    assert math.isnan(score(torch.randn(5, 3), torch.arange(5)))


@pytest.mark.parametrize("score", SCORES.values())
def test_memory_stays_near_one_block(score, monkeypatch):
    monkeypatch.setattr(scores, "_BLOCK", 2**18)
    embeddings, labels = torch.randn(2000, 4), torch.arange(2000) // 5
    assert 4 * 2**17 < Bench(torch.device("cpu")).peak_bytes(lambda: score(embeddings, labels)) < 1.5 * 4 * 2**18
