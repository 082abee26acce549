import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support import Net, assert_same_state, batch, regularizer, train


class Checkpointed(Net):
    reentrant = False

    def forward(self, images):
        return checkpoint(super().forward, images.requires_grad_(), use_reentrant=self.reentrant)


@pytest.mark.parametrize("pool", ["auto", lambda maps: maps.square().mean((2, 3))], ids=["auto", "saves tensors"])
def test_non_reentrant_checkpointing_changes_nothing(pool):
    runs = []
    for kind in (Net, Checkpointed):
        torch.manual_seed(0)
        model = kind()
        reg = regularizer(model.body, pool=pool)

        def extra_loss(step, images, model=model, reg=reg):
            with reg.paused():  # recomputed in backward, when the pause is over
                unregularized = model(images.detach() * 2).mean()
            return unregularized + (0 if step == 1 else reg())

        train(model, extra_loss, range(4))
        runs.append(torch.nn.ModuleList([model, reg]))
    assert_same_state(*runs)


def test_reentrant_checkpointing_names_the_other_mode():
    model = Checkpointed()
    model.reentrant = True
    reg = regularizer(model.body)
    for _ in range(2):
        output = model(batch(0)[0])
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            reg()
        output.sum().backward()


def test_a_call_inside_a_checkpointed_function_is_refused():
    model = Net()
    reg = regularizer(model.body)
    with pytest.raises(RuntimeError, match=r"checkpointed function.*Call it outside"):
        checkpoint(lambda images: model(images).sum() + reg(), batch(0)[0], use_reentrant=False).backward()


def test_a_reentrant_pass_beside_a_plain_one_is_not_lost_in_silence():
    model = Net()
    reg = regularizer(model.body)
    images = batch(0)[0].requires_grad_()
    model(images), checkpoint(model, images, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        reg()
