"""Holding a layer's forward passes until the regularizer consumes them."""

import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.hooks import RemovableHandle

from uniform_prior import _migrations
from uniform_prior._support.copying import copyable_handles
from uniform_prior._support.torch_private import (
    CAN_READ_GRAPHS,
    BackwardWatch,
    graph_is_spent,
    in_backward,
    in_func_transform,
    in_reentrant_checkpoint,
)
from uniform_prior.features.gradient_cap import Fork, can_cap
from uniform_prior.features.pooling import Pooling, Reduced, tensor_of

MAX_TRAINING_PASSES = 64
# Each pending pass keeps its activations alive, and validation without no_grad is never back-propagated.
MAX_EVAL_PASSES = 8

_NEVER_RAN = (
    "the layer never ran. Call the model before reg(). If you did: a hook added after the first call of a compiled "
    "model is ignored, so create the regularizer before that or call torch.compiler.reset(); timm's "
    "set_grad_checkpointing() and calls of layer.forward() skip hooks, so use uniform_prior.adapters.timm.attach or "
    "hook a layer that is called, such as model[0] in sentence-transformers; and neither a copy of the model nor a "
    "layer that replaced this one feeds it."
)
_CONSUMED = "the layer has not run since the last reg(). Call reg() once after each forward pass."
_BACKPROPAGATED = "the last one has been back-propagated. Add reg() to the loss before backward()."
_PAUSED = "the layer last ran inside reg.paused(). Run the passes that should count outside it."
_NO_GRADIENTS = (
    "the layer last ran without gradients. If that pass was validation or a teacher, call reg() before it or run it "
    "inside reg.paused(). If it was checkpointed, pass use_reentrant=False. For the cached losses of "
    "sentence-transformers, use uniform_prior.adapters.sentence_transformers."
)
_DISCARDED = "the last one was discarded, by reg.discard() or because its step failed. Run the model again."
_REENTRANT = "The layer ran under reentrant checkpointing, which hides its gradients. Pass use_reentrant=False."
_TRANSFORMED = (
    "the layer last ran inside a torch.func transform. Run the pass that should count outside grad and vmap; "
    "functional_call alone is fine."
)
_REMOVED = "the hook has been removed. Create a new regularizer, or pass the features: reg(features)."

_replica_lock = threading.Lock()  # nn.DataParallel runs the hook in one thread a replica


@torch.compiler.assume_constant_result  # or it is traced, and torch 2.9 then answers True for torch.compile too
def _is_exporting() -> bool:
    # torch 2.6 lacks the first. There, outside traced code, the second holds only in a non-strict export.
    return getattr(torch.compiler, "is_exporting", torch.compiler.is_compiling)()


# A compiled pass has no watch, and an older torch cannot tell later whether it is still pending. So there the hook
# runs eagerly. Under fullgraph=True, torch's error quotes this name.
@torch.compiler.disable
def _uniformity_regularizer_needs_a_newer_torch_for_one_graph(hook: "_Hook", *call: Any) -> None:
    hook.on_call(*call)


class NoPassError(RuntimeError):
    """The layer has left no features that could be regularized."""


class _Pass:
    def __init__(self, features: Reduced | None) -> None:
        self.features = features
        self.watch: BackwardWatch | None = None

    def drop(self) -> None:
        self.features = self.watch = None

    def is_pending(self) -> bool:
        tensor = tensor_of(self.features)
        if tensor is not None and self.watch is None and graph_is_spent(tensor):
            self.drop()
        return self.features is not None


# Newest first, with a spare slot that reveals an overflow. Compiled code recompiles when a list's length or a value
# that it read changes, so it only ever shifts these tuples of fixed length.
_NO_TRAINING_PASSES = tuple(_Pass(None) for _ in range(MAX_TRAINING_PASSES + 1))
_NO_EVAL_PASSES = tuple(_Pass(None) for _ in range(MAX_EVAL_PASSES + 1))


