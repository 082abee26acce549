"""Logs the regularizers of a LightningModule.

The term and the checkpoint need no adapter: keep the regularizer as an attribute and add `self.reg()` to the loss.
"""

import functools
import importlib.util
from typing import TYPE_CHECKING, Any, cast

from uniform_prior._support.extras import import_extra
from uniform_prior.regularizer import UniformityRegularizer

if TYPE_CHECKING:
    from lightning import LightningModule, Trainer

__all__ = ["UniformityMonitor"]  # noqa: F822  (built on first use, by __getattr__)


class _Monitor:
    """A Lightning callback that logs `stats()` of each regularizer in the module, as `<attribute name>/<statistic>`.

    It also discards the passes of a step that fails. Keep the regularizer as an attribute, which puts it in the
    checkpoint, and add it to the loss.

    Examples:
        >>> import lightning
        >>> import torch
        >>> from uniform_prior import UniformityRegularizer
        >>> from uniform_prior.adapters.lightning import UniformityMonitor
        >>> class Model(lightning.LightningModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.net = torch.nn.Linear(8, 4)
        ...         self.reg = UniformityRegularizer(self.net)
        ...     def training_step(self, batch):
        ...         return self.net(batch).square().mean() + self.reg()
        ...     def configure_optimizers(self):
        ...         return torch.optim.SGD(self.parameters(), lr=0.1)
        >>> trainer = lightning.Trainer(
        ...     callbacks=[UniformityMonitor()], max_epochs=1, log_every_n_steps=1, accelerator="cpu",
        ...     enable_progress_bar=False, enable_model_summary=False,
        ... )
        >>> trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=16))
        >>> "reg/acting" in trainer.logged_metrics
        True
    """

    def on_fit_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        self._names = [name for name, part in pl_module.named_modules() if isinstance(part, UniformityRegularizer)]
        if not self._names:
            raise ValueError(
                f"{type(pl_module).__name__} holds no UniformityRegularizer. Keep it as an attribute, as in "
                "self.reg = UniformityRegularizer(self.backbone), which also puts its state in the checkpoint."
            )

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: object, batch: object, batch_idx: int
    ) -> None:
        if _is_logging_step(trainer, pl_module):
            for name in self._names:
                stats = cast(UniformityRegularizer, pl_module.get_submodule(name)).stats()
                pl_module.log_dict({f"{name}/{key}": value for key, value in stats.items()})

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        for part in pl_module.modules():
            if isinstance(part, UniformityRegularizer):
                part.discard()


def _is_logging_step(trainer: Any, pl_module: "LightningModule") -> bool:
    """`stats()` waits for the device, so it is read only when Lightning is about to write."""
    # Under manual optimization global_step counts every optimizer's steps, and tells nothing about logging.
    if trainer.should_stop or not pl_module.automatic_optimization:
        return True
    return trainer.log_every_n_steps > 0 and trainer.global_step % trainer.log_every_n_steps == 0


def __getattr__(name: str) -> Any:
    if name != "UniformityMonitor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _derived(name)


@functools.cache
def _derived(name: str) -> type:
    # Lightning ships under two names, and each one's Trainer accepts only its own Callback.
    packages = [
        package
        for package in ("lightning.pytorch", "pytorch_lightning")
        if importlib.util.find_spec(package.partition(".")[0])
    ]
    bases = [import_extra(package, extra="lightning").Callback for package in packages or ["lightning"]]
    return type(name, (_Monitor, *bases), {"__module__": __name__, "__doc__": _Monitor.__doc__})
