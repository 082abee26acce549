"""Each private name of torch that the library reads still means what the library takes it to mean."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from support import needs_one_graph
from uniform_prior._support import torch_private as private


def leaf():
    return torch.ones(3, requires_grad=True)


def test_in_backward():
    seen, tensor = [], leaf()
    tensor.register_hook(lambda _: seen.append(private.in_backward()))
    tensor.sum().backward()
    assert (seen, private.in_backward()) == ([True], False)


def test_in_reentrant_checkpoint():
    seen = []

    def function(tensor):
        seen.append(private.in_reentrant_checkpoint())
        return tensor * 2

    for reentrant in (True, False):
        checkpoint(function, leaf(), use_reentrant=reentrant)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            function(leaf())
    assert seen == [True, False, False, False]


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_in_func_transform(transform):
    seen = []
    transform(lambda tensor: seen.append(private.in_func_transform()) or tensor.sum())(torch.ones(3))
    assert (seen, private.in_func_transform()) == ([True], False)


def test_map_tensors():
    nested = ({"first": torch.ones(2), "name": "kept"}, [torch.ones(3), None])
    assert private.map_tensors(len, nested) == ({"first": 2, "name": "kept"}, [3, None])


def test_after_this_backward():
    events, first = [], leaf()
    second = first * 2
    second.register_hook(lambda _: private.after_this_backward(lambda: events.append("after")))
    first.register_hook(lambda _: events.append("last gradient"))
    second.sum().backward()
    assert events == ["last gradient", "after"]


@pytest.mark.parametrize("view", [False, True])
def test_a_backward_watch_waits_until_the_graph_is_freed(view):
    class Counter:
        calls = 0

        def count(self):
            self.calls += 1

    counter, tensor = Counter(), (leaf() * 2)[:] if view else leaf() * 2
    watch = private.BackwardWatch([tensor], counter.count)
    loss = tensor.relu_().sum()
    loss.backward(retain_graph=True)
    assert counter.calls == 0
    loss.backward()
    assert counter.calls == 1
    del watch


@needs_one_graph
def test_graph_is_spent():
    tensor = leaf().exp().sum()
    tensor.backward(retain_graph=True)
    assert not private.graph_is_spent(tensor)
    tensor.backward()
    assert private.graph_is_spent(tensor)


def test_graphs_can_be_read_on_a_recent_torch():
    if torch.__version__ < "2.13":
        pytest.skip("older releases may lack it")
    assert private.CAN_READ_GRAPHS


def test_batch_norm():
    norms = (nn.BatchNorm1d(2), nn.BatchNorm3d(2), nn.SyncBatchNorm(2), nn.InstanceNorm2d(2))
    assert [isinstance(norm, private.BatchNorm) for norm in norms] == [True, True, True, False]


def test_is_replica():
    layer = nn.Linear(2, 2)
    assert private.is_replica(layer._replicate_for_data_parallel())  # what nn.DataParallel calls, on GPUs alone
    assert not private.is_replica(layer)


def test_inside_compiled():
    model = nn.Sequential(nn.Linear(2, 2))
    assert private.inside_compiled(torch.compile(model, backend="eager")) is model
    assert private.inside_compiled(model) is None
