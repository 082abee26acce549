"""Trains a timm ResNet, with gradient checkpointing, to tell the direction of noisy stripes, and resumes it."""

import tempfile

import timm
import torch
from timm.models import resume_checkpoint
from timm.optim import create_optimizer_v2
from timm.utils import CheckpointSaver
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
loader = [stripes(16) for _ in range(40)]

optimizer = create_optimizer_v2(model, "adamw", lr=3e-3)
reg = attach(model, optimizer=optimizer)  # added; optimizer= is only for checkpoints

for images, labels in loader:
    loss = cross_entropy(model(images), labels) + reg()  # added: + reg()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

with tempfile.TemporaryDirectory() as folder:
    CheckpointSaver(model, optimizer, checkpoint_dir=folder).save_checkpoint(epoch=0)

    resumed = timm.create_model("test_resnet", num_classes=2)
    resumed_optimizer = create_optimizer_v2(resumed, "adamw", lr=3e-3)
    resumed_reg = attach(resumed, optimizer=resumed_optimizer)  # before the checkpoint is loaded
    resume_checkpoint(resumed, f"{folder}/last.pth.tar", resumed_optimizer)

images, labels = stripes(200)
with torch.no_grad():
    accuracy = (resumed.eval()(images).argmax(dim=1) == labels).float().mean().item()
print(f"accuracy {accuracy:.2f}", reg.stats())
