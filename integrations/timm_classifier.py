"""Trains a timm ResNet, with gradient checkpointing, to tell the direction of noisy stripes."""

import timm
import torch
from torch.nn.functional import cross_entropy

from uniform_prior.adapters.timm import attach


def stripes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(2, (count,))
    upright = torch.randn(count, 3, 1, 32).expand(-1, -1, 32, -1)
    images = torch.where(labels.view(-1, 1, 1, 1) == 0, upright, upright.transpose(2, 3))
    return images + 0.5 * torch.randn(count, 3, 32, 32), labels


torch.manual_seed(0)
model = timm.create_model("test_resnet", num_classes=2)  # a tiny ResNet; any other name works
model.set_grad_checkpointing()  # type: ignore[operator]
reg = attach(model, weight=0.1)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for _ in range(40):
    images, labels = stripes(16)
    loss = cross_entropy(model(images), labels) + reg()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

images, labels = stripes(200)
with torch.no_grad():
    accuracy = (model.eval()(images).argmax(dim=1) == labels).float().mean().item()
print(f"accuracy {accuracy:.2f}", reg.stats())
