import numpy as np
import pytest
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

import few_labels
import small_data
from benchmark_runs import smoke
from common.few_labels import methods, summary, tasks
from common.few_labels.scores import ACCURACY, CALIBRATION, NOISE, scores

LABELS = torch.arange(600) % 10


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    data = small_data.write(tmp_path_factory.mktemp("data"), "cub")
    return smoke(few_labels.BENCHMARK, data, tmp_path_factory.mktemp("out"), "--only", "test_resnet")


def test_every_method_is_run_and_reported(results):
    assert {row.variant for row in results.rows} >= set(methods.METHODS)
    assert all(method in summary.tables(results)[0] for method in methods.METHODS)


def test_a_held_out_case_does_not_choose_a_baselines_setting(results):
    row = results.row("test_resnet on CUB", methods.LOGISTIC)
    row.records[0]["metrics"]["accuracy, 1 at C=10"] = 1000
    assert summary.chosen_setting([row]) == "C=10"
    row.settings["tunes"] = False
    assert summary.chosen_setting([row]) == "C=1"


def test_tasks_hold_what_their_names_say_and_never_show_a_scored_row():
    drawn = tasks.draw_tasks(LABELS, seed=0)
    assert list(drawn) == [*tasks.SHOTS, *tasks.AWKWARD]
    for task in drawn.values():
        assert not torch.isin(task.scored, torch.cat([task.labelled, task.unlabelled])).any()
        assert not torch.isin(task.labelled, task.unlabelled).any()
        assert torch.equal(LABELS[task.scored].unique(), LABELS[task.labelled].unique())
    assert LABELS[drawn[4].labelled].bincount().tolist() == [4] * 10
    sizes = LABELS[drawn[tasks.UNBALANCED_ROWS].unlabelled].bincount()
    assert (sizes.min(), sizes.max()) == (2, 38)
    for name, share in {tasks.OTHER_CLASSES: 0.5, tasks.ONLY_OTHER_CLASSES: 0}.items():
        assert torch.isin(LABELS[drawn[name].unlabelled], LABELS[drawn[name].labelled]).float().mean() == share


@pytest.mark.parametrize(
    ("method", "setting", "reference"),
    [
        (methods.logistic, "C=10", LogisticRegression(C=10)),
        (methods.shrinkage_lda, "shrinkage 0.5", LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5)),
    ],
)
def test_the_baselines_answer_as_scikit_learn_does_on_whole_rows(method, setting, reference):
    rows = torch.randn(10, 50)[LABELS] + 2 * torch.randn(600, 50)
    found = dict(method(rows[:30], LABELS[:30], rows[:0], rows[30:]))[setting].argmax(1)
    expected = reference.fit(normalize(rows[:30]), LABELS[:30]).predict(normalize(rows[30:]))
    assert np.mean(found.numpy() == expected) > 0.99


def test_the_calibration_error_is_the_gap_between_confidence_and_accuracy():
    found = scores(torch.tensor([[0.85, 0.15]]).log().repeat(1000, 1), (torch.arange(1000) < 400).long())
    assert (found[ACCURACY], found[CALIBRATION]) == (60, 25)
    assert found[NOISE] < 2
