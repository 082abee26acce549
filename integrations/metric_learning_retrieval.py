"""Learns an embedding with pytorch-metric-learning, regularizing the backbone's features, where the paper does."""

import torch
from pytorch_metric_learning import losses, miners
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from torch import nn

from uniform_prior import UniformityRegularizer
from uniform_prior.adapters.metric_learning import RegularizedLoss


def new_classes(count: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points whose first 8 coordinates tell their class, and whose other 24 are noise."""
    labels = torch.arange(count).repeat_interleave(size)
    signal = torch.randn(count, 8)[labels] + 0.2 * torch.randn(len(labels), 8)
    return torch.cat([signal, 1.5 * torch.randn(len(labels), 24)], dim=1), labels


torch.manual_seed(0)
backbone = nn.Sequential(nn.Linear(32, 64), nn.ReLU())
model = nn.Sequential(backbone, nn.Linear(64, 16))
miner = miners.MultiSimilarityMiner()
reg = UniformityRegularizer(backbone)  # added
criterion = RegularizedLoss(losses.MultiSimilarityLoss(), reg)  # wraps your loss
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

for _ in range(150):
    points, labels = new_classes(16, 4)
    embeddings = model(points)
    loss = criterion(embeddings, labels, miner(embeddings, labels))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

points, labels = new_classes(20, 10)
calculator = AccuracyCalculator(include=("precision_at_1",), k=1, knn_func=CustomKNN(CosineSimilarity()))
with torch.no_grad():
    recall = calculator.get_accuracy(model(points), labels)["precision_at_1"]
print(f"Recall@1 on unseen classes {recall:.2f}", reg.stats())
