import csv
import runpy
import sys

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader

import small_data
from support import ROOT
from uniform_prior import AdaptedHead, embed

CLASSES = ("ant", "bee", "cat")


def run_program(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["timm_adapt_head.py", "test_resnet", *map(str, arguments)])
    return runpy.run_path(str(ROOT / "integrations" / "timm_adapt_head.py"), run_name="__main__")


def trained_on(folder):
    model = timm.create_model("test_resnet", num_classes=len(CLASSES))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    loader = DataLoader(timm.data.ImageDataset(str(folder), transform=transform), 32)
    features, labels = embed(model, loader, layer=model.fc, source="input")
    fitted = LogisticRegression(C=1e4).fit(features, labels)
    model.fc.load_state_dict({"weight": torch.tensor(fitted.coef_), "bias": torch.tensor(fitted.intercept_)})
    return model


def test_it_adapts_to_a_flat_folder_of_pale_images_and_its_head_serves_the_model(tmp_path, monkeypatch, capsys):
    source = small_data.write_files(tmp_path / "source", small_data.class_files(CLASSES, 20, 32))
    pale = {
        f"{label} {index}.png": small_data.encoded((0.3 * image + 120).astype(np.uint8))
        for label, name in enumerate(CLASSES)
        for index, image in enumerate(small_data.pictures(name, 20, 32, seed=1))
    }
    target, weights = small_data.write_files(tmp_path / "target", pale), tmp_path / "model.safetensors"
    save_file(trained_on(source).state_dict(), weights)
    flags = ("--weights", weights, "--num-classes", 3, "--same-mix", "--out", tmp_path)
    names = run_program(monkeypatch, source, target, *flags)

    assert "The head is adapted" in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "predictions.csv").read_text(encoding="utf-8").splitlines()))
    before, after = (np.mean([row[column] == row["file"][0] for row in rows]) for column in ("before", "after"))
    assert len(rows) == len(pale)
    assert after > before + 0.2
    model = names["model"].cpu().eval()
    model.fc = AdaptedHead()
    model.fc.load_state_dict(load_file(tmp_path / "head.safetensors"))
    assert model(names["target"][0][0][None]).argmax() == int(rows[0]["after"])
    stock = timm.create_model("test_resnet", num_classes=3, checkpoint_path=tmp_path / "adapted-model.safetensors")
    answers = embed(stock, DataLoader(names["target"], 32), layer=stock.fc)[0].argmax(1).tolist()
    assert np.mean([answer == int(row["after"]) for answer, row in zip(answers, rows, strict=True)]) > 0.9


@pytest.mark.parametrize(
    ("flags", "message"),
    [((), "Check both folders"), (("--weights", "last.pth"), "safetensors"), (("--num-classes", 3), "needs --weights")],
)
def test_bad_arguments_are_named(flags, message, tmp_path, monkeypatch, capsys):
    with pytest.raises(SystemExit):
        run_program(monkeypatch, tmp_path, tmp_path / "missing", *flags)
    assert message in capsys.readouterr().err
