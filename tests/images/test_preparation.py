"""Images that we decode reach a model as its own library would prepare them, and are never normalised twice."""

import copy
import pickle

import datasets
import peft
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset, default_collate
from torchvision.transforms import Normalize, ToTensor

from uniform_prior import DivergentTaskSampler, ImageFiles, embed, train_encoder
from uniform_prior.images.preparation import Preparation
from uniform_prior.tasks import AugmentedViews, ConvEncoder, DivergentSearch, Request, Umtra

PHOTOS = [
    Image.fromarray(
        torch.randint(256, (20 + i, 30, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(i)).numpy()
    )
    for i in range(5)
]
IMAGENET = Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@pytest.fixture
def files(tmp_path):
    for number, photo in enumerate(PHOTOS):
        photo.save(tmp_path / f"{number}.png")
    return ImageFiles(tmp_path, 16)


def normalisation_of(model):
    return Preparation.of(model).normalise


def resnet(**options):
    return timm.create_model("resnet10t", num_classes=0, channels=(8, 8, 8, 8), **options).eval()


def test_which_models_are_normalised():
    images = torch.rand(2, 3, 4, 4)
    lora = peft.get_peft_model(resnet(), peft.LoraConfig(target_modules=["conv2"]))
    for model in (resnet(), nn.Sequential(resnet(), nn.ReLU()), lora, torchvision.models.squeezenet1_1()):
        torch.testing.assert_close(normalisation_of(model)(images), IMAGENET(images))
    torch.testing.assert_close(normalisation_of(resnet())(images[:, :1]), IMAGENET(images[:, [0, 0, 0]]))
    torch.testing.assert_close(normalisation_of(resnet(in_chans=1))(images[:, :1]), (images[:, :1] - 0.449) / 0.226)
    inside = resnet()
    inside.conv1.insert(0, IMAGENET)
    for model in (nn.Sequential(IMAGENET, resnet()), inside, nn.Conv2d(3, 3, 1)):
        assert normalisation_of(model) is None


def test_files_are_normalised_unless_the_users_code_has_handled_them(files):
    class Normalised(ImageFiles):
        def __getitem__(self, index):
            return IMAGENET(super().__getitem__(index))

    model = resnet()
    expected, _ = embed(model, [IMAGENET(torch.stack(list(files)))])
    loader = DataLoader(files, 2, collate_fn=lambda items: IMAGENET(default_collate(items)))
    for data in (files + files, DataLoader(Subset(files, range(5)), 2), loader, Normalised(files.paths, 16)):
        torch.testing.assert_close(embed(model, data)[0][:5], expected)


def test_embed_normalises_files_once_and_tensors_never(files):
    model, images = resnet(), torch.stack(list(files))
    for network, data in [(model, files), (model, DataLoader(files, 2)), (nn.Sequential(IMAGENET, model), files)]:
        torch.testing.assert_close(embed(network, data)[0], model(IMAGENET(images)))
    torch.testing.assert_close(embed(model, [images])[0], model(images))
    torch.testing.assert_close(embed(model, (255 * images).round().byte())[0], model(IMAGENET(images)))


def test_embed_takes_pil_images():
    model = timm.create_model("vit_tiny_patch16_224", img_size=16, depth=1, embed_dim=12, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model, {"img_size": 16}))
    data = datasets.Dataset.from_dict({"image": PHOTOS, "label": range(5)})
    for photos in (PHOTOS, [PHOTOS[:2], PHOTOS[2:]], data, data.iter(2)):
        torch.testing.assert_close(embed(model, photos)[0], model(torch.stack([transform(x) for x in PHOTOS])))


