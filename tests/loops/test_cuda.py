import pytest
import torch

from support import Net, assert_identical, assert_same_state, batch, regularizer

pytestmark = pytest.mark.cuda


def test_the_loss_and_its_gradient_equal_the_cpus():
    features = torch.randn(16, 8, dtype=torch.float64, requires_grad=True)
    losses = regularizer()(features), regularizer()(features.cuda()).cpu()
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, features) for loss in losses))


def test_after_the_first_call_the_host_never_waits_for_the_gpu():
    model = Net().cuda()
    reg = regularizer(model.body)
    images = batch(0, device="cuda")[0]
    (model(images).sum() + reg()).backward()
    random_state = torch.cuda.get_rng_state()
    torch.cuda.set_sync_debug_mode("error")
    try:
        (model(images).sum() + reg()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert reg.state_dict()["adam_steps"] == 2
    assert_identical(torch.cuda.get_rng_state(), random_state)


def test_a_mask_on_the_cpu_does_not_make_the_host_wait():
    tokens, mask = torch.randn(4, 5, 8, device="cuda", requires_grad=True), torch.ones(4, 5).tril()
    reg, twin = regularizer(), regularizer()
    assert_identical(reg(tokens, mask=mask), twin(tokens, mask=mask.cuda()))
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = reg(tokens, mask=mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(loss, twin(tokens, mask=mask.cuda()))


def test_a_resumed_run_continues_bit_for_bit_and_may_move_to_the_cpu():
    batches = torch.randn(4, 16, 8, device="cuda", requires_grad=True)
    unbroken, resumed = regularizer(), regularizer(seed=1)
    unbroken(batches[0])
    resumed.load_state_dict(unbroken.state_dict())
    for features in batches[1:]:
        assert_identical(resumed(features), unbroken(features))
    assert_same_state(resumed, unbroken)
    torch.testing.assert_close(resumed(batches[0].cpu()), unbroken(batches[0]).cpu())
