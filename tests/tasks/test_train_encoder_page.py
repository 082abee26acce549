import re

import pytest
import torch
from PIL import Image, ImageDraw

from support import ROOT, assert_same_state, code_blocks


def write_drawings(folder, shape, count):
    folder.mkdir(parents=True, exist_ok=True)
    for index, (left, top) in enumerate(torch.randint(4, 12, (count, 2)).tolist()):
        image = Image.new("L", (56, 56), "white")
        pen = ImageDraw.Draw(image)
        if shape == "loop":
            pen.ellipse([left, top, left + 38, top + 38], outline="black", width=3)
        else:
            pen.line([(left + 12 * turn, top + 38 * (turn % 2)) for turn in range(4)], "black", width=3)
        image.save(folder / f"{shape}-{index}.png")


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for shape in ("loop", "zigzag"):
        for folder, count in {"unlabelled": 8, f"examples/{shape}": 3, "photos": 4}.items():
            write_drawings(tmp_path / folder, shape, count)


def run(blocks):
    """With two steps, and without a download."""
    names = {}
    for block in blocks:
        quick = re.sub(r"steps=\d+", "steps=2", block)
        exec(quick.replace('"resnet18.a1_in1k", pretrained=True', '"test_resnet"'), names)
    return names


def test_the_readme_goes_from_a_folder_to_a_classifier_in_eight_lines():
    (block,) = (block for block in code_blocks(ROOT / "README.md", "python") if "import timm" in block)
    assert len(block.splitlines()) <= 8
    names = run([block])
    assert names["names"] == [path.name.partition("-")[0] for path in names["photos"].paths]


def test_the_page_runs_and_its_classifier_is_right(tmp_path):
    names = run(code_blocks(ROOT / "docs/train-encoder.md", "python"))
    assert names["names"] == [path.name.partition("-")[0] for path in names["images"].paths]
    assert_same_state(names["restored"], names["encoder"])
    assert (tmp_path / "views.png").exists()
