import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import small_data
import transfer
from benchmark_runs import smoke
from common.frozen import sets
from common.harness import main
from common.transfer import features, methods, summary
from common.transfer.cases import CASES


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    data = small_data.write(tmp_path_factory.mktemp("data"), "cub")
    return smoke(transfer.BENCHMARK, data, tmp_path_factory.mktemp("out"))


def class_folders(root, sizes):
    for number, size in enumerate(sizes):
        (root / f"kind {number}").mkdir(parents=True)
        for index in range(size):
            pixels = np.random.default_rng([number, index]).integers(0, 60, (40, 50, 3)) + 30 * number
            Image.fromarray(pixels.astype("uint8")).save(root / f"kind {number}" / f"{index}.png")
    return root


def test_every_method_runs_on_every_case(results):
    on_new_classes = [name for name, method in methods.METHODS.items() if not method.among_fitted]
    assert [row.variant for row in results.rows] == [*methods.METHODS, *on_new_classes]
    tables = "".join(summary.tables(results))
    shown = (name.removesuffix(methods.AMONG_FITTED).replace(methods.NOTHING, "Plain") for name in methods.METHODS)
    assert all(name in tables for name in shown)
    before, after = (results.row("test_resnet on CUB", name) for name in (methods.NOTHING, methods.OURS))
    assert after.values("uniformity loss")[0] < before.values("uniformity loss")[0]


def test_a_peers_setting_follows_from_tuning_alone(results):
    rows = [row for row in results.rows if row.variant == "PCA whitening"]
    for row in rows:
        row.records[0]["metrics"] |= {"tuning 1-shot at 24 components": 1000, "1-shot at 32 components": 1000}
    assert summary.chosen_setting(rows) == "24 components"


def test_no_scored_class_is_fitted_or_tuned_on(tmp_path, monkeypatch):
    seen, scores, lda = [], transfer.scores, methods.METHODS["shrinkage LDA"].outputs

    def fitted(rows, labels, scored):
        seen.append(set(labels.tolist()))
        return lda(rows, labels, scored)

    monkeypatch.setitem(methods.METHODS, "shrinkage LDA", methods.Method(fitted))
    monkeypatch.setattr(transfer, "scores", lambda x, y, **more: seen.append(set(y.tolist())) or scores(x, y, **more))
    images = class_folders(tmp_path / "mine", [8] * 6)
    for other in [name for name in methods.METHODS if name.startswith("shrinkage LDA,")]:
        monkeypatch.delitem(methods.METHODS, other)
    smoke(transfer.BENCHMARK, tmp_path, tmp_path / "out", "--images", str(images), "--only", "LDA")
    first, second = {0, 1, 2}, {3, 4, 5}
    assert seen == [second, first, *[second] * 8, second, *[first] * 8]


def test_a_search_among_the_fitted_classes_scores_other_rows_of_them():
    inputs = features.Inputs("", "", [], torch.arange(24) // 6, tuple("abcd"))
    for tuning, classes in ((False, {0, 1}), (True, {2, 3})):
        fitted, scored = inputs.fitted_and_scored(tuning=tuning, among_fitted=True)
        assert not (fitted & scored).any()
        assert set(inputs.labels[fitted].tolist()) == set(inputs.labels[scored].tolist()) == classes


def test_the_lda_is_scikit_learns():
    labels = torch.arange(200).sqrt().long()[1:]
    points = (torch.randn(199, 20) + torch.randn(15, 20)[labels]) @ torch.randn(20, 20)
    for shrinkage, directions in methods.lda_directions(points, labels):
        lda = LinearDiscriminantAnalysis(solver="eigen", shrinkage=shrinkage).fit(points.double(), labels)
        for width in (13, 20):
            ours, theirs = directions[:, :width], torch.from_numpy(lda.scalings_[:, :width]).float()
            torch.testing.assert_close(ours @ ours.T, theirs @ theirs.T, atol=1e-3, rtol=0)


def test_a_backbone_and_a_set_are_kept_out_of_tuning():
    tuned = [case for case in CASES if not case.held_out]
    assert {case.model for case in tuned} < {case.model for case in CASES}
    assert {case.data for case in tuned} < {case.data for case in CASES}


def test_a_users_folders_and_model_give_the_table(tmp_path):
    images = class_folders(tmp_path / "my *birds*", [8, 8, 8, 8, 8, 1, 8, 5])
    flags = ("--images", str(images), "--backbone", "test_vit", "--size", "48")
    smoke(transfer.BENCHMARK, tmp_path / "unused", tmp_path / "out", *flags)
    assert r"| test_vit on my \*birds\* |" in (tmp_path / "out" / "transfer.smoke.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--images", "absent"], "does not exist"),
        (["--images", "few"], "each half needs 20 images"),
        (["--images", "few", "--backbone", "resnet7"], "timm has no model"),
        (["--images", "few", "--size", "0"], "at least 32"),
        (["--backbone", "resnet18"], "Add --images"),
    ],
)
def test_bad_flags_fail_before_any_run(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(tmp_path / "few", [8, 8, 8])
    with pytest.raises(SystemExit, match=message):
        main(transfer.BENCHMARK, ["--scale", "smoke", *flags])
    assert not (tmp_path / "runs").exists()


def test_banking77_is_read_as_people_save_it(tmp_path):
    text = 'text,category\r\n"Où est ma carte,\nplease?",arrival\r\nWhy a fee?,fees\r\n,\r\n'
    (tmp_path / "banking77_train.csv").write_bytes(text.encode("utf-8-sig"))
    inputs = features.load_set("banking77", tmp_path, (0, 0), 60)
    assert inputs.items == ["Où est ma carte,\nplease?", "Why a fee?"]
    assert torch.equal(inputs.labels, torch.tensor([0, 1]))
    broken = (text.replace(",", ";"), text + "Hello, my card,arrival", text + '"Why,fees\r\nHow,fees')
    for wrong in (text.encode("cp1252"), *map(str.encode, broken)):
        (tmp_path / "banking77_train.csv").write_bytes(wrong)
        with pytest.raises(ValueError, match=r"banking77_train\.csv"):
            sets.banking77(tmp_path)
