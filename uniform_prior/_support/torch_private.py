"""The private names of torch that we use, apart from nn.Module's own. tests/test_torch_private.py tests each.

Most serve to find out whether a forward pass is still pending, for which torch has no public way.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils._pytree import tree_map_only

# Pooling adds a few nodes between the features and the model's own graph.
_NODES_TO_SEARCH = 32
#: Whether `graph_is_spent` works on this torch.
CAN_READ_GRAPHS = hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
#: The base of every batch norm, the synchronised one too.
BatchNorm = nn.modules.batchnorm._BatchNorm


def in_backward() -> bool:
    """True while activation checkpointing repeats a forward pass."""
    return torch._C._current_graph_task_id() != -1


def in_reentrant_checkpoint() -> bool:
    """True in the forward of an autograd.Function, which unlike no_grad turns off forward-mode gradients too."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_func_transform() -> bool:
    """True inside torch.func.grad or vmap, whose tensors must not outlive them."""
    return torch._C._are_functorch_transforms_active()


def is_replica(module: nn.Module) -> bool:
    """True for the copies that nn.DataParallel makes for each call."""
    return bool(vars(module).get("_is_replica"))


def inside_compiled(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped in this one, if it did."""
    return dict(module.named_children()).get("_orig_mod")


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy of nested tuples, lists, dicts and model outputs, with `function` applied to each tensor."""
    return tree_map_only(Tensor, function, value)


def after_this_backward(function: Callable[[], None]) -> None:
    """From a gradient hook: calls `function` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


class BackwardWatch:
    """While it lives, calls a method when a backward pass frees the graph of any of these tensors."""

    def __init__(self, tensors: Iterable[Tensor], method: Callable[[], None]) -> None:
        # A strong reference would close a cycle through the graph, which the collector cannot see.
        reference = weakref.WeakMethod(method)

        def after_node(*_gradients: object) -> None:
            if not torch._C._autograd._get_current_graph_task_keep_graph() and (alive := reference()):
                alive()

        self._handles = []
        for tensor in tensors:
            # An in-place operation on a view bypasses the view's node, but not its base's.
            base = tensor._base if tensor._base is not None and tensor._base.grad_fn else tensor
            self._handles.append(get_gradient_edge(base).node.register_hook(after_node))

    def __del__(self) -> None:
        for handle in self._handles:
            handle.remove()


@cache
def _saved_names(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def _is_spent(node: Node) -> bool:
    custom = isinstance(node, BackwardCFunction)
    for name in ("_raw_saved_tensors",) if custom else _saved_names(type(node)):
        try:
            raw = getattr(node, name)
            hooks = [saved.unpack_hook for saved in (raw if isinstance(raw, tuple) else [raw])]
            if not custom and not any(hooks):  # built-in nodes fail only on unpacking, which a hook makes costly
                getattr(node, name.removeprefix("_raw"))
        except RuntimeError:
            return True
        if any("_recomputation_hook" in getattr(hook, "__qualname__", "") for hook in hooks):
            return True
    return False


def graph_is_spent(tensor: Tensor) -> bool:
    """Whether the graph has been freed, or only served a checkpoint's recomputation. Slower than a watch."""
    nodes = deque([tensor.grad_fn] if tensor.grad_fn else [])
    for _ in range(_NODES_TO_SEARCH):
        if not nodes:
            break
        node = nodes.popleft()
        if _is_spent(node):
            return True
        nodes.extend(parent for parent, _ in node.next_functions if parent is not None and parent.next_functions)
    return False
