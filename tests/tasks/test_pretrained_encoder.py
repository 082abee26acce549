"""An encoder that has learned something keeps it, and a new one learns at the full rate."""

import copy

import pytest
import timm
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn

from encoder_runs import IMAGES, interrupt, network, trained
from support import assert_same_state
from uniform_prior import ImageFiles, embed
from uniform_prior.evaluation import few_shot
from uniform_prior.tasks import Augmentation, ConvEncoder
from uniform_prior.tasks.encoder.pretrained import is_pretrained

DIGITS, LABELS = map(torch.tensor, load_digits(return_X_y=True))
DIGITS = DIGITS.float().view(-1, 1, 8, 8) / 16


def new_encoder():
    torch.manual_seed(0)
    first = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*first, nn.Linear(288, 64), nn.BatchNorm1d(64), nn.ReLU())


@pytest.fixture(scope="module")
def learned():
    model = nn.Sequential(new_encoder(), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for rows in torch.randint(1000, (100, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(DIGITS[rows]), LABELS[rows]).backward()
        optimizer.step()
    optimizer.zero_grad()
    return model[0]


@pytest.fixture
def encoder(learned):
    return copy.deepcopy(learned)


def accuracy(encoder):
    return 100 * few_shot(embed(encoder, [DIGITS[1000:]])[0], LABELS[1000:], ways=10, tasks=100)["accuracy"]


def test_training_it_as_a_new_one_harms_a_pretrained_encoder(learned, encoder):
    assert accuracy(trained(encoder, 300, DIGITS[:1000], pretrained=False)) < accuracy(learned) - 1


@pytest.mark.parametrize("steps", [10, 300])
def test_by_default_it_is_no_worse_after_a_run_of_any_length(learned, encoder, steps):
    assert accuracy(trained(encoder, steps, DIGITS[:1000])) > accuracy(learned) - 0.5
    assert 0 < (encoder[4].weight - learned[4].weight).norm() < 0.002 * learned[4].weight.norm()
    assert all(map(torch.equal, encoder.buffers(), learned.buffers()))
    assert all(part.training for part in encoder.modules())


def test_a_new_encoder_gets_the_full_rate_and_new_statistics():
    assert_same_state(trained(new_encoder()), trained(new_encoder(), lr=1e-3, pretrained=False))


def test_the_user_decides_the_rate_and_the_kind(learned, encoder):
    trained(encoder, lr=0.01)
    assert (encoder[4].weight - learned[4].weight).norm() > 0.05 * learned[4].weight.norm()
    assert all(map(torch.equal, encoder.buffers(), learned.buffers()))
    assert trained(new_encoder(), pretrained=True)[1].num_batches_tracked == 0


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet", "test_nfnet"])
def test_timms_new_models_count_as_new(name):
    assert not is_pretrained(timm.create_model(name, num_classes=0))


@pytest.mark.parametrize("start", [nn.init.orthogonal_, nn.init.uniform_, nn.init.zeros_, nn.init.eye_])
def test_other_ways_to_start_count_as_new(start):
    layer = nn.Linear(100, 300)
    start(layer.weight)
    assert not is_pretrained(layer)


def test_small_new_encoders_count_as_new():
    assert not any(is_pretrained(network(seed)) or is_pretrained(ConvEncoder()) for seed in range(20))


def test_only_the_layers_that_training_can_disturb_count(encoder):
    assert is_pretrained(nn.Sequential(encoder, nn.Linear(64, 16)))
    assert not is_pretrained(nn.Sequential(encoder.requires_grad_(False), nn.Linear(64, 16)))
    assert is_pretrained(nn.Sequential(nn.Conv2d(1, 1, 1), encoder))  # as for an adapter


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
def test_published_weights_count_as_pretrained(name):
    assert is_pretrained(timm.create_model(name, pretrained=True, num_classes=0))


@pytest.mark.parametrize("new", [False, True])
def test_a_resumed_run_goes_on_as_it_began_whatever_the_weights_are_now(learned, tmp_path, new):
    def run(pretrained, checkpoint=None, views=100):
        calls = iter(range(views))

        def augment(images):
            return interrupt() if next(calls, None) is None else Augmentation.for_photos()(images)

        start = copy.deepcopy(learned) if pretrained else new_encoder()
        return trained(start, 6, augment=augment, checkpoint=checkpoint, save_every=2)

    with pytest.raises(KeyboardInterrupt):
        run(not new, tmp_path / "run.pt", views=8)
    assert_same_state(run(new, tmp_path / "run.pt"), run(not new))


@pytest.mark.parametrize("change", [{"lr": 1e-3}, {"pretrained": False}])
def test_a_checkpoint_of_the_gentle_run_is_refused_for_another(encoder, tmp_path, change):
    trained(encoder, checkpoint=tmp_path / "run.pt")
    with pytest.raises(ValueError, match=f"another run.*{next(iter(change))} was"):
        trained(encoder, checkpoint=tmp_path / "run.pt", **change)


def test_a_pretrained_model_keeps_its_own_image_size(tmp_path):
    for index, image in enumerate((255 * IMAGES[:12, 0]).byte()):
        Image.fromarray(image.numpy()).save(tmp_path / f"{index:02}.png")
    model, sides = timm.create_model("test_resnet", num_classes=0), []
    trained(model, 1, ImageFiles(tmp_path, 16), pretrained=True)
    model.register_forward_pre_hook(lambda _, given: sides.append(given[0].shape[-1]))
    embed(model, ImageFiles(tmp_path))
    assert set(sides) == {160}
