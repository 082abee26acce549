"""One run: train on four fifths of the training classes, validate on the rest, and score the test classes once."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from common.dml import scores
from common.dml.backbones import build_backbone, cut_off_early_stages
from common.dml.feature_maps import save_sample
from common.dml.inputs import CHUNK, CachedViews, ClassBatches, Crops, Inputs, draws_of, frozen_views
from common.dml.objectives import OBJECTIVES
from common.dml.settings import Settings
from common.dml.small_maps import speed_up_small_maps
from common.harness import Run
from common.networks import Residual
from uniform_prior import Adversarial, Divergence, FeatureL2, diagnose
from uniform_prior.adapters.timm import attach

LEARNING_RATE = 1e-5
DRY_RUN_CLASSES, DRY_RUN_IMAGES = 5, 3  # enough rows for a Uniformizer


def train_and_score(run: Run[Settings]) -> dict[str, float]:
    data, weights = run.data
    model = build_backbone(weights, run.settings.size, run.settings.embedding).to(run.device)
    inputs = inputs_of(run, model)
    labels, test_labels = data["train"].labels, data["test"].labels
    classes = training_classes(len(data["train"].class_names))
    seen, unseen = chosen_rows(run, labels, labels < classes), chosen_rows(run, test_labels, test_labels >= 0)

    def on_test_classes() -> dict[str, float]:
        _, embeddings = features_and_embeddings(model, inputs["test"], unseen)
        return {"test": scores.recall_at_1(embeddings, data["test"].labels[unseen])}

    train(run, model, inputs["train"], labels, classes, on_test_classes if run.settings.curve else None)
    labels, test_labels = labels[seen], test_labels[unseen]
    features, embeddings = features_and_embeddings(model, inputs["train"], seen)
    test_features, test_embeddings = features_and_embeddings(model, inputs["test"], unseen)
    save_sample(run, train=(features, labels), test=(test_features, test_labels))
    return {
        "recall@1": scores.recall_at_1(test_embeddings, test_labels),
        "nmi": scores.nmi(test_embeddings, test_labels),
        "density": diagnose(features, labels).metrics()["density"],
        "spectral_decay": diagnose(embeddings).spectral_decay,
        "test_density": diagnose(test_features, test_labels).metrics()["density"],
    }


def training_classes(classes: int) -> int:
    """How many of the first half's classes train. The rest validate."""
    return classes - max(classes // 5, 2)


def steps_an_epoch(labels: Tensor, classes: int, batch: int) -> int:
    return math.ceil(int((labels < classes).sum()) / batch)


def train(
    run: Run[Settings],
    model: Any,
    inputs: Inputs,
    labels: Tensor,
    classes: int,
    monitor: Callable[[], dict[str, float]] | None = None,
) -> None:
    settings = run.settings
    lr = LEARNING_RATE * settings.speedup
    weight = settings.feature_l2 or settings.uniformity
    reg = attach(model, weight=weight, divergence=_divergence(settings, model.num_features)) if weight else None
    if settings.default_regularizer:
        reg = attach(model)
    # The objective stays on the CPU: its miners take hundreds of tiny steps, each of which would wait for a GPU.
    objective = OBJECTIVES[settings.loss](classes, settings.embedding)
    optimizers = {"optimizer": torch.optim.Adam(model.parameters(), lr, weight_decay=settings.weight_decay, fused=True)}
    if objective.lr:
        optimizers["objective optimizer"] = torch.optim.Adam(objective.parameters(), objective.lr * settings.speedup)
    batches = ClassBatches(labels, classes, settings.batch)
    steps = settings.steps or settings.epochs * steps_an_epoch(labels, classes, settings.batch)

    def step(index: int) -> Tensor:
        with draws_of(run.seed, index):
            rows = batches.draw()
            maps = model.forward_features(inputs.for_training(rows))
        embeddings = model.forward_head(maps)
        # Carrying the gradient back by hand leaves this copy as the step's only wait for a GPU.
        on_cpu = embeddings.detach().cpu().requires_grad_()
        loss = objective(on_cpu, labels[rows])
        loss.backward()
        carried = (embeddings * on_cpu.grad.to(run.device, non_blocking=True)).sum()
        (carried if reg is None else carried + reg()).backward()
        for optimizer in optimizers.values():
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * rate_factor(settings.schedule, index / steps)
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def validate() -> float:
        rows = chosen_rows(run, labels, labels >= classes)
        return scores.map_at_r(features_and_embeddings(model, inputs, rows)[1], labels[rows])

    state = {"model": model, "objective": objective, "reg": reg if settings.uniformity else None, **optimizers}
    best = None if settings.schedule == "cosine" else model  # a cosine run is meant to be read at its end
    run.fit(
        step,
        steps=steps,
        state=state,
        validate=validate,
        keep_best=best,
        monitor=monitor,
        evaluations=settings.evaluations,
    )


def _divergence(settings: Settings, width: int) -> Divergence:
    if settings.authors_recipe:
        return Adversarial.for_metric_learning(chunk=min(width, 128))  # the smoke scale's network is narrower
    return FeatureL2() if settings.feature_l2 else Adversarial(lr=settings.discriminator_lr)


def rate_factor(schedule: str, progress: float) -> float:
    if schedule == "step":
        return 0.3 ** int(3 * progress)
    return (1 + math.cos(math.pi * progress)) / 2 if schedule == "cosine" else 1.0


@torch.no_grad()
def features_and_embeddings(model: Any, inputs: Inputs, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The pooled features, on which the regularizer acts, and the embeddings."""
    features, embeddings = [], []
    for chunk in rows.split(CHUNK):
        maps = model.forward_features(inputs.for_evaluation(chunk))
        features.append(model.forward_head(maps, pre_logits=True))
        embeddings.append(model.forward_head(maps))
    return torch.cat(features).cpu(), torch.cat(embeddings).cpu()


def inputs_of(run: Run[Settings], model: Any) -> dict[str, Inputs]:
    settings, data = run.settings, run.data[0]
    crops = {name: Crops(part.images, settings, model.pretrained_cfg, run.device) for name, part in data.splits.items()}
    if not settings.cached_views:
        return dict(crops)
    stages = cut_off_early_stages(model)

    def build(_: Run[Settings]) -> dict[str, Tensor]:
        views = {"train": settings.cached_views, "test": 1}
        return {name: frozen_views(stages, crops[name], images=len(data[name]), views=views[name]) for name in views}

    key = [settings.backbone, settings.size, settings.smallest_crop, settings.cached_views]
    cached = run.cached(key, build)
    if settings.residual_layer:
        block = nn.Sequential(model.layer4, nn.AdaptiveAvgPool2d(1))
        cached = run.cached([*key, "pooled"], lambda _: {n: _through(block, cached[n], run.device) for n in cached})
        residual = Residual(model.num_features, rectified=True).to(run.device)
        model.layer4 = nn.Sequential(nn.Flatten(), residual, nn.Unflatten(1, (-1, 1, 1)))
    elif run.device.type == "cpu" and hasattr(model, "layer4"):
        speed_up_small_maps(model.layer4, height=cached["test"].shape[-2])
    return {name: CachedViews(views, run.device) for name, views in cached.items()}


@torch.no_grad()
def _through(block: nn.Module, views: Tensor, device: torch.device) -> Tensor:
    outputs = [block(maps.to(device).float()) for maps in views.flatten(0, 1).split(CHUNK)]
    return torch.cat(outputs).unflatten(0, views.shape[:2]).cpu()


def chosen_rows(run: Run[Settings], labels: Tensor, wanted: Tensor) -> Tensor:
    rows = torch.where(wanted)[0]
    if not run.dry_run:
        return rows
    few_classes = labels[rows].unique()[:DRY_RUN_CLASSES]
    return torch.cat([rows[labels[rows] == label][:DRY_RUN_IMAGES] for label in few_classes])
