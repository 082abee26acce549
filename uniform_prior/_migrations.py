"""All that is needed to open what earlier releases stored. tests/stored/ holds a fixture for each case."""

import hashlib
import sys
from collections.abc import Mapping
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

# An object that was pickled whole names the modules of its release.
_MOVED = {
    "_student": "evaluation",
    "capture": "features.capture",
    "comparison.running": "comparison.compare_settings",
    "layout": "features.layout",
    "pooling": "features.pooling",
    "state": "regularizer.state",
    "tasks.augmentation": "images.augmentation",
    "tasks.balance": "tasks.search.balance",
    "tasks.chance": "tasks.distinct_classes",
    "tasks.decoding": "images.decoding",
    "tasks.encoder.views": "images.views",
    "tasks.head": "tasks.search.head",
    "tasks.image_files": "images.files",
    "tasks.images": "images.reading",
    "tasks.mutation": "tasks.search.mutation",
}


def register_earlier_names() -> None:
    for earlier, present in _MOVED.items():
        sys.modules[f"uniform_prior.{earlier}"] = import_module(f"uniform_prior.{present}")
    # Pickled samplers of 0.1 and 0.2 name a cache that is gone, and held nothing.
    archive = sys.modules["uniform_prior.tasks.archive"] = import_module("uniform_prior.tasks.search.archive")
    vars(archive)["ArchiveKeeper"] = object
    # Pickled regularizers of 0.2 hold the history behind their warnings, which never affected training.
    monitor = sys.modules["uniform_prior.regularizer.monitor"] = ModuleType("monitor")
    vars(monitor).update(dict.fromkeys(("Monitor", "_Window", "_Sample"), SimpleNamespace))


def is_from_the_first_default(state: Mapping[str, Any]) -> bool:
    """Whether a regularizer's state has a discriminator. In format 1 the default's always had one."""
    version = state.get("format_version")
    return "discriminator" in state or (isinstance(version, Tensor) and version.tolist() == 1)


def pickled_regularizer(attributes: dict[str, Any], trends: Any) -> dict[str, Any]:
    if "_trends" in attributes:
        return attributes
    attributes.pop("_monitor", None)
    if (features := attributes.pop("_last_features")) is not None:
        trends.add(features)
    stats = {name: value() if callable(value) else value for name, value in attributes["_stats"].items()}  # 0.1's
    return attributes | {"_trends": trends, "_stats": stats, "_is_default": False}


def pickled_capture(state: tuple[Any, ...]) -> tuple[Any, ...]:
    """0.2 stored None for the handle of a layer that was gone."""
    hook, *handles, pooling = state
    return hook, *filter(None, handles), pooling


def described_regularizer(saved: object, today: object) -> object:
    """A checkpoint of `train_encoder` names its regularizer's divergence, and the default one has changed."""
    library = import_module("uniform_prior")
    return today if saved == str(today).replace(repr(library.EntropyFloor()), repr(library.Adversarial())) else saved


def sampler_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if state.get("version") == 1:
        memory = {"positions": torch.empty(0, dtype=torch.int64), "features": torch.empty(0, 0)}
        state = {**state, "version": 2, "memory": memory}
    if state.get("version") == 2:  # a run keeps the images and views with which it began
        state = {**state, "version": 3, "began_before_0_3": True}
    return state


def pickled_sampler(attributes: dict[str, Any], tracker: type) -> dict[str, Any]:
    if "_epoch" in attributes:  # 0.1, where only set_epoch ended an epoch
        epochs = attributes["_epochs"] = tracker(attributes["_num_tasks"])
        epochs.restore(int(attributes.pop("_epoch")), attributes.pop("_served"))
        epochs.set_epoch(epochs.epoch)
    return attributes


def pickled_request(attributes: dict[str, Any]) -> dict[str, Any]:
    renamed = {"source": "_source", "encoder": "_encoder", "memory": "_memory"}  # since 0.1
    kept = {renamed.get(name, name): value for name, value in attributes.items() if name != "_keeper"}
    return {"_began_before_0_3": True} | kept


def pickled_search(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"anchors": False, "whiten": True, "views": 1} | attributes  # before 0.3, the teacher's head was random


def adda_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """0.1 had one rate for both networks."""
    if isinstance(state, Mapping) and state.get("format") == 1:
        return {**state, "format": 2, "discriminator_lr": state["optimizer"]["param_groups"][0]["lr"]}
    return state


def pickled_adda(attributes: dict[str, Any]) -> dict[str, Any]:
    return {"_discriminator_lr": attributes["_optimizer"].param_groups[0]["lr"]} | attributes


def encoder_checkpoint(saved: dict[str, Any]) -> dict[str, Any]:
    """0.2 never normalised images, and trained every encoder as a new one."""
    if saved["version"] not in (1, 2):
        return saved
    began = {"normalised": False, "pretrained": False, "lr": saved["settings"]["lr"]}
    return saved | {"version": 3, "state": began | saved["state"]}


def encoder_settings(saved: Mapping[str, Any], images: Any, sample: Tensor) -> dict[str, Any]:
    """What 0.2 would record of today's images, if the `saved` settings are from it."""
    if (name := "the checksum of their pixels") not in saved:
        return {}
    if not isinstance(images, Tensor):
        return {name: f"{sample.double().mean():.5g}"}
    chunks = images.detach().split(256)
    sums = [chunk.cpu().flatten().view(torch.uint8).view(len(chunk), -1).sum(1).tolist() for chunk in chunks]
    return {name: hashlib.blake2b(repr(sums).encode(), digest_size=4).hexdigest()}


def upgrade_classifier(state: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """The state or the buffers of a `NearestMean` or an `AdaptedHead`. Format 1 held only integer `classes`."""
    version = state.get(prefix + "format_version")
    if prefix + "classes" not in state or not isinstance(version, Tensor) or version.tolist() != 1:
        return state
    state = dict(state)
    state[prefix + "class_ids"] = state.pop(prefix + "classes")
    state[prefix + "class_names"] = version.new_empty(0).byte()
    state[prefix + "format_version"] = version + 1
    return state


def upgrade_adapted_head(state: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Up to format 2, the old head lay under `weight` and `bias`, where an `nn.Linear` would load it."""
    state = upgrade_classifier(state, prefix)
    version = state.get(prefix + "format_version")
    if not isinstance(version, Tensor) or version.tolist() != 2:
        return state
    renamed = {prefix + name: f"{prefix}old_{name}" for name in ("weight", "bias")}
    added = {
        "format_version": version + 1,
        "compressed": version.new_ones(1),
        "familiarity": version.new_empty(0).float(),
        "labels": version * 0,
        "right": version.new_empty(0),
    }
    return {renamed.get(key, key): value for key, value in state.items()} | {prefix + key: added[key] for key in added}


def signed_roots(directions: Tensor) -> Tensor:
    """What the correction of an `AdaptedHead` took up to format 2, from features of unit length."""
    return torch.nn.functional.normalize(directions * (directions.abs() + 1e-6).rsqrt())
