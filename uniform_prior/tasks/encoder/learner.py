"""One contrastive step after another, on the tasks of a sampler."""

import math
import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.distributed import rank
from uniform_prior._support.global_random import seeded_globals
from uniform_prior._support.modes import in_mode
from uniform_prior._support.precision import lent_for_training
from uniform_prior._support.progress import with_progress
from uniform_prior._support.seeds import derive_seed
from uniform_prior.features.rows import precise
from uniform_prior.tasks.encoder.checkpoint import Checkpoint
from uniform_prior.tasks.encoder.ranks import average_gradients, copy_from_first_rank
from uniform_prior.tasks.sampler import DivergentTaskSampler

TEMPERATURE = 0.07
_WARM_UP = 0.05  # the share of the steps in which the rate rises


def contrastive_loss(features: Tensor) -> Tensor:
    """NT-Xent (Chen et al., 2020): each view must pick its twin, half a batch away, from all other views."""
    directions, positions = F.normalize(features), torch.arange(len(features), device=features.device)
    logits = (directions @ directions.T / TEMPERATURE).masked_fill(positions[:, None] == positions, -math.inf)
    return F.cross_entropy(logits, positions.roll(len(features) // 2))


def share_of_rate(step: int, steps: int) -> float:
    return min(1, (step + 1) / (_WARM_UP * steps)) * (1 + math.cos(math.pi * step / steps)) / 2


class Learner:
    """Step `i` depends only on the seed, the rank and the state, so a run can go on from any saved state.

    Args:
        features_of: Runs `network` on a batch of images, and gives one row each.
        normalise: What the views go through first, if anything.
        pretrained: Whether running statistics stay as they are. A checkpoint overrides it and `lr`, since both may
            have been read from weights that have changed since.
    """

    def __init__(
        self,
        network: nn.Module,
        features_of: Callable[[Tensor], Tensor],
        normalise: Callable[[Tensor], Tensor] | None,
        tasks: DivergentTaskSampler,
        lr: float,
        pretrained: bool,
        regularizer: nn.Module | None,
        seed: int,
    ) -> None:
        self._network, self._features_of, self._tasks, self._regularizer = network, features_of, tasks, regularizer
        self._trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.Adam(self._trained, lr)
        self._normalise, self._lr, self._seed, self._steps_taken = normalise, lr, seed, 0
        self.pretrained = pretrained

    def run(self, checkpoint: Checkpoint | None, save_every: int, *, title: str, shown: bool) -> None:
        """Takes the remaining steps. Weights that diverge are put back."""
        tensors = list(self._tensors().values())
        with in_mode(self._network, training=True), lent_for_training(tensors, self._optimizer):
            copy_from_first_rank(tensors)
            if checkpoint is not None:
                self._resume(checkpoint)
            for part in self._network.modules():
                frozen = {parameter.requires_grad for parameter in part.parameters()} == {False}
                if frozen or (self.pretrained and getattr(part, "track_running_stats", False)):
                    part.eval()  # or its running statistics would move away from those that the next layers expect
            title += ", pretrained" * self.pretrained
            start = {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._tensors().items()}
            for _ in with_progress(range(self._steps_taken, len(self._tasks)), title, "step", shown=shown):
                self._step()
                finished = self._steps_taken == len(self._tasks)
                if finished or self._steps_taken % save_every == 0:
                    self._require_finite(start)
                    if checkpoint is not None:
                        checkpoint.save(self._state(), last=finished)
            copy_from_first_rank(list(self._network.buffers()))  # each rank has its own running statistics

    def _step(self) -> None:
        task, like = self._tasks[self._steps_taken], self._trained[0]
        views = torch.cat([task[part][:][0] for part in ("train", "test")]).to(like.device, like.dtype)
        torch.clear_autocast_cache()  # or autocast goes on serving its copies of the first weights
        with seeded_globals(derive_seed(self._seed, "dropout", rank(), self._steps_taken)):
            features = self._features_of(views if self._normalise is None else self._normalise(views))
            with without_autocast(like.device):
                loss = contrastive_loss(precise(features))
            if self._regularizer is not None:
                loss = loss + (self._regularizer() if self._regularizer.has_layer else self._regularizer(features))
            loss.backward()
        average_gradients(self._trained)
        self._optimizer.param_groups[0]["lr"] = self._lr * share_of_rate(self._steps_taken, len(self._tasks))
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._steps_taken += 1

    def _require_finite(self, start: dict[str, Tensor]) -> None:
        """It waits for the device, so it runs only now and then. All ranks hold the same weights."""
        if not torch.stack([parameter.isfinite().all() for parameter in self._trained]).all():
            for name, tensor in self._tensors().items():
                tensor.detach().copy_(start[name])
            raise FloatingPointError(
                f"The encoder's weights became NaN or infinite by step {self._steps_taken}, and have been put back as "
                "they were. Lower lr, and check that the encoder gives finite features."
            )

    def _resume(self, checkpoint: Checkpoint) -> None:
        if (state := checkpoint.load()) is None:
            checkpoint.save(self._state())  # a path that cannot be written fails before any work
            return
        for name, weights in self._network.named_parameters():
            saved = state["encoder"].get(name, weights)
            if not weights.requires_grad and not torch.equal(saved.to(weights), weights):
                raise checkpoint.of_another_run(f"the frozen weights {name} differ")
        if state["normalised"] and self._normalise is None:
            raise checkpoint.of_another_run("it normalised the images for the encoder, and this one would not")
        if self._normalise is not None and not state["normalised"]:
            self._normalise = None
            warnings.warn(
                f"The run in {checkpoint.path} began with images in [0, 1], and goes on so. Keep embed from "
                "normalising them, with embed(nn.Sequential(nn.Identity(), encoder), images), or start a new run.",
                stacklevel=4,
            )
        for name, part in self._parts().items():
            part.load_state_dict(state[name])
        self._steps_taken, self._lr, self.pretrained = state["steps_taken"], state["lr"], state["pretrained"]

    def _state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"steps_taken": self._steps_taken, "normalised": self._normalise is not None}
        state |= {"lr": self._lr, "pretrained": self.pretrained}
        return state | {name: part.state_dict() for name, part in self._parts().items()}

    def _tensors(self) -> dict[str, Tensor]:
        return dict(chain(self._network.named_parameters(), self._network.named_buffers()))

    def _parts(self) -> dict[str, Any]:
        parts = {"encoder": self._network, "optimizer": self._optimizer, "regularizer": self._regularizer}
        return {name: part for name, part in parts.items() if part is not None}
