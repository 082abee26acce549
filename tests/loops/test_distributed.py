import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from own_divergence import DriftingAcrossRanks
from support import FSDP_RUNS_ON_CPU, Net, assert_close_state, assert_identical, batch, regularizer, torchrun, train
from uniform_prior import Quantile

pytestmark = pytest.mark.xdist_group("two ranks")
needs_fsdp = pytest.mark.skipif(not FSDP_RUNS_ON_CPU, reason="this torch's FSDP2 does not run on a CPU")
FSDP = [pytest.param(case, marks=needs_fsdp) for case in ("fsdp layer", "fsdp root")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(Path(__file__).with_name("two_ranks.py"), folder)
    return [torch.load(folder / f"{rank}.pt", weights_only=True) for rank in range(2)]


@pytest.mark.parametrize("case", ["ddp", "resumed", "bad batch", *FSDP])
def test_the_discriminator_is_identical_on_all_ranks(ranks, case):
    assert_identical(ranks[0][case]["state"], ranks[1][case]["state"])


def test_a_gradient_ratio_on_one_rank_changes_nothing(ranks):
    assert_identical(ranks[0]["measured"]["state"], ranks[0]["ddp"]["state"])


def test_ranks_draw_different_prior_samples(ranks):
    assert not torch.equal(ranks[0]["ddp"]["samples"][0], ranks[1]["ddp"]["samples"][0])


def test_a_users_divergence_has_one_state_on_all_ranks(ranks):
    assert_identical(ranks[0]["drifting"]["state"], ranks[1]["drifting"]["state"])
    assert ranks[0]["drifting"]["loss"] != ranks[1]["drifting"]["loss"]


def test_a_users_divergence_across_ranks_equals_one_process(ranks):
    model = Net()
    reg = regularizer(model.body, divergence=DriftingAcrossRanks())
    model(batch(0, size=8)[0])
    (loss := reg()).backward()
    expected = {"loss": loss.detach(), "gradient": model.stem.weight.grad, "state": reg.state_dict()}
    for rank in ranks:
        torch.testing.assert_close(rank["drifting across ranks"], expected)


class ReplayedPrior:
    def __init__(self, samples):
        self.samples = iter(samples)

    def icdf(self, levels):
        return next(self.samples) if levels.dim() else levels


@pytest.mark.parametrize("case", ["ddp", *FSDP])
def test_two_ranks_equal_one_process_on_the_whole_batch(ranks, case):
    samples = map(torch.cat, zip(*(rank["ddp"]["samples"] for rank in ranks), strict=True))
    model = Net()
    model.reg = regularizer(model.body, prior=ReplayedPrior(samples))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        images, labels = batch(step, size=8)
        optimizer.zero_grad()
        (F.cross_entropy(model(images), labels) + model.reg()).backward()
        optimizer.step()
    torch.testing.assert_close(ranks[0][case]["state"], model.state_dict(), rtol=1e-4, atol=1e-5)


def test_uneven_ranks_get_the_loss_and_the_gradient_of_the_whole_batch(ranks):
    model = Net()
    loss = regularizer(divergence=Quantile())(model.features(batch(0, size=8)[0]))
    loss.backward()
    for rank in ranks:
        torch.testing.assert_close(rank["Quantile"]["loss"], loss.detach())
        torch.testing.assert_close(rank["Quantile"]["gradient"], model.stem.weight.grad)


def test_a_rank_may_measure_its_own_batch_alone(ranks):
    loss = regularizer(divergence=Quantile())(Net().features(batch(0, size=8)[0][1:]))
    torch.testing.assert_close(ranks[1]["own batch"]["loss"], loss.detach())


def test_a_resumed_run_continues_bit_for_bit(ranks):
    assert_identical(ranks[1]["resumed"]["state"], ranks[1]["ddp"]["state"])


def test_all_ranks_skip_the_update_when_one_sees_nan(ranks):
    state = ranks[0]["bad batch"]["state"]
    assert (state["reg.steps"], state["reg.adam_steps"]) == (4, 3)
    assert all(tensor.isfinite().all() for tensor in state.values())


def test_passes_from_several_threads_all_count():
    model = Net()
    reg = regularizer(model.body)
    images = batch(0, size=32)[0]
    threads = [threading.Thread(target=model, args=(piece,)) for piece in images.chunk(16)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(reg(), regularizer()(model.features(images)))


@pytest.mark.cuda
def test_data_parallel_counts_all_replicas():
    devices = [0, 1] if torch.cuda.device_count() > 1 else [0, 0]
    runs = []
    for parallel in (False, True):
        torch.manual_seed(0)
        model = Net().cuda()
        reg = regularizer(model.body)
        wrapped = torch.nn.DataParallel(model, devices) if parallel else model
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            train(wrapped, lambda *_, reg=reg: reg(), range(4), device="cuda")
        runs.append(torch.nn.ModuleList([model, reg]))
    assert_close_state(*runs, 1e-4)
