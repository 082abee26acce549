"""The base of fitted modules that give each row one of the user's own labels."""

import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from uniform_prior._migrations import upgrade_classifier
from uniform_prior._support.argument_types import Features
from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.labels import object_array
from uniform_prior.features.rows import in_blocks, require_finite
from uniform_prior.transfer.fitted import FittedModule


class FittedClassifier(FittedModule):
    FORMAT_VERSION = 2
    SHAPES: ClassVar[Mapping[str, tuple[str, ...]]] = {"class_ids": ("classes",), "class_names": ("bytes",)}
    class_ids: Tensor  # integer or boolean labels, or else the positions in class_names
    class_names: Tensor  # a JSON list of strings as bytes, since a state holds only tensors. Empty for other labels

    @property
    def classes(self) -> Any:
        """The label of each logit: a tensor of integers or booleans, or a NumPy array of strings."""
        return object_array(self._labels()) if self.class_names.numel() else self.class_ids

    @torch.no_grad()
    def predict(self, features: Features) -> Any:
        """The label of each sample, from `classes`."""
        rows = self._checked(features)
        require_finite(rows)
        best = best_classes(self._scorer(rows), rows, len(self.class_ids))
        if not self.class_names.numel():
            return self.class_ids.to(rows.device)[best]
        names = self._labels()
        return object_array([names[position] for position in best.tolist()])

    def _labels(self) -> list[Any]:
        return _decoded(self.class_names) if self.class_names.numel() else self.class_ids.tolist()

    def _scorer(self, like: Tensor) -> Callable[[Tensor], Tensor]:
        """A function from a block of rows to one score a class."""
        raise NotImplementedError

    def _check_state(self, stored: Mapping[str, Any]) -> None:
        super()._check_state(stored)
        names = stored["class_names"]
        if names.numel() and len(_decoded(names)) != len(stored["class_ids"]):
            raise ValueError(
                "This state's class_names do not fit the rest. Load what state_dict() returned, unchanged."
            )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(upgrade_classifier(state_dict, prefix), prefix, *rest)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_buffers": upgrade_classifier(state["_buffers"])})


def class_tensors(classes: list[Any]) -> dict[str, Tensor]:
    """The buffers that stand for these labels."""
    named = isinstance(classes[0], str)
    return {
        "class_ids": torch.tensor(range(len(classes)) if named else classes, device="cpu"),
        "class_names": torch.tensor(
            list(json.dumps(classes).encode()) if named else [], dtype=torch.uint8, device="cpu"
        ),
    }


def best_classes(scorer: Callable[[Tensor], Tensor], rows: Tensor, classes: int) -> Tensor:
    """The position of each row's highest score, without ever holding all rows' scores."""
    blocks = in_blocks(rows, elements=2**22, result_width=classes)
    best = rows.new_empty(len(rows), dtype=torch.int64)
    with without_autocast(rows.device):
        for block, found in zip(blocks, best.split([len(block) for block in blocks]), strict=True):
            found.copy_(scorer(block).argmax(1))
    return best


def _decoded(names: Tensor) -> list[str]:
    try:
        return json.loads(bytes(names.byte().tolist()))
    except ValueError as error:
        raise ValueError("This state's class_names are damaged. Load what state_dict() returned, unchanged.") from error
