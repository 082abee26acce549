"""Deep copies of models as users hold them."""

import copy

from torch import Tensor, nn


def copy_without_graphs(model: nn.Module) -> nn.Module:
    """deepcopy refuses tensors with a graph, such as kept features or weights that weight_norm and prune compute."""
    held = (value for module in model.modules() for value in vars(module).values() if isinstance(value, Tensor))
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf})
