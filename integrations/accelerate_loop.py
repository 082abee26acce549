"""Trains under Accelerate with gradient accumulation and a checkpoint. `accelerate launch` runs it on many devices."""

import tempfile

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from uniform_prior.adapters.generic import attach


def quadrants(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    points = torch.randn(count, 2)
    return points, (points.prod(dim=1) > 0).long()


torch.manual_seed(0)
accelerator = Accelerator(gradient_accumulation_steps=2)
model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
loader = DataLoader(TensorDataset(*quadrants(3200)), batch_size=16)

# --8<-- [start:train]
reg = attach(model)  # added
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)  # not reg: it has nothing to wrap
accelerator.register_for_checkpointing(reg)  # added

for points, labels in loader:
    with accelerator.accumulate(model):
        accelerator.backward(nn.functional.cross_entropy(model(points), labels) + reg())  # added: + reg()
        optimizer.step()
        optimizer.zero_grad()
        # --8<-- [end:train]

with tempfile.TemporaryDirectory() as folder:
    accelerator.save_state(folder)  # accelerator.load_state(folder) resumes the regularizer with the rest

points, labels = quadrants(500)
with torch.no_grad():
    accuracy = (model(points.to(accelerator.device)).argmax(dim=1).cpu() == labels).float().mean().item()
accelerator.print(f"accuracy {accuracy:.2f}", reg.stats())
accelerator.end_training()
