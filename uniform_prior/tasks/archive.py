"""A private copy of the user's model, run with a separate row of weights for each task."""

import math

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap
from torch.nn.modules.batchnorm import _BatchNorm

from uniform_prior._copying import copy_without_graphs
from uniform_prior._wrappers import without_wrappers
from uniform_prior.tasks.head import find_head
from uniform_prior.tasks.outline import outline


class Archive:
    """The model as it is now, split into a body, which gives features, and a linear head.

    Weights are flat, (tasks, count), so that one optimizer trains every task's copy at once. The copy runs in at least
    float32, without dropout, and with batch norm on the statistics of each task's own images, as in the paper.

    Attributes:
        body: The weights θ of all but the head.
        head: The weights θ_fc of the head, or None if the model is a plain encoder.
        vectorized: Whether tasks run at once under `vmap`, which pays on a GPU, or one after the other.
    """

    def __init__(self, model: nn.Module, example: Tensor, *, ways: int, encoder: bool = False) -> None:
        self._model = _copy_for_search(model)
        parameter = next(self._model.parameters())
        self.device, self.dtype, self.ways = parameter.device, parameter.dtype, ways
        example = example.to(self.device, self.dtype)
        self._head, self.width = find_head(self._model, example, ways=ways, encoder=encoder)

        in_head = set() if self._head is None else set(self._head.parameters())
        self._parameters = {name: p for name, p in self._model.named_parameters() if p not in in_head}
        self.body, self.head = self.flatten(dict(self._model.named_parameters()))
        self.vectorized = self.device.type != "cpu" and self._can_vectorize(example)

    @torch.no_grad()
    def follow(self, model: nn.Module) -> None:
        """Takes over the current weights and buffers of the model that it was made from."""
        live = _tensors(without_wrappers(model))
        for name, tensor in _tensors(self._model).items():
            tensor.copy_(live[name])
        self.body, self.head = self.flatten(dict(self._model.named_parameters()))

    def flatten(self, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """One tensor for each of the model's parameters, by name, laid out as `body` and `head` are."""
        parts = [tensors[name].permute(_memory_order(p)).flatten() for name, p in self._parameters.items()]
        body = torch.cat([torch.empty(0, device=self.device, dtype=self.dtype), *parts]).detach()
        if self._head is None:
            return body, None
        prefix = next(name and f"{name}." for name, module in self._model.named_modules() if module is self._head)
        weight = tensors.get(f"{prefix}weight", self._head.weight)  # a parametrized weight goes by other names
        bias = tensors.get(f"{prefix}bias", weight.new_zeros(self.ways))
        return body, torch.cat([weight.flatten(), bias]).detach()

    def random_head(self, generator: torch.Generator) -> Tensor:
        """Glorot's initialization, as in Reptile."""
        weight = torch.rand(self.ways * self.width, generator=generator, device="cpu") * 2 - 1
        weight *= math.sqrt(6 / (self.ways + self.width))
        return torch.cat([weight, weight.new_zeros(self.ways)]).to(self.device, self.dtype)

    def features(self, bodies: Tensor, images: Tensor) -> Tensor:
        """(tasks, count) and (tasks, images, ...) to (tasks, images, width)."""
        if self.vectorized:
            return vmap(self._features)(bodies, images)
        return torch.stack([self._features(*task) for task in zip(bodies, images, strict=True)])

    def logits(self, heads: Tensor, features: Tensor) -> Tensor:
        """(tasks, count) and (tasks, images, width) to (tasks, images, ways)."""
        weights, biases = heads.split([self.ways * self.width, self.ways], dim=1)
        return torch.baddbmm(biases[:, None], features, weights.view(-1, self.ways, self.width).mT)

    def _features(self, body: Tensor, images: Tensor) -> Tensor:
        parts = body.split([parameter.numel() for parameter in self._parameters.values()]) if len(body) else ()
        weights = {name: _shaped_like(p, part) for (name, p), part in zip(self._parameters.items(), parts, strict=True)}
        if self._head is None:
            return functional_call(self._model, weights, (images,)).flatten(1)
        entering: list[Tensor] = []
        with self._head.register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0])):
            functional_call(self._model, weights, (images,))
        return entering[-1]

    def _can_vectorize(self, example: Tensor) -> bool:
        try:
            vmap(self._features)(self.body.expand(2, -1), example.expand(2, *example.shape))
        except RuntimeError:  # control flow on values, or an operation that vmap lacks
            return False
        return True


class ArchiveKeeper:
    """One archive from call to call. The model is copied again only when more than its weights has changed."""

    def __init__(self) -> None:
        self._kept: tuple[object, Archive] | None = None

    def current(self, model: nn.Module, example: Tensor, *, ways: int, encoder: bool) -> Archive:
        key = outline(model), example.shape[1:], ways, encoder
        with torch.inference_mode(False):  # it outlives the caller's mode
            if self._kept is not None and self._kept[0] == key:
                self._kept[1].follow(model)
            else:
                self._kept = key, Archive(model, example, ways=ways, encoder=encoder)
        return self._kept[1]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _copy_for_search(model: nn.Module) -> nn.Module:
    model = without_wrappers(model)
    if next(model.parameters(), None) is None:
        raise ValueError("The search mutates and trains copies of the model, but the model has no parameters.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("The search cannot swap the weights of a scripted model. Pass the nn.Module that it came from.")
    model = copy_without_graphs(model).eval()
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.running_mean = module.running_var = None
            module.track_running_stats = False  # which is all that torchmeta's looks at
    model.to(torch.promote_types(next(model.parameters()).dtype, torch.float32))
    for parameter in model.parameters():
        parameter.requires_grad = False
    return model


def _memory_order(parameter: Tensor) -> list[int]:
    # A lone channel ties with the width's stride. It goes last, or a grey model would lose channels last.
    return sorted(range(parameter.dim()), key=lambda dim: (-parameter.stride()[dim], parameter.shape[dim] == 1))


def _shaped_like(parameter: Tensor, flat: Tensor) -> Tensor:
    """With the parameter's strides too, so that a channels-last model keeps its speed."""
    order = _memory_order(parameter)
    shaped = flat.view([parameter.shape[dim] for dim in order])
    return shaped if order == sorted(order) else shaped.permute([order.index(dim) for dim in range(len(order))])
