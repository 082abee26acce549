import copy
import math
from functools import partial
from types import SimpleNamespace

import pytest
import timm
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import domain_shift
import small_data
from benchmark_runs import smoke
from common.frozen.sets import PACS_DOMAINS
from common.harness import Results
from common.shift import feature_baselines, held_out, label_baselines, methods, network_baselines, running, summary
from common.shift.batch_norms import restate_for_source
from common.shift.cases import Draw, draw, hide_classes
from common.shift.domains import Domain, targets_of
from common.shift.metrics import ACCURACY, CALIBRATION, ERRORS, FRESH, UNKNOWNS, measure
from common.shift.scores import Case, by_method, means, minus, only
from common.shift.settings import LONG_TAIL, MIXES, ONE_CLASS, QUARTER, SAME, UNKNOWN
from common.shift.task import Task

CLASSES = [f"kind {number}" for number in range(4)]
HELD_OUT_FAMILIES = ("CIFAR-100", "mini-ImageNet", "Omniglot", "PACS on ResNet-50")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    data = small_data.write(tmp_path_factory.mktemp("data"), "mnist", "usps", "cifar_fs", "mini_imagenet", "omniglot")
    for folder in ("eurosat", *(f"pacs/{domain}" for domain in PACS_DOMAINS)):
        small_data.write_files(data / folder, small_data.class_files(CLASSES, 16, 32))
    others = ("PACS, frozen", "Digits, fine-tuned", *(f"{family}, frozen" for family in HELD_OUT_FAMILIES))
    chosen = ("EuroSAT, fine-tuned", *(f"{cell}: centring" for cell in others))
    with pytest.warns(UserWarning, match="adapt_head"):  # the draws are too small for it
        return smoke(domain_shift.BENCHMARK, data, tmp_path_factory.mktemp("out"), "--only", *chosen)


def test_every_method_is_scored_on_the_same_draws(results):
    scores = {method: only(each, family="EuroSAT") for method, each in by_method(results).items()}
    assert len(scores[methods.NONE]) == 4 * len(MIXES)
    for method in methods.METHODS:
        three_mixes = method in (methods.SOURCE_SHARES, "AdaBN", "TENT", "SHOT", "ADDA")
        left_out = (ONE_CLASS, UNKNOWN) if three_mixes else ()
        assert set(scores[method]) == {case for case in scores[methods.NONE] if case.mix not in left_out}
        assert method in "".join(summary.tables(results))


def test_only_the_new_families_are_held_out(results):
    scores = only(by_method(results)["centring"], shifted=True)
    assert {case.family for case in only(scores, held_out=True)} == set(HELD_OUT_FAMILIES)
    assert len(means(only(scores, family="PACS", held_out=False))) == 12


def test_labelled_rows_and_unknown_classes_are_not_scored():
    answers = torch.tensor([0, 0, 1, -1, 1, 0])
    task = Task(None, None, UNKNOWN, Draw(torch.arange(5), torch.tensor([5])), None, None, None, answers)
    logits = torch.eye(2)[[0, 0, 1, 0, 0]], torch.eye(2)[[0]]
    scores = running.scores_of(task, logits, asked=[0, 1])
    assert (scores[ACCURACY], scores[FRESH]) == (50, 100)


def test_a_result_file_of_an_earlier_release_gives_its_gains(tmp_path):
    def record(method, adapted, fresh):
        settings = {"family": "PACS", "features": "frozen", "method": method}
        metrics = {"accuracy": 0, "art→photo/quarter/adapted": adapted, "art→photo/quarter/fresh": fresh}
        shared = {"cell": "PACS", "setup": "", "seed": 0, "position": [0, 0], "baseline": None, "stands_for": ""}
        return shared | {"variant": method, "settings": settings, "metrics": metrics}

    stored = Results(domain_shift.BENCHMARK, "cpu", tmp_path, [record("none", 60, 50), record("T3A", 65, 48)])
    case = Case("PACS", "frozen", "art", "photo", QUARTER, 0)
    assert by_method(stored) == {"none": {case: 60}, "T3A": {case: 5}}
    assert by_method(stored, FRESH)["T3A"] == {case: -2}


def test_the_metrics_agree_with_scikit_learn_and_a_loop():
    logits, answers = torch.randn(500, 3).round(), torch.randint(-1, 3, (500,))  # rounded, so that some tie
    confidence, predicted = logits.double().softmax(1).max(1)
    sure, right = confidence[answers >= 0], (predicted == answers)[answers >= 0].double()
    bins = [(sure >= low / 10) & (sure < (low + 1) / 10) for low in range(10)]
    error = sum(rows.double().mean() * abs(sure[rows].mean() - right[rows].mean()) for rows in bins if rows.any())
    expected = {ACCURACY: right.mean(), CALIBRATION: error, ERRORS: roc_auc_score(right, sure)}
    expected[UNKNOWNS] = roc_auc_score(answers >= 0, confidence)
    assert measure(logits, answers) == pytest.approx({name: 100 * float(score) for name, score in expected.items()})
    assert math.isnan(measure(logits, answers.abs())[UNKNOWNS])


def test_three_tenths_of_the_classes_are_hidden_and_the_rest_count_from_zero():
    renamed = hide_classes(10, seed=0, source="a")
    assert renamed.sort().values.tolist() == [-1, -1, -1, *range(7)]
    assert not torch.equal(renamed, hide_classes(10, seed=1, source="a"))


