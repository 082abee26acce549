"""One run of a case, and its scores in percent."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from common.collapse import sources
from common.collapse.cases import CASES
from common.collapse.networks import Head, encoder_for
from common.data import ImageSet
from common.harness import Batches, Run
from common.nearest_mean import nearest_mean_accuracy
from uniform_prior import Adversarial, EntropyFloor, UniformityRegularizer, Uniformizer, embed
from uniform_prior.evaluation import retrieval

OF_NEW_CLASSES = {"recall@1": "Recall@1", "5-shot": "5-shot", "uniformized": "Recall@1 after a Uniformizer"}
OF_THE_TASK = {"own": "Own classes", "distorted": "Distorted", "domain": "New domain"}
DIVERGENCES: dict[str, Any] = {"default": lambda: None, "floor": EntropyFloor, "adversarial": Adversarial}
_splits: dict[str, dict[str, ImageSet]] = {}  # they take as long to make as a short run


@dataclass(frozen=True, kw_only=True)
class Settings:
    case: str
    steps: int
    divergence: str = ""
    options: dict[str, float] = field(default_factory=dict)
    label_smoothing: float = 0.0
    weight_decay: float = 0.0


def run(run: Run[Settings]) -> dict[str, float]:
    settings, case = run.settings, CASES[run.settings.case]
    if settings.case not in _splits:
        _splits[settings.case] = sources.splits(case, run)
    splits = {name: rows.to(run.device) for name, rows in _splits[settings.case].items()}
    training = splits["train"]
    encoder, width = encoder_for(case, training.images)
    if not settings.steps:
        return scores(encoder.to(run.device), None, splits)
    head = Head(case, width, settings.label_smoothing)
    model = nn.Sequential(encoder, head).to(run.device)
    kind: Any = torch.optim.Adam if case.optimizer == "Adam" else torch.optim.SGD
    momentum = {"momentum": 0.9} if case.optimizer == "SGD" else {}
    optimizer = kind(model.parameters(), case.lr, weight_decay=settings.weight_decay, fused=True, **momentum)
    reg = None
    if settings.divergence:
        reg = UniformityRegularizer(encoder, divergence=DIVERGENCES[settings.divergence](**settings.options))
    batches = Batches(len(training), case.batch, seed=run.seed, device=run.device)
    acting = torch.zeros((), device=run.device)
    model.register_buffer("steps_acting", acting)  # so that a checkpoint holds it

    def step(index: int) -> Tensor:
        optimizer.param_groups[0]["lr"] = case.lr * min(1, 4 * (1 - index / settings.steps))
        loss = head.loss(encoder(training.images[batches[index]]), training.labels[batches[index]])
        term = loss.new_zeros(()) if reg is None else reg()
        optimizer.zero_grad()
        (loss + term).backward()
        optimizer.step()
        acting.add_(term.detach() != 0)
        return loss

    run.fit(step, steps=settings.steps, state={"model": model, "optimizer": optimizer, "reg": reg})
    return scores(encoder, head, splits) | {"acting": 100 * float(acting) / settings.steps}


@torch.no_grad()
def scores(encoder: nn.Module, head: Head | None, splits: dict[str, ImageSet]) -> dict[str, float]:
    inputs = {name: rows.images[: 1000 if name == "train" else None] for name, rows in splits.items()}
    features = {name: embed(encoder, rows.split(250), progress=False)[0] for name, rows in inputs.items()}
    if not all(rows.isfinite().all() for rows in features.values()):
        return dict.fromkeys((*OF_NEW_CLASSES, *OF_THE_TASK), math.nan)
    labels = {name: rows.labels.to(features[name].device) for name, rows in splits.items()}
    found = {}
    for name in splits.keys() - {"train", "new"}:
        if head is not None and head.kind == "multi-similarity":
            found[name] = _recall(features[name], labels[name])
        elif head is not None:
            found[name] = _accuracy(head(features[name].to(head.weight.device)), splits[name].labels)
    if "new" in splits:
        found["recall@1"] = _recall(features["new"], labels["new"])
        enough = labels["new"].bincount()[labels["new"]] > 5
        rows = features["new"][enough], labels["new"][enough]
        found["5-shot"] = nearest_mean_accuracy(*rows, shots=5, tasks=200, seed=0, ways=4)
        found["uniformized"] = _recall(Uniformizer().fit(features["train"])(features["new"]), labels["new"])
    return found


def _recall(features: Tensor, labels: Tensor) -> float:
    return 100 * retrieval(features, labels, k=(1,))["recall@1"]


def _accuracy(outputs: Tensor, labels: Tensor) -> float:
    """For a regression, the share of the variance that is explained."""
    if labels.is_floating_point():
        return 100 * float(1 - (outputs[:, 0] - labels).square().mean() / labels.var(correction=0))
    return 100 * float((outputs.argmax(1) == labels).float().mean())
