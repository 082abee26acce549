"""What the subclasses of Transformers' `Trainer` share: logging and checkpointing the regularizer."""

import warnings
from pathlib import Path
from typing import Any

import torch

from uniform_prior._support.extras import import_extra
from uniform_prior.regularizer import UniformityRegularizer

_STATE_FILE = "uniformity_regularizer.pt"
# Older Trainers do not say how many batches they accumulate, and the term would be too heavy by that number.
_OLDEST_TRANSFORMERS = (4, 57)
_Trainer: Any = object  # stands for the library's class, which derive_trainer puts behind the one below


class KeepsRegularizer(_Trainer):
    regularizer: UniformityRegularizer

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:  # a training entry, not an evaluation or the closing summary
            logs.update({f"uniformity/{key}": value for key, value in self.regularizer.stats().items()})
        super().log(logs, *args, **kwargs)

    # The state travels with the optimizer's: callbacks are never told which checkpoint a run resumes from.
    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            torch.save(self.regularizer.state_dict(), Path(output_dir, _STATE_FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        path = Path(checkpoint, _STATE_FILE)
        if path.is_file():
            self.regularizer.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        else:
            warnings.warn(
                f"{path} is missing, so the regularizer starts afresh. The checkpoint was saved without the "
                "regularizer, or with save_only_model=True.",
                stacklevel=2,
            )


def derive_trainer(name: str, ours: type, package: str, trainer: str, *, extra: str) -> type:
    """A class called `name`, in the module of `ours`, that puts `ours` in front of the package's trainer."""
    import_extra("accelerate", extra=extra)
    import_extra("transformers", extra=extra, oldest=_OLDEST_TRANSFORMERS)
    base = getattr(import_extra(package, extra=extra), trainer)
    return type(name, (ours, base), {"__module__": ours.__module__, "__doc__": ours.__doc__})
