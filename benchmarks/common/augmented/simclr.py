"""SimCLR (Chen et al., 2020), with lightly's projection head and loss, on our network and our views."""

import torch
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from torch import Tensor, nn
from torch.nn.functional import normalize

from common.augmented.scores import few_shot_scores, split_of
from common.augmented.settings import RecipeSettings
from common.harness import Batches, Run
from common.harness.stopwatch import Stopwatch
from common.meta.optimization import CosineAdam, Schedule
from common.networks import as_input, outputs_of
from uniform_prior.tasks import Augmentation, ConvEncoder


def run(run: Run[RecipeSettings]) -> dict[str, float]:
    settings, images = run.settings, split_of(run, "train").images.to(run.device)
    backbone = nn.Sequential(ConvEncoder(channels=images.shape[1]).blocks, nn.ReLU(), nn.Flatten()).to(run.device)
    width = outputs_of(backbone, images[:2]).shape[1]
    model = nn.Sequential(backbone, SimCLRProjectionHead(width, width, 128)).to(run.device)
    optimizer = CosineAdam(model.parameters(), Schedule(steps=settings.steps, lr=settings.lr), weight_decay=0.0)
    batches = Batches(len(images), settings.ways, seed=run.seed, device=run.device)
    augment, criterion, watch = Augmentation.for_photos(), NTXentLoss(settings.temperature), Stopwatch()

    def step(index: int) -> Tensor:
        with watch:
            views = augment(as_input(images[batches[index]]).repeat(2, 1, 1, 1))
            with torch.autocast(run.device.type, torch.bfloat16, enabled=settings.bfloat16):
                projected = model(views.contiguous(memory_format=torch.channels_last)).float()
            loss = criterion(*projected.chunk(2))
            optimizer.step(loss)
        return loss

    run.fit(step, steps=settings.steps, state={"model": model, "watch": watch, **optimizer.state})
    # Centred, as in SimpleShot, since features after a ReLU share a large mean.
    centre = outputs_of(backbone, images).mean(0)
    scores = few_shot_scores(run, lambda scored: normalize(outputs_of(backbone, scored) - centre))
    return scores | {"seconds": watch.seconds}