def test_typos_change_their_share_of_the_letters():
    typed = held_out.typos(["x"] * 2000, share=0.2)
    assert 1 - typed.count("x") / 2000 == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("mix", "present", "ratio"), [(SAME, 8, 1), (LONG_TAIL, 8, 20), (QUARTER, 2, 1), (ONE_CLASS, 1, 1)]
)
def test_a_draw_has_its_mix_and_no_row_twice_or_from_training(mix, present, ratio):
    labels = torch.arange(4000) % 8
    drawn = draw(labels, mix, seed=0, pair="a→b", first=800)
    rows = torch.cat([drawn.adapted, drawn.fresh])
    assert len(rows.unique()) == len(rows)
    assert rows.min() >= 800
    for part in (drawn.adapted, drawn.fresh):
        counts = labels[part].unique(return_counts=True)[1]
        assert (len(counts), counts.max() / counts.min()) == (present, ratio)


def test_three_seeds_give_a_costly_baseline_every_target():
    domains = [Domain(name, None, None, 1) for name in "abcd"]
    found = [target.name for seed in range(3) for target in targets_of(domains[2], domains, all_pairs=False, seed=seed)]
    assert sorted(found) == ["a", "b", "d"]


def test_a_difference_uses_only_the_cases_that_both_methods_ran():
    first, second = (Case("PACS", "frozen", "art", target, SAME, 0) for target in ("photo", "sketch"))
    assert minus({first: 70.0, second: 10.0}, {first: 60.0}) == {first: 10.0}


def test_restated_norms_keep_the_function_and_make_batch_statistics_harmless_on_the_source():
    network, images = timm.create_model("test_resnet", zero_init_last=False).eval(), torch.rand(64, 3, 64, 64)
    expected = network(images)
    assert not torch.allclose(copy.deepcopy(network).train()(images), expected, atol=1e-2)
    restate_for_source(network, images)
    torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(network.train()(images), expected, atol=1e-2, rtol=1e-2)


def shifted_classes(kept=4):
    """A head, its source, two moved targets with the first `kept` classes, and their labels."""
    torch.manual_seed(0)
    centres, labels = 4 * torch.eye(4, 16), torch.arange(400) % kept
    head = nn.Linear(16, 4).requires_grad_(False)
    head.load_state_dict({"weight": centres / 4, "bias": torch.zeros(4)})
    source = centres[torch.arange(400) % 4] + torch.randn(400, 16)
    return head, source, *(centres[labels] + torch.randn(400, 16) + 0.6 * centres[0] for _ in range(2)), labels


def shot(head, source, adapted, fresh, **options):
    settings = network_baselines.ShotSettings(**options)
    model = network_baselines.train_shot(nn.Identity(), head, source, adapted, settings, seed=0)
    return model(adapted), model(fresh)


def with_labels(method, head, source, adapted, fresh):
    answers, target = torch.arange(800) % 4, Domain("target", None, None)
    trained = SimpleNamespace(features={target.name: torch.cat([adapted, fresh])}, run=SimpleNamespace(device="cpu"))
    labels = {row: row % 4 for row in label_baselines.typiclust(adapted, 20)}
    return method(
        Task(trained, target, SAME, Draw(*torch.arange(800).chunk(2)), head, source, answers[:400], answers, labels)
    )


@pytest.mark.parametrize(
    "baseline",
    [
        *(getattr(feature_baselines, name) for name in ("centring", "coral", "t3a", "lame", "stata")),
        shot,
        partial(with_labels, label_baselines.tune_head),
        partial(with_labels, label_baselines.refit),
    ],
)
def test_a_baseline_gains_where_it_should(baseline):
    head, source, adapted, fresh, labels = shifted_classes()
    after = baseline(head, source, adapted, fresh)[1]
    assert (after.argmax(1) == labels).sum() > (head(fresh).argmax(1) == labels).sum()


def test_shots_partial_set_settings_help_when_classes_are_absent():
    *inputs, labels = shifted_classes(kept=2)
    closed, partial_set = (measure(shot(*inputs, partial_set=on)[1], labels)[ACCURACY] for on in (False, True))
    assert partial_set > closed + 5


@pytest.mark.parametrize("rows", [10, 400], ids=["wide", "tall"])
def test_coral_is_its_formula(rows):
    head, source, adapted, *_ = shifted_classes()
    source, adapted = source[:rows], adapted[:rows]

    def power(of, exponent):
        values, vectors = torch.linalg.eigh(of.T.cov() + source.var(0).mean() * torch.eye(16))
        return vectors * values**exponent @ vectors.T

    expected = head((adapted - adapted.mean(0)) @ power(adapted, -0.5) @ power(source, 0.5) + source.mean(0))
    torch.testing.assert_close(feature_baselines.coral(head, source, adapted, adapted)[0], expected, atol=1e-3, rtol=0)


def test_typiclust_takes_the_middle_of_each_cluster_and_no_row_twice():
    middles = 10 * torch.eye(3, 30)
    rows = torch.cat([middles, middles.repeat(15, 1) + 0.3 * torch.randn(45, 30)])
    assert sorted(label_baselines.typiclust(rows, 3)) == [0, 1, 2]
    assert len(set(label_baselines.typiclust(rows, 20))) == 20
