"""Each case's encoder, whose output is regularized and scored, and its head with the task's loss."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear, mse_loss, normalize

from common.collapse.cases import Case
from common.networks import Residual, conv_blocks


def encoder_for(case: Case, inputs: Tensor) -> tuple[nn.Module, int]:
    """Also the width of its features."""
    if case.network == "residual":
        return Residual(inputs.shape[1], rectified=bool(inputs.min() >= 0)), inputs.shape[1]
    if case.network == "pooled":  # ends as a ResNet does
        blocks = conv_blocks(inputs.shape[1], (16, 32, case.width), stride=2, ending=[nn.ReLU()])
        return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten()), case.width
    if case.network == "Conv-2":
        strided = (nn.Conv2d(inputs.shape[1], 16, 3, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU())
        return nn.Sequential(*strided, nn.Flatten(), nn.Linear(512, case.width), nn.ReLU()), case.width
    if case.network == "LeNet":
        convolutions = (nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU(), nn.Conv2d(10, 25, 5), nn.MaxPool2d(2))
        return nn.Sequential(*convolutions, nn.ReLU(), nn.Flatten(), nn.Linear(400, case.width), nn.ReLU()), case.width
    hidden = (nn.Flatten(), nn.Linear(inputs[0].numel(), 128), nn.ReLU())
    return nn.Sequential(*hidden, nn.Linear(128, case.width), nn.ReLU()), case.width


class Head(nn.Linear):
    def __init__(self, case: Case, width: int, label_smoothing: float) -> None:
        super().__init__(width, case.labels)
        self.kind, self.label_smoothing = case.loss, label_smoothing

    def forward(self, features: Tensor) -> Tensor:
        if self.kind == "cosine softmax":
            return 20 * linear(normalize(features), normalize(self.weight))
        return super().forward(features)

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        if self.kind == "multi-similarity":
            return multi_similarity(features, labels)
        if self.kind == "squared error":
            return mse_loss(self(features)[:, 0], labels)
        return cross_entropy(self(features), labels, label_smoothing=self.label_smoothing)


def multi_similarity(features: Tensor, labels: Tensor) -> Tensor:
    """pytorch-metric-learning's `MultiSimilarityLoss(2, 40, 0.5)`, whose bookkeeping takes longer than these steps."""
    gaps, same = normalize(features) @ normalize(features).T - 0.5, labels[:, None] == labels
    positives = same & ~torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    pull, push = ((-2 * gaps).exp() * positives).sum(1).log1p(), ((40 * gaps).exp() * ~same).sum(1).log1p()
    return (pull / 2 + push / 40).mean()
