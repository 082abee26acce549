import copy
import random

import pytest
import timm
import torch
import transformers
from lightly.loss import NTXentLoss
from PIL import Image
from torch import nn
from torchvision.transforms import Normalize

import encoder_runs
from encoder_runs import IMAGES, network, regularized_run, trained
from support import assert_identical, assert_same_state, torchrun
from uniform_prior import FeatureL2, ImageFiles, UniformityRegularizer, embed, train_encoder
from uniform_prior.tasks.encoder import recipe
from uniform_prior.tasks.encoder.learner import TEMPERATURE, contrastive_loss


def test_the_loss_is_lightlys():
    features = torch.randn(12, 5)
    torch.testing.assert_close(contrastive_loss(features), NTXentLoss(TEMPERATURE)(*features.chunk(2)))


def test_the_seed_decides_all_and_the_global_generators_stay():
    before = torch.get_rng_state(), random.getstate()
    first = trained(seed=1)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]
    torch.manual_seed(9)
    assert_same_state(trained(seed=1), first)
    assert not torch.equal(trained(seed=2)(IMAGES), first(IMAGES))


def test_a_users_encoder_is_trained_in_place_and_otherwise_comes_back_as_it_was():
    encoder = network().eval()
    encoder[0].requires_grad_(False)
    encoder[5].weight.grad = gradient = torch.ones(8, 144)
    start = copy.deepcopy(encoder)
    assert trained(encoder) is encoder
    assert not any(module.training for module in encoder.modules())
    assert encoder[5].weight.grad is gradient
    assert gradient.eq(1).all()
    assert encoder[5].bias.grad is None
    assert_same_state(encoder[0], start[0])
    assert not torch.equal(encoder[5].weight, start[5].weight)
    assert encoder[1].num_batches_tracked == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.float16)])
def test_the_callers_mode_changes_nothing(mode):
    encoder = network()
    with mode():
        trained(encoder)
    assert_same_state(encoder, trained(network()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_loss_falls_in_any_precision(dtype, autocast):
    def shifted(images):
        return images + 3 * torch.randn(len(images), 1, 1, 1)

    def loss():
        torch.manual_seed(0)
        return contrastive_loss(embed(encoder, [shifted(IMAGES.repeat(2, 1, 1, 1)).to(dtype)])[0])

    encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 16)).to(dtype)
    before = loss()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        trained(encoder, 40, augment=shifted, lr=0.01)
    assert encoder[1].weight.dtype == dtype
    assert loss() < before / 2


@pytest.mark.filterwarnings("ignore:The encoder has collapsed")  # the means of noise are alike
def test_maps_are_pooled_and_lazy_layers_are_built():
    encoder = trained(nn.Sequential(nn.LazyConv2d(8, 3), nn.LazyBatchNorm2d()))
    assert encoder[1].num_batches_tracked == 3
    assert_same_state(trained(nn.Sequential(nn.LazyConv2d(8, 3), nn.LazyBatchNorm2d())), encoder)


@pytest.mark.parametrize("on_a_layer", [False, True])
def test_a_regularizer_acts(on_a_layer):
    def size(weight):
        encoder = network()
        reg = UniformityRegularizer(encoder[5] if on_a_layer else None, weight=weight, divergence=FeatureL2())
        return trained(encoder, 10, regularizer=reg, lr=0.003)(IMAGES).square().mean()

    assert size(1000) < size(0) / 2


def test_files_train_as_their_pixels_do_and_a_damaged_one_is_named_first(tmp_path, monkeypatch):
    for index, image in enumerate((255 * IMAGES[:12, 0]).byte()):
        Image.fromarray(image.numpy()).save(tmp_path / f"{index:02}.png")
    files = ImageFiles(tmp_path, size=8)
    expected = trained(images=(255 * IMAGES[:12]).byte())
    assert_same_state(trained(images=files), expected)
    with monkeypatch.context() as patch:
        patch.setattr(recipe, "_MOST_BYTES_HELD", 0)  # as for a set that is too large to hold
        assert_same_state(trained(images=files), expected)
    (tmp_path / "05.png").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"05\.png"):
        trained(images=files, checkpoint=tmp_path / "run.pt")
    assert not (tmp_path / "run.pt").exists()


def small_timm_model():
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=0, pretrained_cfg_overlay={"mean": (0.2, 0.4, 0.6)})


@pytest.fixture
def photos(tmp_path):
    for index, image in enumerate((255 * torch.rand(12, 16, 16, 3)).byte()):
        Image.fromarray(image.numpy()).save(tmp_path / f"{index:02}.png")
    return ImageFiles(tmp_path, size=16)


@pytest.mark.parametrize("kind", ["files", "PIL", "bytes"])
def test_a_timm_model_learns_from_files_as_embed_will_show_them(photos, kind):
    in_bytes = (255 * torch.stack(list(photos))).round().byte()
    images = {"files": photos, "PIL": [Image.open(path) for path in photos.paths], "bytes": in_bytes}[kind]
    encoder, config = trained(small_timm_model(), images=images), small_timm_model().pretrained_cfg
    by_hand = trained(nn.Sequential(Normalize(config["mean"], config["std"]), small_timm_model()), images=photos)
    assert_same_state(encoder, by_hand[1])
    torch.testing.assert_close(embed(encoder, images)[0], embed(by_hand, photos)[0])


