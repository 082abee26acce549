import torch
from hypothesis import given
from hypothesis import strategies as st

from common.harness import Batches


@given(count=st.integers(1, 40), size=st.integers(1, 50), step=st.integers(0, 30))
def test_a_batch_depends_on_its_step_alone_and_an_epoch_repeats_nothing(count, size, step):
    batches = Batches(count, size, seed=1)
    drawn = [batches[index] for index in range(max(step + 1, batches.per_epoch))]
    assert torch.equal(drawn[step], Batches(count, size, seed=1)[step])
    assert len(torch.cat(drawn[: batches.per_epoch]).unique()) == count - count % min(size, count)


def test_seeds_streams_and_epochs_differ():
    orders = [Batches(20, 20, seed=seed, stream=stream)[step] for seed, stream, step in torch.eye(4, 3).long().tolist()]
    assert len({tuple(order.tolist()) for order in orders}) == 4
