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


def test_the_page_runs_and_its_classifier_is_right(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for shape in ("loop", "zigzag"):
        for folder, count in {"unlabelled": 8, f"examples/{shape}": 3, "new": 4}.items():
            write_drawings(tmp_path / folder, shape, count)
    names = {}
    for block in code_blocks(ROOT / "docs/train-encoder.md", "python"):
        exec(block.replace("steps=1500", "steps=2"), names)
    assert names["names"] == ["zigzag" if "zigzag" in path.name else "loop" for path in names["queries"].paths]
    assert_same_state(names["restored"], names["encoder"])
    assert (tmp_path / "views.png").exists()
