"""What the model made of the images that it met most recently."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from uniform_prior._support.autocast import without_autocast


class FeatureMemory:
    """Unit features by the images' positions in the dataset. When it is full, the oldest entry gives way."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._slots: dict[int, int] = {}  # oldest first
        self._positions: list[int] = []
        self._features = torch.empty(0, 0, dtype=torch.float32, device="cpu")

    def remember(self, positions: Sequence[int], features: Tensor) -> None:
        if not self._slots:
            self._features = _storage(self.capacity, features)
        elif self._features.shape[1] != features.shape[1]:
            raise ValueError(
                f"The model's features are {features.shape[1]} wide, but the sampler remembers features that are "
                f"{self._features.shape[1]} wide. Create a new sampler for this model."
            )
        with torch.inference_mode(False):
            self._features = self._features.to(features.device)
        for position in positions:  # first, so that none of these is pushed out by another
            if position in self._slots:
                self._slots[position] = self._slots.pop(position)
        slots = [self._slot_for(position) for position in positions]
        self._features[slots] = F.normalize(features.float())

    def nearest(self, positions: Sequence[int], count: int) -> list[list[int]]:
        """For each remembered image, up to `count` others, the most alike first."""
        slots = [self._slots[position] for position in positions]
        with without_autocast(self._features.device):
            likeness = self._features[slots] @ self._features[: len(self._slots)].T
        likeness[range(len(slots)), slots] = -torch.inf
        found = likeness.topk(min(count, len(self._slots) - 1)).indices.tolist()
        return [[self._positions[slot] for slot in row] for row in found]

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "positions": torch.tensor(list(self._slots), dtype=torch.int64, device="cpu"),
            "features": self._features[list(self._slots.values())].cpu(),
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """A smaller memory keeps the newest entries."""
        first = max(0, len(state["positions"]) - self.capacity)
        positions, features = state["positions"][first:].tolist(), state["features"][first:]
        self._features = _storage(self.capacity, features)
        self._features[: len(positions)] = features
        self._positions, self._slots = positions, {position: slot for slot, position in enumerate(positions)}

    def _slot_for(self, position: int) -> int:
        if position not in self._slots:
            if len(self._slots) < self.capacity:
                self._slots[position] = len(self._positions)
                self._positions.append(position)
            else:
                self._slots[position] = self._slots.pop(next(iter(self._slots)))
                self._positions[self._slots[position]] = position
        return self._slots[position]


def _storage(capacity: int, features: Tensor) -> Tensor:
    with torch.inference_mode(False):  # it outlives the caller's mode
        return torch.zeros(capacity, features.shape[1], dtype=torch.float32, device=features.device)