def test_the_loss_sees_the_embedding_that_embed_gives(photos):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(image_size=16, patch_size=8, projection_dim=12, **sizes)
    clip, widths = transformers.CLIPVisionModelWithProjection(config), []
    reg = UniformityRegularizer(divergence=FeatureL2())
    reg.register_forward_pre_hook(lambda _, given: widths.append(given[0].shape[1]))
    trained(clip, 1, photos, regularizer=reg)
    assert widths == [embed(clip, photos)[0].shape[1]] == [12]


def test_a_run_that_began_unnormalised_goes_on_so_and_no_other(photos, tmp_path):
    pixels = torch.stack(list(photos))
    first = trained(small_timm_model(), images=pixels, checkpoint=tmp_path / "plain.pt")
    with pytest.warns(UserWarning, match=r"began with images in \[0, 1\]"):
        assert_same_state(trained(small_timm_model(), images=photos, checkpoint=tmp_path / "plain.pt"), first)
    trained(small_timm_model(), images=photos, checkpoint=tmp_path / "normalised.pt")
    with pytest.raises(ValueError, match="it normalised the images"):
        trained(small_timm_model(), images=pixels, checkpoint=tmp_path / "normalised.pt")


def test_two_ranks_agree_and_resume(tmp_path):
    torchrun(encoder_runs.__file__, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert "another run" in first.pop("error") == second.pop("error")
    assert_identical(first, second)
    assert_identical(first["resumed"], first["whole"])
    assert not torch.equal(first["whole"][0]["5.weight"], regularized_run(None)[0]["5.weight"])


class Narrowed(nn.Sequential):
    def __init__(self, keep):
        super().__init__(nn.Flatten(), nn.Linear(64, 8))
        self.keep = keep

    def forward(self, images):
        return self.keep(super().forward(images))


@pytest.mark.parametrize(
    ("keep", "symptom"),
    [(lambda rows: 0 * rows, "the same"), (lambda rows: rows + 1e4, "the same"), (lambda rows: rows[:, [0] * 8], "")],
)
def test_a_collapse_gives_a_warning(keep, symptom):
    with pytest.warns(UserWarning, match=f"collapsed.*{symptom}") as caught:
        trained(Narrowed(keep))
    assert [warning.filename for warning in caught] == [encoder_runs.__file__]


@pytest.mark.filterwarnings("error")
def test_sound_runs_give_none():
    assert trained()(IMAGES).isfinite().all()
    assert trained(network())(IMAGES).isfinite().all()


def test_a_classifiers_head_gives_a_warning():
    with pytest.warns(UserWarning, match="only 5 numbers.*remove its head"):
        trained(nn.Sequential(network(), nn.Linear(8, 5)))


def test_a_frozen_backbone_keeps_its_running_statistics_and_its_mode():
    backbone = network().requires_grad_(False)
    trained(nn.Sequential(backbone, nn.Linear(8, 8)))
    assert_same_state(backbone, network())
    assert all(module.training for module in backbone.modules())


def test_weights_that_diverge_are_put_back():
    encoder = Narrowed(lambda rows: rows.log())
    start = copy.deepcopy(encoder)
    with pytest.raises(FloatingPointError, match="put back"):
        trained(encoder)
    assert_same_state(encoder, start)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": "photos/"}, r"ImageFiles\(folder\)"),
        ({"images": IMAGES[:5]}, "at least 10 different images"),
        ({"images": torch.zeros(50, 1, 8, 8)}, "fewer among 50"),
        ({"images": IMAGES[:0]}, "no images"),
        ({"images": IMAGES[:, 0]}, "channel axis"),
        ({"images": torch.rand(20, 8, 8, 3)}, "permute"),
        ({"steps": 1.5}, "steps must be"),
        ({"batch_size": 1}, "batch_size must be"),
        ({"lr": 0}, "lr must be"),
        ({"pretrained": "yes"}, "pretrained must be"),
        ({"pretrained": True}, "unless you pass an encoder"),
        ({"encoder": nn.Flatten()}, "no parameter"),
        ({"encoder": nn.Conv2d(3, 4, 3)}, "channels=..."),
        ({"encoder": 1500}, "must be an nn.Module"),
        ({"regularizer": FeatureL2()}, "must be a UniformityRegularizer"),
        ({"regularizer": UniformityRegularizer(nn.ReLU())}, "another model"),
        ({"checkpoint": "."}, "is a folder"),
    ],
)
def test_bad_input_names_its_remedy(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trained(**options)


@pytest.mark.cuda
def test_a_new_encoder_goes_to_the_gpu_and_resumes_there(tmp_path):
    first, again = (train_encoder(IMAGES, steps=3, checkpoint=tmp_path / "run.pt") for _ in range(2))
    assert all(tensor.is_cuda for tensor in first.state_dict().values())
    assert_same_state(first.blocks, again.blocks)
    assert embed(first, [IMAGES])[0].isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize("group", ["gloo", "nccl", "none"])
def test_each_rank_takes_its_own_gpu(tmp_path, group):
    if group != "gloo" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    torchrun(encoder_runs.__file__, tmp_path, group)
    assert_identical(*(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)))