def _tensors_with_gradients(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.requires_grad:
            yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_with_gradients(item)


def _drop_frozen_passes(slots: list[_Pass]) -> None:
    """No backward ever reaches a frozen layer, so its passes pile up, and would dilute the first one after it thaws."""
    has_graph = {slot: tensor.requires_grad for slot in slots if (tensor := tensor_of(slot.features)) is not None}
    if any(has_graph.values()):
        for slot in has_graph:
            if not has_graph[slot]:
                slot.drop()


class _Hook:
    """The part that sits on the layer. A copy is empty and does nothing until a `Capture` claims it."""

    def __init__(self) -> None:
        self.pooling: Pooling | None = None
        self.paused = False
        self.diverted: list[Reduced] | None = None
        self.clear(_NEVER_RAN)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hook, ()

    def clear(self, why_none: str) -> None:
        self.training_passes, self.eval_passes, self.why_none = _NO_TRAINING_PASSES, _NO_EVAL_PASSES, why_none

    def on_input(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        copy = self.on_call(layer, (), None, args[0] if args else next(iter(kwargs.values()), None))
        return ((copy, *args[1:]), kwargs) if args and copy is not None else None

    def on_output(self, layer: nn.Module, args: tuple[Any, ...], output: object) -> Any:
        return self.on_call(layer, args, None, output)

    def on_call(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None, output: object) -> Any:
        """Returns None, or in compiled code the copy of `output` that the model goes on with."""
        if self.pooling is None or _is_exporting() or torch.jit.is_tracing() or isinstance(output, fx.Proxy):
            return None
        if not CAN_READ_GRAPHS and torch.compiler.is_dynamo_compiling():
            _uniformity_regularizer_needs_a_newer_torch_for_one_graph(self, layer, args, kwargs, output)
            return None
        compiling = torch.compiler.is_compiling()
        if not compiling and in_func_transform():
            self.why_none = _TRANSFORMED
            return None
        copy = None
        if compiling and self.pooling.caps_gradient and torch.is_grad_enabled() and can_cap(output):
            copy, output = Fork.apply(output)
        # Pooled even if it is not kept: checkpointing needs the same operations in its second run as in its first.
        wanted = torch.is_grad_enabled() or self.diverted is not None
        features = self.pooling.reduce(output, args, kwargs) if wanted else None
        if self.paused:
            self.why_none = _PAUSED
        elif self.diverted is not None and features is not None:
            if not compiling and in_reentrant_checkpoint():
                raise RuntimeError(_REENTRANT)
            self.diverted.append(features)
        elif compiling:
            self._push(layer.training, None if features is None else _Pass(features))
        elif not in_backward():
            latest = _Pass(_REENTRANT) if in_reentrant_checkpoint() else None
            if features is not None:
                latest = _Pass(features)
                # The inputs too, since the loss may bypass the layer and still free the graph before it.
                inputs = [tensor for tensor in _tensors_with_gradients(args) if not tensor.is_leaf]
                latest.watch = BackwardWatch([*_tensors_with_gradients(output), *inputs], latest.drop)
            with _replica_lock:
                self._push(layer.training, latest)
        return copy

    def on_model_return(self, model: nn.Module, args: tuple[Any, ...], output: object) -> None:
        """Torch passes no output if the call raised. Checkpointing ends its repeated call by raising, too."""
        if output is None and torch.is_grad_enabled() and not self.paused and not in_backward():
            self.clear(_DISCARDED)

    def _push(self, training: bool, latest: _Pass | None) -> None:
        if training:
            self.eval_passes = _NO_EVAL_PASSES
        else:
            self.training_passes = _NO_TRAINING_PASSES
        self.why_none = _NO_GRADIENTS if latest is None else _BACKPROPAGATED
        if latest is not None and training:
            self.training_passes = (latest, *self.training_passes[:-1])
        elif latest is not None:
            self.eval_passes = (latest, *self.eval_passes[:-1])


class Capture:
    """The regularizer's side of the hook. Copied together with the model, it claims the copy's hook."""

    def __init__(self, layer: nn.Module, source: str, pooling: Pooling) -> None:
        self._hook = _Hook()
        self._hook.pooling = pooling
        if source == "input":
            handle = layer.register_forward_pre_hook(self._hook.on_input, with_kwargs=True)
        elif pooling.layout.mask_name is not None:
            handle = layer.register_forward_hook(self._hook.on_call, with_kwargs=True)
        else:
            handle = layer.register_forward_hook(self._hook.on_output)
        self._handles: list[RemovableHandle] = [handle]

    def pool_with(self, pooling: Pooling) -> None:
        if self._hook.pooling is not None:  # a removed hook stays off
            self._hook.pooling = pooling

    def discard_when_it_raises(self, model: nn.Module) -> None:
        self._handles.append(model.register_forward_hook(self._hook.on_model_return, always_call=True))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._hook, *copyable_handles(self._handles), self._hook.pooling

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._hook, *self._handles, self._hook.pooling = _migrations.pickled_capture(state)

    def __del__(self) -> None:
        self._switch_off()  # not removed: the collector may run while torch iterates over the layer's hooks

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._switch_off()

    def _switch_off(self) -> None:
        self._hook.pooling = None
        self._hook.clear(_REMOVED)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._hook.paused = self._hook.paused, True
        try:
            yield
        finally:
            self._hook.paused = before

    def divert(self, passes: list[Reduced] | None) -> None:
        """Until this is called with None, every pass goes into that list: also without gradients, or in backward."""
        self._hook.diverted = passes

    def pending(self) -> list[Reduced]:
        """The pending passes, oldest first, or an error that says why there are none."""
        passes: list[Reduced] = []
        for slots in (self._hook.training_passes, self._hook.eval_passes):
            filled = [slot for slot in slots if slot.features is not None]
            _drop_frozen_passes(filled)
            waiting = [slot.features for slot in reversed(filled) if slot is not slots[-1] and slot.is_pending()]
            passes += [features for features in waiting if features is not None]
            if slots[-1].is_pending():
                warnings.warn(
                    f"The layer ran more than {len(slots) - 1} times without reg() or backward(), and only the last "
                    f"{len(slots) - 1} passes count. Call reg() more often and add up the results, or run the passes "
                    "that should not count under torch.no_grad() or reg.paused().",
                    stacklevel=2,
                )
        if not passes:
            why = _REMOVED if self._hook.pooling is None else self._hook.why_none
            raise NoPassError(f"reg() has no pending forward pass: {why}")
        if any(features is _REENTRANT for features in passes):
            self.consume()
            raise NoPassError(_REENTRANT)
        # The replicas of nn.DataParallel finish in any order.
        return sorted(
            passes, key=lambda features: -1 if (tensor := tensor_of(features)) is None else tensor.get_device()
        )

    def consume(self) -> None:
        self._hook.clear(_CONSUMED)

    def discard(self) -> None:
        self._hook.clear(_DISCARDED)
