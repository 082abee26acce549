"""How hard a term pulls on a model, beside its task."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.torch_private import BatchNorm


def gradient_ratio(term: Tensor, task_loss: Tensor, model: nn.Module) -> float:
    """Measures how hard a penalty pulls on the model beside the task loss, to help you choose its weight.

    It is the norm of the term's gradient over that of the task's, on the parameters that the term reaches. Far below 1,
    the task outweighs the term. `EntropyFloor`'s gradient is measured before it is capped.

    Call it before `backward()`. It keeps the graph and changes no `.grad`, so the step goes on as it would have.
    It costs two backward passes and a wait for the device.

    With a `GradScaler`, pass both losses through `scaler.scale`. Under DDP you get this rank's ratio, and must avoid
    `static_graph=True`. FSDP and reentrant checkpointing are not supported. With `torch.compile`, use the uncompiled
    model.

    Args:
        term: What `reg()` returned, or any other penalty, with its weight.
        task_loss: The rest of the loss.
        model: The model, or only its last block before the regularized features, which is quicker.

    Examples:
        >>> import torch
        >>> from uniform_prior import FeatureL2, UniformityRegularizer, gradient_ratio
        >>> model = torch.nn.Linear(8, 4)
        >>> reg = UniformityRegularizer(model, divergence=FeatureL2(), weight=0.1)
        >>> task_loss = model(torch.randn(16, 8)).square().mean()  # here the term itself, at ten times its weight
        >>> round(gradient_ratio(reg(), task_loss, model), 2)
        0.1
    """
    _check_loss("term", term)
    _check_loss("task_loss", task_loss)
    parameters = _trainable_parameters(model)
    with _batch_norms_kept(model), without_autocast(term.device):
        pulls, tasks = _gradient_lengths(term, parameters), _gradient_lengths(task_loss, parameters)
    if not tasks:
        raise ValueError("task_loss does not depend on this model's parameters. Pass the model that computed it.")
    if not pulls and term != 0:  # at weight 0, reg() reaches no parameter at all
        raise ValueError(
            "term does not depend on this model's parameters. Pass the whole model, or a part that ends at or before "
            "the regularized layer."
        )
    # By value, because a compiled model gives zeros to the parameters that a loss does not reach.
    reached = [index for index, length in pulls.items() if length != 0]
    pull, task = (math.hypot(*(lengths.get(index, 0.0) for index in reached)) for lengths in (pulls, tasks))
    if not (math.isfinite(pull) and math.isfinite(task)):
        return math.nan
    return pull / task if task else math.inf if pull else 0.0


def _gradient_lengths(loss: Tensor, parameters: list[nn.Parameter]) -> dict[int, float]:
    """By position, for the parameters in the loss's graph."""
    try:
        gradients = torch.autograd.grad(loss, parameters, retain_graph=True, allow_unused=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RuntimeError(
            "gradient_ratio could not go back through the graph and keep it. Call it before backward(), on losses "
            f"from the uncompiled model, and checkpoint with use_reentrant=False. torch says: {error}"
        ) from error
    lengths = {
        index: _length(gradient).to(loss.device) for index, gradient in enumerate(gradients) if gradient is not None
    }
    return dict(zip(lengths, torch.stack(list(lengths.values())).tolist(), strict=True)) if lengths else {}


def _length(gradient: Tensor) -> Tensor:
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    return torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))


@contextmanager
def _batch_norms_kept(model: nn.Module) -> Iterator[None]:
    """Under checkpointing each backward pass repeats the forward pass, which would count the batch again."""
    norms = [part for part in model.modules() if isinstance(part, BatchNorm)]
    saved = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers()]
    try:
        yield
    finally:
        for buffer, values in saved:
            buffer.data.copy_(values)  # past the version counter, since the graph holds these buffers


def _check_loss(name: str, loss: object) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"has shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"is a {type(loss).__name__}"
        raise TypeError(f"{name} must be a scalar tensor, but {found}. Call gradient_ratio(reg(), task_loss, model).")
    if not loss.requires_grad:
        raise ValueError(f"{name} has no gradient. Compute it outside no_grad(), from layers that are not frozen.")


def _trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is a {type(model).__name__}. Pass the model or a layer.")
    fsdp = sys.modules.get("torch.distributed.fsdp")  # slow to import, and nothing is sharded without it
    if fsdp and any(isinstance(part, fsdp.FSDPModule | fsdp.FullyShardedDataParallel) for part in model.modules()):
        raise TypeError("FSDP gives gradients only in backward(). Measure the ratio on a model that is not sharded.")
    if any(isinstance(part, nn.parallel.DistributedDataParallel) and part.static_graph for part in model.modules()):
        raise ValueError(
            "With static_graph=True, DDP takes any first backward pass for the step's own, and the ranks could drift "
            "apart. Measure the ratio in a run without static_graph."
        )
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError(f"{type(model).__name__} has no trainable parameters. Pass the model that the task trains.")
    return parameters
