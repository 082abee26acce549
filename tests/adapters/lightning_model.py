"""The LightningModule and Trainer of the one-process and two-process tests."""

import lightning
import torch
from torch import nn

from adapters.host_checks import mlp, strong


class Steps:
    """Kept apart from the base class, since Lightning ships under two package names."""

    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.reg = strong(self.net[0])

    def training_step(self, batch):
        points, labels = batch
        return nn.functional.cross_entropy(self.net(points), labels) + self.reg()

    def validation_step(self, batch):
        self.log("validation", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Classifier(Steps, lightning.LightningModule):
    pass


def quiet_trainer(package=lightning, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return package.Trainer(**{"accelerator": "cpu", "max_epochs": 1, "enable_model_summary": False, **quiet, **options})


def loader(data):
    return torch.utils.data.DataLoader(data, batch_size=None)