def test_pil_images_go_through_the_librarys_own_transform(files, tmp_path):
    model = resnet()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    torch.testing.assert_close(Preparation.of(model).from_pil(PHOTOS[0].convert("RGBA")), transform(PHOTOS[0]))
    torch.testing.assert_close(Preparation.of(nn.Flatten()).from_pil(PHOTOS[0]), ToTensor()(PHOTOS[0]))

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=16, patch_size=8)).save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="No image processor"):
        assert normalisation_of(model) is None
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    processor.save_pretrained(tmp_path)
    expected = processor(PHOTOS[0], return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(Preparation.of(model).from_pil(PHOTOS[0]), expected)
    torch.testing.assert_close(normalisation_of(model)(expected / 2 + 0.5), expected)
    inputs = processor(PHOTOS, return_tensors="pt")
    torch.testing.assert_close(embed(model, ImageFiles(files.paths))[0], model(**inputs).last_hidden_state.mean(1))


@pytest.mark.parametrize("library", ["timm", "torchvision"])
def test_files_without_a_size_get_the_librarys_own_transform(files, library):
    model, unsized = resnet(), ImageFiles(files.paths)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    if library == "torchvision":
        model = torchvision.models.squeezenet1_1().eval()
        transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    expected = model(torch.stack([transform(photo) for photo in PHOTOS]))
    for data in (unsized, DataLoader(Subset(unsized + unsized, range(5)), 2, num_workers=1), PHOTOS):
        torch.testing.assert_close(embed(model, data)[0], expected)
    assert unsized[0].shape == (3, 28, 28)
    assert embed(nn.Flatten(), unsized)[0].shape == (5, 3 * 28 * 28)
    pickle.dumps(Preparation.of(model).inputs_from(unsized))  # as for workers on Windows and macOS


@pytest.fixture
def folder(tmp_path):
    for number, pixels in enumerate(torch.randint(256, (10, 40, 40, 3), dtype=torch.uint8)):
        Image.fromarray(pixels.numpy()).save(tmp_path / f"{number}.png")
    return tmp_path


def test_an_encoder_trains_at_its_own_size(folder):
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1, embed_dim=12, num_classes=0)
    twin = copy.deepcopy(model)
    train_encoder(ImageFiles(folder), model, steps=1)
    train_encoder(ImageFiles(folder, 32), twin, steps=1)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


@pytest.mark.filterwarnings("ignore:The encoder has collapsed")
@pytest.mark.parametrize("make", [resnet, lambda: nn.Conv2d(3, 8, 3), lambda: None])
def test_later_images_come_at_the_size_at_which_an_encoder_learned(folder, make):
    sized = ImageFiles(folder, (12, 20))
    encoder = train_encoder(sized, make(), steps=1, device="cpu")
    if isinstance(encoder, ConvEncoder):
        state, encoder = encoder.state_dict(), ConvEncoder()
        encoder.load_state_dict(state)
    for data in (ImageFiles(folder), [Image.open(path) for path in sized.paths]):
        torch.testing.assert_close(embed(encoder, data)[0], embed(encoder, sized)[0])


def first_task(images, model, **options):
    return DivergentTaskSampler(images, model, ways=2, test_shots=1, **options)[0]["train"][:][0]


@pytest.mark.parametrize("strategy", [DivergentSearch(), AugmentedViews(), Umtra(lambda images: images.clamp(0, 1))])
def test_a_sampler_normalises_raw_images_once_and_floats_never(folder, strategy):
    files, model = ImageFiles(folder, 40), resnet()
    floats = torch.stack(list(files))
    raw = first_task(files, nn.Sequential(IMAGENET, model), strategy=strategy)
    for images in (files, [Image.open(path) for path in files.paths], (255 * floats).round().byte()):
        torch.testing.assert_close(first_task(images, model, strategy=strategy), IMAGENET(raw))
    assert first_task(floats, model, strategy=strategy).equal(
        first_task(floats, nn.Sequential(nn.Identity(), model), strategy=strategy)
    )


def test_the_teacher_and_a_strategys_features_see_what_embed_would_show(folder):
    model = timm.create_model("vit_tiny_patch16_224", img_size=40, depth=1, embed_dim=12, num_classes=0)
    request, seen = Request(ImageFiles(folder), model), []
    features = request.features(request.read(range(10), torch.Generator()))
    torch.testing.assert_close(features, embed(model, ImageFiles(folder, 40))[0])
    model.register_forward_pre_hook(lambda _, given: seen.append(float(given[0].min())))
    assert first_task(ImageFiles(folder), model).shape == (2, 3, 40, 40)
    assert set(seen) == {-1}  # black, for this model


def test_a_samplers_run_from_an_earlier_release_keeps_its_raw_images(folder):
    tasks = DivergentTaskSampler(ImageFiles(folder), resnet(), ways=2, test_shots=1, strategy=AugmentedViews())
    state = tasks.state_dict() | {"version": 2}
    del state["began_before_0_3"]
    tasks.load_state_dict(state)
    tasks.load_state_dict(tasks.state_dict())
    assert tasks[0]["train"][:][0].equal(first_task(ImageFiles(folder), None, strategy=AugmentedViews()))
