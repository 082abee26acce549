"""The sampler under Lightning, which never calls a data set's `set_epoch`."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from adapters.lightning_model import quiet_trainer
from support import ROOT, code_blocks
from task_support import assert_same, classifier, images
from uniform_prior.tasks import AugmentedViews, DivergentTaskSampler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning")


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net, self.seen = classifier(), []

    def training_step(self, batch):
        inputs, targets = batch["train"]
        self.seen += inputs
        return torch.nn.functional.cross_entropy(self.net(inputs.flatten(0, 1)), targets.flatten())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(confusers, workers, checkpoint=None, **options):
    manual = {}
    exec(code_blocks(ROOT / "docs/integrations/lightning.md", "python")[-1], manual)
    model = Learner()
    tasks = DivergentTaskSampler(images(), model.net, ways=3, num_tasks=6, strategy=AugmentedViews(confusers=confusers))
    data = manual["Episodes"](tasks)
    if workers:
        data.train_dataloader = lambda: DataLoader(tasks, batch_size=2, collate_fn=tasks.collate, **workers)
    quiet_trainer(max_epochs=3, **options).fit(model, data, ckpt_path=checkpoint)
    return model


@pytest.mark.parametrize(
    ("confusers", "workers", "batches"),
    [(1, {}, 1.0), (0, {"num_workers": 2}, 2), (0, {"num_workers": 2, "persistent_workers": True}, 1.0)],
    ids=["live model", "workers, cut short", "persistent workers"],
)
def test_each_epoch_brings_new_episodes_and_a_resumed_run_equals_an_unbroken_one(confusers, workers, batches, tmp_path):
    saving = {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)]}
    unbroken = fit(confusers, workers, limit_train_batches=batches, **saving)
    assert len(torch.stack(unbroken.seen).unique(dim=0)) == len(unbroken.seen) >= 12
    resumed = fit(confusers, workers, tmp_path / "epoch=0.ckpt", limit_train_batches=batches)
    assert_same(resumed.seen, unbroken.seen[len(unbroken.seen) // 3 :])
    assert_same(resumed.state_dict(), unbroken.state_dict())
