import dataclasses
import json

import pytest
import torch

import small_data
import zsda_digits
from benchmark_runs import dry_run, smoke
from common import data
from common.harness.options import parse
from zsda_digits import BENCHMARK


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_data.write(tmp_path_factory.mktemp("digits"), "mnist", "usps", "svhn")


@pytest.fixture(scope="module")
def smoked(folder, tmp_path_factory):
    return smoke(BENCHMARK, folder, tmp_path_factory.mktemp("out"))


def cells(folder, scale):
    return {cell.name: cell for cell in BENCHMARK.cells(parse(BENCHMARK, ["--scale", scale, "--data", str(folder)]))}


def losses(results, cell, variant, stage="source"):
    [record] = results.row(cell, variant).records
    [summary] = [summary for name, summary in record["stages"].items() if name.startswith(stage)]
    return [loss for _, loss in summary["curves"]["loss"]]


@pytest.mark.parametrize("cell", ["LeNet MNIST→USPS", "ResNet-18 USPS→MNIST"])
def test_variants_start_alike_and_each_term_changes_training(smoked, cell):
    curves = {row.variant: losses(smoked, cell, row.variant) for row in smoked.rows if row.cell == cell}
    assert len({curve[0] for curve in curves.values()}) == 1
    assert all(curve != curves["none"] for variant, curve in curves.items() if variant != "none")


def test_lenet_learns_and_adda_starts_from_it(smoked):
    assert smoked.row("LeNet MNIST→USPS", "none").values("accuracy")[0] > 30
    for variant in ("none", "uniformity"):
        assert losses(smoked, "ADDA MNIST→USPS", variant) == losses(smoked, "LeNet MNIST→USPS", variant)
        assert len(losses(smoked, "ADDA MNIST→USPS", variant, "adaptation")) == 5


def test_training_never_reads_the_targets_labels_or_test_images(folder, smoked, tmp_path, monkeypatch):
    def tampered(options):
        sets = load_sets(options)
        train, test = sets["USPS"]["train"], sets["USPS"]["test"]
        splits = {
            "train": dataclasses.replace(train, labels=torch.full_like(train.labels, 99)),
            "test": dataclasses.replace(test, images=torch.zeros_like(test.images)),
        }
        return sets | {"USPS": dataclasses.replace(sets["USPS"], splits=splits)}

    load_sets = zsda_digits.load_sets
    monkeypatch.setattr(zsda_digits, "load_sets", tampered)
    for row in smoke(BENCHMARK, folder, tmp_path, "--only", "ADDA MNIST->USPS").rows:
        assert json.dumps(row.records[0]["stages"]) == json.dumps(
            smoked.row(row.cell, row.variant).records[0]["stages"]
        )
        assert row.values("accuracy") == {0: 10}


def test_gaussian_priors_are_given_by_their_variance(folder):
    settings = dataclasses.replace(zsda_digits.Settings(), **zsda_digits.GAUSSIANS["N(0, 5)"])
    run = type("Run", (), {"settings": settings, "seed": 0})
    assert zsda_digits.regularizer(torch.nn.Sequential(torch.nn.ReLU()), run)._prior.variance == pytest.approx(5)


def test_the_paper_scale_covers_every_figure_with_the_papers_protocol(folder):
    planned = cells(folder, "paper")
    assert all(variant in planned[cell].variants for cell, variant in BENCHMARK.paper)
    assert {(cell.settings.steps, cell.settings.batch) for cell in planned.values()} == {(10_000, 128)}
    assert [planned[f"ADDA {name}→MNIST"].settings.source_images for name in ("USPS", "SVHN")] == [1800, None]
    assert planned["LeNet MNIST→USPS"].departures == ""


def test_the_cpu_scale_keeps_every_method_and_says_how_it_is_shrunk(tmp_path, capsys):
    planned = cells(small_data.write(tmp_path, "mnist", "usps"), "cpu")
    assert "Leaving out what needs svhn" in capsys.readouterr().err
    assert {variant for cell in planned.values() for variant in cell.variants} > {name for _, name in BENCHMARK.paper}
    assert all(cell.departures and cell.settings.steps >= 3000 for cell in planned.values())


def test_subsets_depend_on_the_seed(folder):
    split = data.load("mnist", folder)["train"]
    first, again, other = (zsda_digits.subset(split, 50, seed) for seed in (0, 0, 1))
    assert len(first) == 50
    assert torch.equal(first.images, again.images)
    assert not torch.equal(first.images, other.images)


@pytest.mark.slow
def test_real_digits_transfer_after_a_few_steps(real_data, tmp_path):
    [row] = smoke(BENCHMARK, real_data, tmp_path, "--only", "LeNet MNIST->USPS: none").rows
    assert [each["label"] for each in row.records[0]["data"]] == ["MNIST", "USPS"]
    assert row.values("accuracy")[0] > 20


@pytest.mark.slow
def test_every_paper_configuration_takes_a_step(folder):
    assert len(dry_run(BENCHMARK, folder).rows) == 34
