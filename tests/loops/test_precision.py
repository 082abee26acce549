import pytest
import torch
import torch.nn.functional as F

from support import Net, assert_identical, assert_same_state, batch, gradients, regularizer

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_one_long_autocast_the_discriminator_is_float32_and_never_stale(device, dtype):
    model = Net().to(device)
    reg, outside = regularizer(model.body), regularizer()
    seen = []
    model.body.register_forward_hook(lambda _, __, maps: seen.append(maps.mean((2, 3), dtype=torch.float32)))
    with torch.autocast(device, dtype):
        losses = [(model(batch(step, device=device)[0]), reg())[1] for step in range(4)]
    assert_identical(losses, [outside(features) for features in seen])
    assert_same_state(reg, outside)
    assert losses[0].dtype == reg.state_dict()["discriminator"].dtype == torch.float32


@pytest.mark.parametrize("device", DEVICES)
def test_a_grad_scaler_scales_the_term_skips_a_bad_step_and_goes_on(device):
    def run(scaled):
        torch.manual_seed(0)
        model = Net().to(device)
        reg = regularizer(model.body)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler(device, init_scale=256.0, enabled=scaled)
        for step in range(5):
            images, labels = batch(step, device=device)
            if step == 2:
                images[0] = float("nan")
            with torch.autocast(device, torch.float16, enabled=scaled):
                loss = F.cross_entropy(model(images), labels) + reg()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            if scaled or step != 2:
                scaler.step(optimizer)
            scaler.update()
        return model, reg, scaler

    (model, reg, scaler), (plain, _, _) = run(True), run(False)
    assert scaler.get_scale() == 128
    assert reg.state_dict()["adam_steps"] == 4
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casting_the_model_never_lowers_the_discriminators_precision(dtype):
    def step(model, dtype):
        model.zero_grad()
        model(batch(0)[0].to(dtype))
        model.reg().backward()
        return [gradient.float() for gradient in gradients(model.stem)]

    models = [Net(), Net()]
    models[1].load_state_dict(models[0].state_dict())
    for model in models:
        model.reg = regularizer(model.body)
        step(model, torch.float32)
    cast, plain = models[0].to(dtype), models[1]
    torch.testing.assert_close(step(cast, dtype), step(plain, torch.float32), rtol=0.05, atol=1e-3)
    assert cast.reg.state_dict()["discriminator"].dtype == torch.promote_types(dtype, torch.float32)
