"""The classifier of each source domain, and its features of every domain. All methods and seeds share them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

from common import digits
from common.dml.backbones import build_backbone, cut_off_early_stages
from common.harness import Batches, Run
from common.shift.domains import Domain
from common.shift.settings import FROZEN, PAPER_REGULARIZER, SAMPLE_QUANTILE, Settings
from uniform_prior import Adversarial, SampleQuantile, UniformityRegularizer

_BATCH = 64


class Network(nn.Module):
    """From uint8 images to logits. Fine-tuning leaves `early` as it is, so that its outputs can be cached."""

    def __init__(self, run: Run[Settings], classes: int) -> None:
        super().__init__()
        size = (run.settings.size, run.settings.size)
        steps = [v2.Resize(size), v2.ToDtype(torch.float32, scale=True)]
        if run.settings.backbone == digits.LENET:
            self.early: nn.Module = nn.Identity()
            self.late, self.head = digits.network(digits.LENET, 0, run.device)
        else:
            resnet = build_backbone(run.data[-1], size)
            steps = [v2.RGB(), *steps, v2.Normalize(resnet.pretrained_cfg["mean"], resnet.pretrained_cfg["std"])]
            self.early, self.late = cut_off_early_stages(resnet), resnet
            self.head = nn.Linear(resnet.num_features, classes)
        self.prepare = v2.Compose(steps)
        self.to(run.device).to(memory_format=torch.channels_last).eval()

    def maps(self, images: Tensor) -> Tensor:
        return self.early(self.prepare(images).contiguous(memory_format=torch.channels_last))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.late(self.maps(images)))


def source_model(run: Run[Settings], source: Domain, domains: Sequence[Domain]) -> dict[str, Any]:
    """The states of `late` and `head`, and the `features` of each domain by its name."""
    settings = run.settings
    key = [source.name, settings.features, settings.backbone, settings.size, settings.steps, settings.batch]
    return run.cached(key, partial(_build, source=source, domains=domains))


def early_maps(run: Run[Settings], network: Network, domains: Sequence[Domain]) -> dict[str, Tensor]:
    """What `network.late` gets, for each domain by its name."""
    key = [run.settings.backbone, run.settings.size]
    return run.cached(key, lambda _: {d.name: in_batches(network.maps, d.inputs, run.device) for d in domains})


def _build(run: Run[Settings], source: Domain, domains: Sequence[Domain]) -> dict[str, Any]:
    network = Network(run, int(source.labels.max()) + 1)
    maps = early_maps(run, network, domains)
    labels = source.labels[: source.training]

    def features_of_all(_: object = None) -> dict[str, Tensor]:
        return {name: in_batches(network.late, inputs, run.device) for name, inputs in maps.items()}

    if run.settings.features == FROZEN:
        features = run.cached([run.settings.backbone, run.settings.size, FROZEN], features_of_all)
        head = logistic_regression(features[source.name][: source.training], labels)
        return {"late": None, "head": head.state_dict(), "features": features}
    _fine_tune(network, maps[source.name][: source.training].to(run.device), labels.to(run.device), run)
    return {"late": network.late.state_dict(), "head": network.head.state_dict(), "features": features_of_all()}


def logistic_regression(features: Tensor, labels: Tensor) -> nn.Linear:
    """With scikit-learn's default penalty."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    fitted = LogisticRegression(max_iter=1000).fit(features.numpy(), labels.numpy())
    head = nn.Linear(features.shape[1], len(fitted.coef_))
    head.load_state_dict({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)})
    return head


def _fine_tune(network: Network, maps: Tensor, labels: Tensor, run: Run[Settings]) -> None:
    """The batch norms keep their statistics."""
    settings, model = run.settings, nn.Sequential(network.late, network.head)
    batches = Batches(len(maps), settings.batch, seed=run.seed, device=run.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.steps)
    reg = None
    if settings.features == PAPER_REGULARIZER:
        reg = UniformityRegularizer(weight=0.1, divergence=Adversarial(), seed=run.seed)
    elif settings.features == SAMPLE_QUANTILE:
        reg = UniformityRegularizer(weight=1.0, divergence=SampleQuantile(), seed=run.seed)

    def step(index: int) -> Tensor:
        features = network.late(maps[batches[index]])
        loss = cross_entropy(network.head(features), labels[batches[index]])
        optimizer.zero_grad()
        (loss if reg is None else loss + reg(features)).backward()
        optimizer.step()
        schedule.step()
        return loss

    run.fit(step, steps=settings.steps, state={"model": model, "optimizer": optimizer, "lr": schedule, "reg": reg})


@torch.no_grad()
def in_batches(part: Any, inputs: Tensor, device: torch.device) -> Tensor:
    return torch.cat([part(batch.to(device)).cpu() for batch in inputs.split(_BATCH)])
