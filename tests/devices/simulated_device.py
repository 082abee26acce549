"""A device that computes on the CPU and is as strict as a Mac's GPU. It finds faults of placement, and times nothing.

Like any accelerator, it refuses to mix its tensors with the CPU's, and has a global generator of its own. Like MPS, it
has no float64 and no border padding in `grid_sample`, and its fused Adam ignores `found_inf`. It refuses the
operations that torch 2.6 lacks there, and batch norm's backward pass in channels last, which is reported wrong.

Importing this module changes torch for good, so it needs a process of its own.
"""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "simulated"
#: "uploads" are copies to the device, and "waits" are reads of its values by the host.
traffic = Counter()
_generator = torch.Generator().manual_seed(0)
_COPIES = {aten._to_copy, aten.copy_, aten.to}
_MISSING = {aten.index_copy, aten.index_copy_, aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa}
_TAKE_CPU_INDICES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class _Backend(_DummyBackendModule):
    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


_setup_privateuseone_for_python_backend(NAME, _Backend())
DEVICE = torch.device(NAME, 0)


class OnDevice(torch.Tensor):
    """Its values lie in CPU memory that hangs on its storage, so `.data = ...` moves them as on a real device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("The simulated device has no float64.")
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        wrapper.untyped_storage().memory = values.untyped_storage()
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"OnDevice({self.detach().cpu()})"

    def __reduce_ex__(self, protocol):
        return torch.Tensor.to, (self.detach().cpu(), DEVICE)

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))  # which says whether it is a parameter
        return twin


class Factories(TorchDispatchMode):
    """Catches the operations that name the device but take none of its tensors."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _is_ours(value):
    if isinstance(value, torch.Tensor):
        value = value.device
    return isinstance(value, torch.device) and value.type == NAME


def _on_cpu(value):
    if not _is_ours(value):
        return value
    if isinstance(value, torch.device):
        return torch.device("cpu")
    memory = value.untyped_storage().memory
    return torch.empty(0, dtype=value.dtype, device="cpu").set_(
        memory, value.storage_offset(), value.shape, value.stride()
    )


def _run(operation, args, kwargs):
    leaves = tree_leaves((args, kwargs))
    if not any(map(_is_ours, leaves)):
        return operation(*args, **kwargs)
    packet = operation.overloadpacket
    devices = [leaf for leaf in leaves if isinstance(leaf, torch.device)]
    lands_here = _is_ours(args[0]) if packet is aten.copy_ else not devices or _is_ours(devices[0])
    _check(operation, args, kwargs, lands_here)
    if packet is aten._fused_adam_ and "found_inf" in kwargs:
        kwargs = kwargs | {"found_inf": None}

    cpu_args, cpu_kwargs = tree_map(_on_cpu, (args, kwargs))
    if packet is aten.to and lands_here != _is_ours(args[0]):
        cpu_args = (cpu_args[0].clone(), *cpu_args[1:])
    if torch.Tag.nondeterministic_seeded in operation.tags:
        with torch.random.fork_rng([]):
            torch.set_rng_state(_generator.get_state())
            result = operation(*cpu_args, **cpu_kwargs)
            _generator.set_state(torch.get_rng_state())
    else:
        result = operation(*cpu_args, **cpu_kwargs)

    given = {id(twin): leaf for twin, leaf in zip(tree_leaves((cpu_args, cpu_kwargs)), leaves, strict=True)}

    def back(value):
        if not isinstance(value, torch.Tensor):
            return value
        if (original := given.get(id(value))) is None:
            return OnDevice(value) if lands_here else value
        if _is_ours(original) and (original.shape, original.stride()) != (value.shape, value.stride()):
            original.data = OnDevice(value)  # reshaped in place
        return original

    return tree_map(back, result)


def _check(operation, args, kwargs, lands_here):
    packet = operation.overloadpacket
    if packet in _COPIES:
        source = args[1] if packet is aten.copy_ else args[0]
        if isinstance(source, torch.Tensor) and _is_ours(source) != lands_here:
            traffic["uploads" if lands_here else "waits"] += 1
        return
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
        traffic["waits"] += packet is not aten.index or any(i is not None and i.dtype == torch.bool for i in args[1])
    if "device" in kwargs:  # as in zeros_like
        return
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operation} got a CPU generator for a tensor on the device.")
    if packet in _MISSING:
        raise NotImplementedError(f"The simulated device has no {packet}.")
    if packet is aten.native_batch_norm_backward and args[1].dim() == 4 and not args[1].is_contiguous():
        raise RuntimeError("The simulated device cannot train batch norm in channels last.")
    if packet is aten.grid_sampler_2d and args[3] == 1:
        raise RuntimeError("The simulated device has no border padding.")
    operands = (args[0], args[2:]) if packet in _TAKE_CPU_INDICES and _is_ours(args[0]) else (args, kwargs)
    written = args[0] if operation._schema.is_mutable else None
    for operand in tree_leaves(operands):
        if (
            isinstance(operand, torch.Tensor)
            and not _is_ours(operand)
            and ((operand.numel() and operand.dim()) or operand is written)
        ):
            raise RuntimeError(f"{operation} got tensors on both the CPU and the device.")


# torch.tensor() and indexing by a list turn Python's dispatch off, and need these two.
_library = torch.library.Library("aten", "IMPL")
_library.impl(
    "empty_strided",
    lambda size, stride, dtype=None, **_: OnDevice(torch.empty_strided(size, stride, dtype=dtype, device="cpu")),
    "PrivateUse1",
)
_library.impl("_copy_from", lambda source, target, *_: _run(aten.copy_.default, (target, source), {}), "PrivateUse1")
