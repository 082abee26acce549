"""A private copy of the user's model, run with a separate row of weights for each task."""

import math

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.copying import copy_without_graphs
from uniform_prior._support.devices import trains_channels_last
from uniform_prior._support.torch_private import BatchNorm
from uniform_prior._support.wrappers import without_wrappers
from uniform_prior.tasks.search.head import find_head

_ROUNDING = 0.1  # generous, for TF32 and batch norm on a few images; a misread layout is off by about 1


class Archive:
    """The model as it is now, split into a body, which gives features, and a linear head.

    Weights are flat, (tasks, count), so that one optimizer trains every task's copy at once. The copy runs in at least
    float32, without dropout, and with batch norm on the statistics of each task's own images, as in the paper.

    Attributes:
        body: The weights θ of all but the head.
        head: The weights θ_fc of the head, or None if the model is a plain encoder.
        vectorized: Whether tasks run at once under `vmap`, which pays on a GPU, or one after the other.
        channels_last: Whether images enter in that layout, which convolutions hand on and are faster in.
    """

    def __init__(self, model: nn.Module, example: Tensor, *, ways: int, encoder: bool = False) -> None:
        self._model = _copy_for_search(model)
        parameter = next(self._model.parameters())
        self.device, self.dtype, self.ways = parameter.device, parameter.dtype, ways
        example = example.to(self.device, self.dtype)
        with without_autocast(self.device):
            self._head, self.width = find_head(self._model, example, ways=ways, encoder=encoder)
            in_head = set() if self._head is None else set(self._head.parameters())
            self._parameters = {name: p for name, p in self._model.named_parameters() if p not in in_head}
            self.body, self.head = self._flat_weights()
            self.choose_paths(example, vectorize=self.device.type != "cpu")

    def choose_paths(self, example: Tensor, *, vectorize: bool) -> None:
        """Takes each fast path on which the model gives the same features and, if gradients are on, runs backward."""
        self.vectorized = self.channels_last = False
        with torch.no_grad():
            expected = self._features(self.body, example)
        if vectorize:
            self.vectorized = True
            self.vectorized = self._reproduces(expected, example)
        if example.dim() == 4 and trains_channels_last(self.device) and _suits_channels_last(self._model):
            self.channels_last = True
            self.channels_last = self._reproduces(expected, example)

    def random_head(self, generator: torch.Generator) -> Tensor:
        """Glorot's initialization, as in Reptile. On the CPU."""
        weight = torch.rand(self.ways * self.width, generator=generator, device="cpu") * 2 - 1
        weight *= math.sqrt(6 / (self.ways + self.width))
        return torch.cat([weight, weight.new_zeros(self.ways)])

    def features(self, bodies: Tensor, images: Tensor) -> Tensor:
        """(tasks, count) and (tasks, images, ...) to (tasks, images, width)."""
        if len(images) == 1:
            return self._features(bodies.squeeze(0), self._arranged(images)[0])[None]
        if self.vectorized:
            return vmap(self._features)(bodies, self._arranged(images))
        return torch.cat([self.features(*task) for task in zip(bodies.split(1), images.split(1), strict=True)])

    def logits(self, heads: Tensor, features: Tensor) -> Tensor:
        """(tasks, count) and (tasks, images, width) to (tasks, images, ways)."""
        weights, biases = heads.split([self.ways * self.width, self.ways], dim=1)
        return torch.baddbmm(biases[:, None], features, weights.view(-1, self.ways, self.width).mT)

    def split(self, weights: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
        """For rows that hold a body and then a head: the features under the bodies, and the heads."""
        bodies, heads = weights.split([len(self.body), self.ways * (self.width + 1)], dim=1)
        return self.features(bodies, images), heads

    def classify(self, weights: Tensor, images: Tensor) -> Tensor:
        """The logits under such rows."""
        features, heads = self.split(weights, images)
        return self.logits(heads, features)

    def _flat_weights(self) -> tuple[Tensor, Tensor | None]:
        parts = [parameter.permute(_memory_order(parameter)).flatten() for parameter in self._parameters.values()]
        body = torch.cat([torch.empty(0, device=self.device, dtype=self.dtype), *parts])
        if self._head is None:
            return body, None
        bias = body.new_zeros(self.ways) if self._head.bias is None else self._head.bias
        return body, torch.cat([self._head.weight.flatten(), bias]).detach()

    def _features(self, body: Tensor, images: Tensor) -> Tensor:
        parts = body.split([parameter.numel() for parameter in self._parameters.values()]) if len(body) else ()
        weights = {name: _shaped_like(p, part) for (name, p), part in zip(self._parameters.items(), parts, strict=True)}
        if self._head is None:
            return functional_call(self._model, weights, (images,)).flatten(1)
        entering: list[Tensor] = []
        with self._head.register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0])):
            functional_call(self._model, weights, (images,))
        return entering[-1]

    def _arranged(self, images: Tensor) -> Tensor:
        """`vmap` makes the tasks the groups of one convolution, so they lie beside the channels."""
        if not self.channels_last:
            return images
        order = (0, 1, 3, 4, 2) if len(images) == 1 else (1, 3, 4, 0, 2)
        return torch.empty_permuted(images.shape, order, dtype=images.dtype, device=images.device).copy_(images)

    def _reproduces(self, expected: Tensor, example: Tensor) -> bool:
        bodies = self.body.repeat(2, 1).requires_grad_()
        try:
            for tasks in (1, 2) if self.vectorized else (1,):
                found = self.features(bodies[:tasks], example.expand(tasks, *example.shape))
                if found.requires_grad:
                    torch.autograd.grad(found.square().sum(), bodies)
        except RuntimeError:  # `view` on channels last; under vmap, control flow on values or a missing operation
            return False
        return bool((found[-1] - expected).norm() <= _ROUNDING * expected.norm())


def _suits_channels_last(model: nn.Module) -> bool:
    """Not with a 1x1 convolution on under 8 channels: if it is strided, torch 2.14 crashes the process on a CPU."""
    kernels = [parameter.shape for parameter in model.parameters() if parameter.dim() == 4]
    return bool(kernels) and not any(shape[1] < 8 and shape[2:] == (1, 1) for shape in kernels)


def _copy_for_search(model: nn.Module) -> nn.Module:
    model = without_wrappers(model)
    if next(model.parameters(), None) is None:
        raise ValueError("The search mutates and trains copies of the model, but the model has no parameters.")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("The search cannot swap the weights of a scripted model. Pass the nn.Module that it came from.")
    model = copy_without_graphs(model).eval()
    for module in model.modules():
        if isinstance(module, BatchNorm):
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
