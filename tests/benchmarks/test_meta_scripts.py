from statistics import fmean

import pytest

import divergent_fewshot
import meta_fewshot
import meta_urt
import small_data
from benchmark_runs import dry_run, smoke
from common.data import splits
from common.harness import main
from common.meta.domains import META_DATASET_SEEN, META_DATASET_UNSEEN


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return small_data.write(tmp_path_factory.mktemp("meta"))


def curve(row, name):
    return row.records[0]["stages"]["train"]["curves"][name]


def test_fewshot_variants_start_alike_and_each_changes_training(folder, tmp_path):
    results = smoke(meta_fewshot.BENCHMARK, folder, tmp_path)
    rows = [row for row in results.rows if row.cell == "Omniglot 1-shot, prototypical"]
    assert [row.variant for row in rows] == list(meta_fewshot.ALL)
    assert len({curve(row, "validation")[0][1] for row in rows}) == 1
    assert len({str(curve(row, "loss")) for row in rows}) == len(rows)
    assert min(row.values("accuracy")[0] for row in rows) > 40
    assert len({row.cell for row in results.rows}) == 4


def test_fewshot_claims_only_gains_that_the_paper_shows():
    benchmark = meta_fewshot.BENCHMARK
    gains = {(c.cell, c.baseline): benchmark.paper_gain(c.cell, "UR", c.baseline, "accuracy") for c in benchmark.claims}
    assert gains["Omniglot 1-shot, prototypical", "plain"] == pytest.approx(1.6 - 1.2)
    assert gains["CIFAR-FS 1-shot, matching", "plain"] is None
    assert all(gain > 0 for gain in gains.values() if gain is not None)


def test_urt_trains_each_backbone_once_and_scores_every_domain(folder, tmp_path):
    own = small_data.write_collection(tmp_path / "my $ketches$", per_class=4, side=16)
    flags = ["--seen", "cifar_fs", str(own), "--unseen", "mnist", "--seeds", "2"]
    flags += ["--weight", "1e4"]  # so that four steps show its effect
    results = smoke(meta_urt.BENCHMARK, folder, tmp_path / "out", *flags)
    stages = {stage for record in results.records for stage in record["stages"] if stage != "train"}
    assert len(stages) == 2
    for record in results.records:
        metrics = record["metrics"]
        seen = [metrics["on cifar_fs"], metrics["on my $ketches$"]]
        assert metrics["seen"] == pytest.approx(fmean(seen))
        assert metrics["accuracy"] == pytest.approx(fmean([*seen, metrics["on mnist"]]))
        assert metrics["unseen"] == metrics["on mnist"] > 30
        assert "not Meta-Dataset" in record["departures"]
    plain, regularized, _ = results.rows
    assert curve(plain, "loss")[0] == curve(regularized, "loss")[0]
    assert curve(plain, "loss") != curve(regularized, "loss")
    assert results.figure("domains").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("script", "kept"),
    [(meta_fewshot, "Omniglot"), (divergent_fewshot, "Omniglot"), (meta_urt, "1 seen and 0 unseen")],
    ids=["fewshot", "divergent", "urt"],
)
def test_a_missing_set_leaves_out_only_its_own_cells(script, kept, tmp_path, capsys):
    def listed(*sets):
        main(script.BENCHMARK, ["--list", "--scale", "smoke", "--data", str(small_data.write(tmp_path, *sets))])

    with pytest.raises(SystemExit, match="No experiment has its data"):
        listed("usps")
    capsys.readouterr()
    listed("omniglot")
    printed, notices = capsys.readouterr()
    assert notices.count("Leaving out what needs mini_imagenet") == 1
    assert printed.startswith(kept)


def test_a_mistyped_domain_gets_the_known_names(folder):
    with pytest.raises(SystemExit, match=r"CUB is neither a path .* cub"):
        main(meta_urt.BENCHMARK, ["--list", "--data", str(folder), "--seen", "CUB"])


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "cells"), [("cpu", 24), ("paper", 24)])
def test_every_fewshot_configuration_takes_a_step(tmp_path, scale, cells):
    folder = small_data.write(tmp_path, "omniglot", "mnist")
    small_data.widen_training_splits(folder, splits.CIFAR_FS["train"].split())
    assert len({row.cell for row in dry_run(meta_fewshot.BENCHMARK, folder, scale=scale).rows}) == cells


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["cpu", "paper"])
def test_every_urt_configuration_takes_a_step(folder, scale):
    assert {row.cell for row in dry_run(meta_urt.BENCHMARK, folder, scale=scale).rows} == {
        "4 seen and 3 unseen domains"
    }


def test_urt_says_where_meta_dataset_belongs_and_finds_it_there(tmp_path, capsys):
    flags = ["--list", "--scale", "paper", "--data", str(tmp_path)]
    with pytest.raises(SystemExit, match="No experiment has its data"):
        main(meta_urt.BENCHMARK, flags)
    assert "meta_dataset/ under --data, as ilsvrc_2012" in " ".join(capsys.readouterr().err.split())
    write_meta_dataset(tmp_path)
    main(meta_urt.BENCHMARK, flags)
    assert "Meta-Dataset: URT + UR" in capsys.readouterr().out


@pytest.mark.slow
def test_urt_takes_a_step_on_meta_dataset(tmp_path):
    write_meta_dataset(tmp_path)
    assert {row.cell for row in dry_run(meta_urt.BENCHMARK, tmp_path).rows} == {"Meta-Dataset"}


def write_meta_dataset(root):
    for name in META_DATASET_SEEN + META_DATASET_UNSEEN:
        small_data.write_collection(root / "meta_dataset" / name, classes=14, per_class=2, side=16)
