"""Trains a LightningModule with the regularizer, then resumes it from its checkpoint."""

import tempfile
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from uniform_prior import UniformityRegularizer
from uniform_prior.adapters.lightning import UniformityMonitor


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(2, 32), nn.ReLU())
        self.head = nn.Linear(32, 2)
        self.reg = UniformityRegularizer(self.backbone)  # added

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return self.head(self.backbone(points))

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        points, labels = batch
        return nn.functional.cross_entropy(self(points), labels) + self.reg()  # added: + self.reg()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2e-2)


def quadrants(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    points = torch.randn(count, 2)
    return points, (points.prod(dim=1) > 0).long()


torch.manual_seed(0)
loader = DataLoader(TensorDataset(*quadrants(640)), batch_size=32, shuffle=True)
with tempfile.TemporaryDirectory() as folder:
    checkpoint = Path(folder, "halfway.ckpt")
    trainer = lightning.Trainer(max_epochs=2, callbacks=[UniformityMonitor()], devices=1, default_root_dir=folder)
    trainer.fit(Classifier(), loader)
    trainer.save_checkpoint(checkpoint)

    model = Classifier()
    trainer = lightning.Trainer(max_epochs=4, callbacks=[UniformityMonitor()], devices=1, default_root_dir=folder)
    trainer.fit(model, loader, ckpt_path=checkpoint)

points, labels = quadrants(500)
with torch.no_grad():
    accuracy = (model(points).argmax(dim=1) == labels).float().mean().item()
print(f"accuracy {accuracy:.2f}", model.reg.stats())
