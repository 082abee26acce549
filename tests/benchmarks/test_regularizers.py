from types import SimpleNamespace

import pytest
import torch

import regularizers
import regularizers_tuning
import small_data
from benchmark_runs import dry_run, smoke
from common.frozen import models
from common.frozen.sets import PACS_DOMAINS
from common.harness import Results
from common.harness.results import Row
from common.suite import fine_tuning, summary, tasks
from common.suite.methods import BEST, CANDIDATES, CONTROLS, METHODS, RECOMMENDED, ByGradientRatio, ScaleFree, Step
from common.suite.problems import finished
from common.suite.tasks import TASKS, UNTRAINED
from uniform_prior import Uniformizer

TUNED = [name for name, task in TASKS.items() if task.role == tasks.TUNED]
BANKING = "Banking77, fine-tuned"


def loss_curve(row):
    return row.records[0]["stages"]["train"]["curves"]["loss"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = small_data.write(tmp_path_factory.mktemp("data"))
    for name in ("eurosat", *(f"pacs_{domain}" for domain in PACS_DOMAINS)):
        small_data.write_tar(root / f"{name}.tar", small_data.class_files(list("abc"), 12, 32))
    return root


@pytest.mark.parametrize(("flags", "weight"), [((), 1.0), (("--weight", "0.3"), 0.3)])
def test_a_fresh_clone_runs_at_the_published_weights_or_at_the_users(folder, tmp_path, flags, weight):
    chosen = [f"USPS→MNIST: {RECOMMENDED} at {weight:g}", f"USPS→MNIST: {BEST} at {weight:g} with weight decay"]
    results = smoke(regularizers.BENCHMARK, folder, tmp_path, "--only", *chosen, *flags)
    assert [record["settings"]["weight"] for record in results.records] == [0, weight, weight]


def test_tuning_chooses_the_weight_that_is_tested_and_never_meets_a_held_out_task(folder, tmp_path):
    tuning = smoke(regularizers_tuning.BENCHMARK, folder, tmp_path, "--only", "feature L2")
    assert {(record["cell"], record["settings"]["scored"]) for record in tuning.records} == {
        (name, "validation") for name in TUNED
    }
    chosen = summary.variant_name("feature L2", summary.chosen_weights(tuning)["feature L2"])
    for flags, names in [((), TUNED), (("--held-out",), TASKS.keys() - TUNED - {BANKING})]:
        rows = [row for row in smoke(regularizers.BENCHMARK, folder, tmp_path, *flags).rows if row.variant != UNTRAINED]
        assert {(row.cell, row.variant) for row in rows} == {(t, v) for t in names for v in ("none", chosen)}
        losses = [loss_curve(row) for row in rows]
        plain, regularized = losses[::2], losses[1::2]
        assert [curve[0] for curve in plain] == [curve[0] for curve in regularized]
        assert plain != regularized


def test_ours_joins_the_two_controls_that_tuning_ranks_first(folder, tmp_path):
    rows = smoke(regularizers.BENCHMARK, folder, tmp_path, "--only", f"USPS→MNIST: {BEST} at 1 with").rows
    settings = [row.records[0]["settings"] for row in rows[1:] if "then" not in row.variant]
    found = [[each.get(name) for name in ("method", "label_smoothing", "weight_decay", "dropout")] for each in settings]
    assert found == [[BEST, 0.1, None, None], [BEST, None, 0.01, None]]


def test_each_control_changes_training(folder, tmp_path):
    chosen = [f"Omniglot, classifier: {name} at {weights[-1]}" for name, weights in CONTROLS.items()]
    rows = smoke(regularizers_tuning.BENCHMARK, folder, tmp_path, "--only", *chosen).rows
    assert len({str(loss_curve(row)) for row in rows}) == 1 + len(CONTROLS)


@pytest.mark.slow
def test_ours_joins_the_best_control_and_the_uniformizer_leaves_training_alone(folder, tmp_path):
    smoke(regularizers_tuning.BENCHMARK, folder, tmp_path, "--only", "dropout", f"{BEST} at")
    rows = {row.variant: row for row in smoke(regularizers.BENCHMARK, folder, tmp_path, "--only", "CUB").rows}
    before, after = next((name.split(", then")[0], name) for name in rows if " with " in name and "then" in name)
    assert loss_curve(rows[before]) == loss_curve(rows[after])
    assert [rows[name].records[0]["settings"].get("uniformize", False) for name in (before, after)] == [False, True]


@pytest.mark.parametrize("uniformize", [False, True])
def test_the_uniformizer_is_fitted_on_the_training_classes_alone(uniformize):
    scored, training = torch.rand(30, 8), (torch.rand(60, 8), torch.arange(60) % 6)
    found = finished(scored, SimpleNamespace(settings=SimpleNamespace(uniformize=uniformize)), lambda: training)
    torch.testing.assert_close(found, Uniformizer().fit(*training)(scored) if uniformize else scored)


@pytest.mark.slow
def test_the_cut_text_encoder_gives_the_whole_ones_features():
    texts = ["Where is my card?", "Why was I charged a fee for this transfer?"]
    cached = fine_tuning._lower_states(texts, torch.device("cpu"))
    cut = fine_tuning._LastLayer(models.transformer(models.MINILM), cached["states"], cached["mask"]).eval()
    whole = models.text_features(models.MINILM, texts, torch.device("cpu"))
    torch.testing.assert_close(cut(torch.arange(2)), whole, atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", METHODS)
def test_a_step_down_each_methods_gradient_lowers_it(name):
    def term(name, features):
        torch.manual_seed(0)
        return METHODS[name].build(12, 0)(Step(features, features.sum(), progress=1.0))

    features = (torch.randn(16, 1) + 0.3 * torch.randn(16, 12)).relu().add(0.1).requires_grad_()
    (gradient,) = torch.autograd.grad(term(name, features), features)
    lowered = name.removesuffix(", gradient ratio")  # its factor is a constant only within a step
    assert term(lowered, features - 1e-2 * gradient / gradient.norm()) < term(lowered, features)


def test_the_gradient_ratio_is_one_and_scale_is_free():
    features = torch.rand(8, 4, requires_grad=True)
    loss = ByGradientRatio(lambda rows: rows.exp().sum())(Step(features, 3 * features.sum(), 0))
    assert torch.autograd.grad(loss, features)[0].norm() == pytest.approx(3 * 32**0.5)
    matched = ScaleFree(lambda rows: rows)(Step(50 * features + 7, None, 0))
    assert (matched.mean().item(), matched.var().item()) == pytest.approx((0, 1 / 3), abs=1e-5)


def results_of(scores):
    """From the scores by variant, task and seed."""
    rows = [
        Row(
            task,
            variant,
            None if variant == "none" else "none",
            task,
            [{"seed": s, "metrics": {"score": x}} for s, x in enumerate(by_seed)],
        )
        for variant, by_task in scores.items()
        for task, by_seed in zip(TUNED, by_task, strict=False)
    ]
    named = {(row.cell, row.variant): row for row in rows}
    return SimpleNamespace(rows=rows, row=lambda *key: named.get(key), benchmark=regularizers.BENCHMARK)


def test_the_best_mean_wins_and_an_unfinished_or_diverged_weight_does_not():
    def level(score):
        return [[score]] * len(TUNED)

    scores = {"none": level(50), "URM at 0.001": level(90)}
    by_weight = [level(51), level(52), [[58], *level(50)[1:]], [[None], *level(99)[1:]]]
    for weight, by_task in zip(METHODS["KoLeo"].weights, by_weight, strict=True):
        scores[summary.variant_name("KoLeo", weight)] = by_task
    assert summary.chosen_weights(results_of(scores)) == {"KoLeo": METHODS["KoLeo"].weights[1]}


def test_the_recommended_setting_is_the_best_candidate_of_the_published_tuning():
    (tuning,) = Results.load_all(regularizers_tuning.BENCHMARK, regularizers.PUBLISHED)
    weights, gains = summary.chosen_weights(tuning), summary.gains(tuning)
    tuned = CANDIDATES.keys() & weights.keys()
    ranked = sorted(tuned, key=lambda name: -summary.mean_gain(gains[summary.variant_name(name, weights[name])]).mean)
    assert ranked[0] == BEST
    assert next(name for name in ranked if "U(0, 1)" not in name) == RECOMMENDED


def test_the_table_gives_the_mean_the_median_and_the_worst_task_over_shared_seeds():
    scores = {"none": [[10, 20, 30]] * 3, "ours": [[19, 31, 99], [11, 21], [8, 18, 99]]}
    _, text = summary.tables(results_of(scores))
    figures = [part.strip() for part in text.splitlines()[-2].split("|")[1:-1]]
    assert figures == ["ours", "+3.00 [-1.24, +7.24]", "+1.0", "-2.0", "+10.0", "+1.0", "-2.0"]


def test_the_table_gives_the_lead_over_the_best_control():
    scores = {"none": 10, "dropout at 0.1": 11, "dropout at 0.5": 13, "weight decay at 0.01": 12, "ours": 14}
    _, text = summary.tables(results_of({name: [[score]] for name, score in scores.items()}))
    assert "Lead over dropout at 0.5" in text
    assert [part.strip() for part in text.splitlines()[-2].split("|")[2:4]] == ["+4.00", "+1.00"]


@pytest.mark.slow
def test_every_method_takes_a_step_on_every_task(folder):
    rows = dry_run(regularizers_tuning.BENCHMARK, folder, scale="smoke").rows
    assert len([row for row in rows if row.variant != UNTRAINED]) == len(TUNED) * (1 + 4 * len(summary.GRIDS))
