"""ImageFiles on folders and lists as people have them."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from PIL import Image, JpegImagePlugin
from torch import nn
from torch.utils.data import DataLoader, Subset

from small_data import encoded, pictures, write_files
from support import run_page
from task_support import assert_same
from uniform_prior import ImageFiles, NearestMean, embed
from uniform_prior.images import decoding
from uniform_prior.tasks import open_image

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

COLOUR = pictures("any", 1, 8)[0]
GREY = COLOUR[..., 0]
INK = np.where(np.median(GREY) < GREY, 255, 0).astype(np.uint8)
PALETTED = Image.fromarray(COLOUR).quantize(64)
NAMES = ["10.png", "2.PNG", "cat/1.Jpeg", "cat/deep/crème.png", "cat 2/寿司.png", "cr\udce8me.png"]
JUNK = [".DS_Store", "._2.PNG", "Thumbs.db", "notes.txt", ".ipynb_checkpoints/a.png", "__MACOSX/cat/a.png"]


def flat(level):
    return encoded(np.full((5 + level, 9), level, np.uint8))


def levels(images):
    return [round(255 * image.mean().item()) for image in images]


def single(folder, content, size=8, **options):
    return ImageFiles(write_files(folder, {"a.png": content}), size, **options)[0]


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return encoded(np.rot90(COLOUR), exif=exif)


@pytest.fixture
def folder(tmp_path):
    images = {name: flat(level) for level, name in enumerate(NAMES)}
    return write_files(tmp_path / "pictures", images | dict.fromkeys(JUNK, b"\0"))


def test_a_messy_folder_gives_its_images_in_order(folder):
    write_files(folder.parent, {"outside.png": flat(9)})
    for name, target in {"cat/loop": folder, "up": folder.parent, "itself": folder / "itself"}.items():
        (folder / name).symlink_to(target)
    images = ImageFiles(folder)
    assert images.paths == [folder / name for name in NAMES] == sorted(images.paths)
    assert levels(images) == list(range(6))
    assert {(image.shape, image.dtype) for image in images} == {((1, 28, 28), torch.float32)}


def test_every_way_to_name_the_files(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    monkeypatch.chdir(folder)
    paths = [folder / name for name in NAMES]
    forms = ["~/pictures/", ".", Path(), [folder], iter(paths), set(paths), map(Path, NAMES), [".", Path("cat")]]
    with pytest.warns(UserWarning, match="sorts by path"):
        made = [ImageFiles(form) for form in forms]
    one = ImageFiles("2.PNG")
    monkeypatch.chdir("/")
    assert [levels(images) for images in made] == [list(range(6))] * len(forms)
    assert levels(one) == [1]


@pytest.mark.parametrize("kind", [str, Path])
def test_a_list_is_ordered_as_sorted_orders_it(folder, kind):
    paths = [kind(folder / name) for name in reversed(NAMES)]
    with pytest.warns(UserWarning, match="labels="):
        images = ImageFiles(paths)
    assert images.paths == ImageFiles(sorted(paths)).paths == [Path(path) for path in sorted(paths)]


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_labels_stay_with_their_files(folder, kind):
    order = [4, 0, 5, 2, 0]
    features, labels = embed(nn.Flatten(), ImageFiles([folder / NAMES[i] for i in order], labels=kind(order)))
    assert levels(features) == labels.tolist() == sorted(order)


@pytest.mark.parametrize("kind", [list, np.array, pandas.Categorical, lambda x: pandas.Series(x, index=[2, 0, 1])])
def test_names_stay_with_their_files_and_come_back_from_predict(tmp_path, kind):
    colours = {"c.png": "red", "a.png": "lime", "b.png": "blue"}
    write_files(tmp_path, {name: encoded(Image.new("RGB", (4, 4), colour)) for name, colour in colours.items()})
    images = ImageFiles(pandas.Series([tmp_path / name for name in colours]), labels=kind(list(colours.values())))
    features, labels = embed(nn.Flatten(), images)
    assert list(NearestMean().fit(features, labels).predict(features)) == ["lime", "blue", "red"]


@pytest.mark.parametrize(("given", "held"), [(["cat", None], ["cat", ""]), ([3.0, np.nan], [3, -1])])
def test_a_missing_label_survives_a_loader(folder, given, held):
    images = ImageFiles([folder / name for name in NAMES[:2]], labels=pandas.Series(given))
    assert list(next(iter(DataLoader(images, 2)))[1]) == held


def test_a_folders_label_goes_to_its_images(folder):
    assert [label for _, label in ImageFiles([folder / "cat 2", folder / "cat"], labels=[7, 3])] == [3, 3, 7]


def test_a_labelled_folder_needs_images(folder):
    (folder / "dog").mkdir()
    with pytest.raises(ValueError, match="dog has a label, but no images"):
        ImageFiles([folder / "cat", folder / "dog"], labels=[0, 1])


def test_a_raw_listing_gives_each_image_once(folder):
    (folder / "scan").write_bytes(flat(6))
    listing = sorted([*folder.iterdir(), *(folder / "cat").rglob("*")])
    with pytest.warns(UserWarning, match="Leaving out 6 of the paths"):
        assert levels(ImageFiles(listing)) == list(range(7))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        pytest.param(encoded(INK > 0), INK, id="1"),
        pytest.param(encoded(Image.fromarray(GREY).convert("LA")), GREY, id="LA"),
        pytest.param(encoded(GREY, "GIF"), GREY, id="grey palette"),
        pytest.param(encoded(PALETTED), np.asarray(PALETTED.convert("RGB")), id="P"),
        pytest.param(encoded(Image.fromarray(INK).convert("P"), transparency=0), INK, id="white on a clear palette"),
        pytest.param(encoded(np.dstack([0 * COLOUR, INK])), np.dstack([255 - INK] * 3), id="black on clear"),
        pytest.param(encoded(np.dstack([0 * COLOUR + 255, INK])), np.dstack([INK] * 3), id="white on clear"),
        pytest.param(encoded(Image.fromarray(COLOUR).convert("CMYK"), "TIFF"), COLOUR, id="CMYK"),
        pytest.param(encoded(GREY.astype(np.uint16)), GREY / 257, id="dark 16 bits"),
        pytest.param(encoded(GREY.astype(np.int32) * 257, "PPM"), GREY, id="16-bit PGM"),
        pytest.param(encoded((GREY.astype(np.uint16) * 256).astype(">u2"), "TIFF"), GREY / 257 * 256, id="big-endian"),
        pytest.param(encoded(GREY.astype(np.float32) / 255, "TIFF"), GREY, id="float"),
        pytest.param(turned(), COLOUR, id="EXIF"),
        pytest.param(encoded(np.pad(COLOUR, [(0, 0), (4, 4), (0, 0)])), COLOUR, id="wide"),
    ],
)
def test_pixels(tmp_path, content, expected):
    wanted = torch.tensor(np.atleast_3d(expected) / 255).permute(2, 0, 1).float()
    torch.testing.assert_close(single(tmp_path, content), wanted)
    torch.testing.assert_close(single(tmp_path, content, channels=3), wanted.expand(3, -1, -1))
    assert single(tmp_path, content, (4, 6), channels=1).shape == (1, 4, 6)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_pixels_without_a_fixed_range_are_stretched_with_a_warning(tmp_path, dtype):
    with pytest.warns(UserWarning, match="no fixed range"):
        image = single(tmp_path, encoded(INK.astype(dtype) * 8 - 1000, "TIFF"))
    assert_same(image[0], torch.tensor(INK) / 255)


def test_open_image_keeps_the_high_byte_of_every_16_bit_level(tmp_path):
    every = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    write_files(tmp_path, {"a.png": encoded(every)})
    np.testing.assert_array_equal(open_image(tmp_path / "a.png"), np.dstack([every >> 8] * 3))


def test_one_image_in_colour_gives_all_three_channels(folder):
    images = ImageFiles(write_files(folder, {"z.png": encoded(COLOUR)}), 8)
    assert images.channels == len(images[0]) == 3
    assert_same(images[-1], torch.tensor(COLOUR).permute(2, 0, 1) / 255)


def test_a_large_jpeg_is_decoded_small_and_only_when_asked_for(tmp_path, monkeypatch):
    content = encoded(Image.fromarray(COLOUR).resize((800, 640)), "JPEG")
    decoded, load = [], JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", lambda self: decoded.append(self.size) or load(self))
    images = ImageFiles(write_files(tmp_path, {"a.jpg": content}))
    assert decoded == []
    quick = images[0]
    assert set(decoded) == {(100, 80)}
    whole = single(tmp_path / "whole", encoded(open_image(tmp_path / "a.jpg"), "BMP"), 28)
    torch.testing.assert_close(quick, whole, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    "content",
    [b"", b"<html>", encoded(pictures("any", 1, 64)[0], "JPEG")[:-300], encoded(GREY * np.float32("nan"), "TIFF")],
    ids=["empty", "text", "cut", "NaN"],
)
def test_a_corrupt_file_is_named(folder, content):
    images = ImageFiles(write_files(folder, {"cat/bad.jpg": content}))
    with pytest.raises(ValueError, match=r"cat/bad\.jpg .*Remove it"):
        list(images)


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ("*.png", {}, "does not exist.*glob"),
        (["2.PNG", "3.png"], {}, r"3\.png does not exist"),
        ("notes.txt", {}, "no images.*notes.txt"),
        ([], {}, "empty"),
        ("", {}, "a folder or a list of paths"),
        ([("2.PNG", 0)], {}, "Labels go in labels="),
        (".", {"size": 0}, "size"),
        (".", {"size": (3, 8, 8)}, "size"),
        (".", {"channels": 4}, "channels"),
        (".", {"labels": range(6)}, "6 labels for 1 paths"),
        (["2.PNG"], {"labels": [0.5]}, "integer, boolean or string"),
        ({"2.PNG", "10.png"}, {"labels": [0, 1]}, "same order"),
        (["2.PNG"], {"labels": {"2.PNG": 0}}, "same order"),
    ],
)
def test_bad_input_names_its_cause(folder, monkeypatch, paths, options, message):
    monkeypatch.chdir(folder)
    with pytest.raises((FileNotFoundError, TypeError, ValueError), match=message):
        ImageFiles(paths, **options)


def test_without_pillow_the_error_names_the_extra(folder, monkeypatch):
    decoding.pillow.cache_clear()
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(ModuleNotFoundError, match=r"uniform-prior\[images\]"):
        ImageFiles(folder, channels=1)


def test_loaders_pickles_and_embed_agree(tmp_path):
    images = ImageFiles(write_files(tmp_path, {f"{level:02}.png": flat(level) for level in range(70)}), 4)
    state = torch.get_rng_state()
    features, labels = embed(nn.Flatten(), images)
    assert_same(torch.get_rng_state(), state)
    assert (levels(features), labels) == (list(range(70)), None)
    assert_same(embed(nn.Flatten(), DataLoader(pickle.loads(pickle.dumps(images)), 32, num_workers=1))[0], features)
    assert_same(embed(nn.Flatten(), Subset(images, [3]))[0], features[3:4])


def test_class_folders_give_labels_and_names_whatever_else_lies_there(tmp_path):
    files = {"dog/1.png": flat(30), "cat/deep/1.png": flat(10), "cat 2/1.png": flat(20)}
    write_files(tmp_path, files | dict.fromkeys(JUNK, flat(99)))
    images = ImageFiles.from_class_folders(tmp_path, 8)
    assert images.classes == ["cat", "cat 2", "dog"]
    assert [(levels([image])[0], label) for image, label in images] == [(10, 0), (20, 1), (30, 2)]

    numbered = ImageFiles.from_class_folders(str(tmp_path), classes=["dog", "ant", "cat 2", "cat"])
    assert [label for _, label in numbered] == [3, 2, 0]
    assert pickle.loads(pickle.dumps(numbered)).classes == ["dog", "ant", "cat 2", "cat"]


def test_class_folders_name_what_has_no_class(tmp_path):
    write_files(tmp_path, {"cat/1.png": flat(10), "dog/1.png": flat(20)})
    with pytest.raises(ValueError, match="'dog', which classes lacks"):
        ImageFiles.from_class_folders(tmp_path, classes=["cat"])
    with pytest.raises(ValueError, match="different names"):
        ImageFiles.from_class_folders(tmp_path, classes=["cat", "dog", "cat"])
    with pytest.raises(ValueError, match="holds no folders"):
        ImageFiles.from_class_folders(tmp_path / "cat")
    write_files(tmp_path, {"loose.png": flat(30)})
    with pytest.warns(UserWarning, match=r"in no class's folder.*loose\.png"):
        assert len(ImageFiles.from_class_folders(tmp_path)) == 2


def test_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/image-files.md")
    assert (names["image"].shape, names["labelled"].classes[names["label"]]) == ((3, 64, 64), "dog")
