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
from common.frozen.models import image_features, text_features
from common.harness import Batches, Run
from common.shift.domains import Domain, tuning_domains
from common.shift.held_out import HELD_OUT
from common.shift.settings import FROZEN, TUNING, Settings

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


def domains_of(run: Run[Settings]) -> list[Domain]:
    """The inputs of a held-out domain are its features."""
    settings, weights = run.settings, run.data[-1]
    if settings.family in TUNING:
        return tuning_domains(settings.family, *run.data)

    def embedded(domain: Domain) -> dict[str, Any]:
        if settings.size:
            rows = image_features(weights.model, weights, domain.inputs, (settings.size, settings.size), run.device)
        else:
            rows = text_features(weights.model, domain.inputs, run.device)
        return vars(domain) | {"inputs": rows}

    key = [settings.family, settings.size]
    stored = run.cached(key, lambda _: list(map(embedded, HELD_OUT[settings.family].domains(*run.data[:-1]))))
    return [Domain(**fields) for fields in stored]


def model_key(settings: Settings, source: Domain) -> list[Any]:
    return [source.name, settings.features, settings.backbone, settings.size, settings.steps, settings.batch]


def source_model(run: Run[Settings], source: Domain, domains: Sequence[Domain]) -> dict[str, Any]:
    """The states of `late` and `head`, and the `features` of each domain by its name."""
    return run.cached(model_key(run.settings, source), partial(_build, source=source, domains=domains))


def early_maps(run: Run[Settings], network: Network, domains: Sequence[Domain]) -> dict[str, Tensor]:
    """What `network.late` gets, for each domain by its name."""
    key = [run.settings.backbone, run.settings.size]
    return run.cached(key, lambda _: {d.name: in_batches(network.maps, d.inputs, run.device) for d in domains})


def _build(run: Run[Settings], source: Domain, domains: Sequence[Domain]) -> dict[str, Any]:
    settings, labels = run.settings, source.labels[: source.training]
    features = {domain.name: domain.inputs for domain in domains}
    if settings.family in TUNING:
        network = Network(run, int(labels.max()) + 1)
        maps = early_maps(run, network, domains)

        def of_all(_: object = None) -> dict[str, Tensor]:
            return {name: in_batches(network.late, inputs, run.device) for name, inputs in maps.items()}

        if settings.features != FROZEN:
            _fine_tune(network, maps[source.name][: source.training].to(run.device), labels.to(run.device), run)
            return {"late": network.late.state_dict(), "head": network.head.state_dict(), "features": of_all()}
        features = run.cached([settings.backbone, settings.size, FROZEN], of_all)
    head = logistic_regression(features[source.name][: source.training], labels)
    return {"late": None, "head": head, "features": features}


def logistic_regression(
    features: Tensor, labels: Tensor, strength: float = 1.0, weights: Sequence[float] | None = None
) -> dict[str, Tensor]:
    """The state of a linear layer, from scikit-learn with C = `strength`."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    fitted = LogisticRegression(C=strength, max_iter=1000).fit(features.cpu().numpy(), labels.numpy(), weights)
    return {"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)}


def linear(state: dict[str, Tensor], device: torch.device) -> nn.Linear:
    classes, width = state["weight"].shape
    layer = nn.Linear(width, classes, device=device).requires_grad_(False)
    layer.load_state_dict(state)
    return layer


def _fine_tune(network: Network, maps: Tensor, labels: Tensor, run: Run[Settings]) -> None:
    """The batch norms keep their statistics."""
    settings, model = run.settings, nn.Sequential(network.late, network.head)
    batches = Batches(len(maps), settings.batch, seed=run.seed, device=run.device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, settings.steps)

    def step(index: int) -> Tensor:
        loss = cross_entropy(model(maps[batches[index]]), labels[batches[index]])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss

    run.fit(step, steps=settings.steps, state={"model": model, "optimizer": optimizer, "lr": schedule})


@torch.no_grad()
def in_batches(part: Any, inputs: Tensor, device: torch.device) -> Tensor:
    return torch.cat([part(batch.to(device)).cpu() for batch in inputs.split(_BATCH)])
