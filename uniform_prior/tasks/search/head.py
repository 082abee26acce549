"""Telling whether a model ends in a classifier or is a plain encoder."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn


def find_head(model: nn.Module, images: Tensor, *, ways: int, encoder: bool) -> tuple[nn.Linear | None, int]:
    """The model's `ways`-wide linear head, or None for an encoder, and the width of the features."""
    output, last, last_output = _trace(model, images)
    if not isinstance(output, Tensor) or output.dim() < 2 or len(output) != len(images):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise TypeError(
            f"The model must return one tensor with logits or features for each image, but for {len(images)} images "
            f"it returned {found}. Wrap it in a module that returns that tensor."
        )
    require_finite(output)
    if not encoder and last is not None and last_output.shape == output.shape and output.dim() == 2:
        if last.out_features == ways:
            return last, last.in_features
        if any(
            torch.allclose(output, like) for like in (last_output, last_output.softmax(1), last_output.log_softmax(1))
        ):
            raise ValueError(
                f"The model ends in a linear head of width {last.out_features}, but ways is {ways}. Give it a head of "
                f"width {ways}, or pass encoder=True if that layer gives an embedding."
            )
    return None, output[0].numel()


def require_finite(output: Tensor) -> None:
    if not output.isfinite().all():
        raise ValueError(
            "The model returns NaN or infinity: its training has diverged. Resume with a lower learning rate, and do "
            "not train weights in float16."
        )


def _trace(model: nn.Module, images: Tensor) -> tuple[object, nn.Linear | None, Tensor]:
    """The model's output, and the last linear layer to run with its own."""
    calls: list[tuple[nn.Linear | None, Tensor]] = [(None, images)]

    def note(layer: nn.Linear, _: object, output: Tensor) -> None:
        calls[0] = layer, output.clone()  # an in-place activation may follow

    with ExitStack() as hooks, torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_hook(note))
        try:
            return model(images), *calls[0]
        except (RuntimeError, ValueError) as error:
            error_text = f"The model failed on a batch of the dataset's images, of shape {tuple(images.shape)}"
            raise ValueError(
                f"{error_text}. Check their size and that channels come first; if the model takes whole episodes, "
                f"pass the encoder inside it: {error}"
            ) from error
