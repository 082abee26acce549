"""What the `attach` functions share."""

from typing import Any

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and the data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"attach() takes a torch.nn.Module, not {type(model).__name__}.")
    if isinstance(model, DataParallel | DistributedDataParallel):
        return unwrap(model.module)
    compiled = dict(model.named_children()).get("_orig_mod")
    return model if compiled is None else unwrap(compiled)


def refuse_placement(options: dict[str, Any]) -> None:
    for name in ("layer", "source"):
        if name in options:
            raise TypeError(
                f"attach() chooses {name}= itself. To choose it, call UniformityRegularizer(layer, source=...)."
            )
