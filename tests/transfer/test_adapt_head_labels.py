"""Labels, confidence, and targets that hold more than the head's classes."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from gaussian_world import CLASSES, EVEN, FEW, World, accuracy, linear
from support import assert_identical
from uniform_prior import AdaptedHead, FewShotClassifier, NearestMean, adapt_head, rows_to_label
from uniform_prior.transfer.report import Accuracy


@pytest.fixture
def world():
    return World()


def labels_of(rows, truth):
    return {int(row): int(truth[row]) for row in rows}


def with_twenty(old, source, target, truth):
    return adapt_head(old, source, target, labels=labels_of(rows_to_label(target, 20), truth))


def confidence(head, rows):
    return head(rows).detach().softmax(1).amax(1)


@pytest.mark.parametrize("counts", [EVEN, FEW, [400] + [0] * (CLASSES - 1)])
def test_twenty_labels_gain_and_are_calibrated(world, counts):
    old, target = world.head(), world.draw(counts, shifted=True)
    new, fresh = with_twenty(old, world.draw(EVEN)[0], *target), world.draw(counts, shifted=True)
    assert accuracy(new, *fresh) > max(0.88, accuracy(old, *fresh) + 0.2)
    assert abs(confidence(new, fresh[0]).mean() - accuracy(new, *fresh)) < 0.1
    assert f"from 20 labels: {new.report.old_accuracy} before" in str(new.report)


@pytest.mark.parametrize("shifted", [False, True])
def test_labels_overrule_a_head_that_misnames_classes(shifted):
    world = World(classes=4, gap=5)
    target, truth = world.draw([150] * 4, shifted=shifted)
    truth = torch.tensor([1, 2, 0, 3])[truth]
    assert accuracy(with_twenty(world.head(), world.draw([150] * 4)[0], target, truth), target, truth) > 0.8


def test_the_reports_intervals_hold_the_true_accuracies():
    held = []
    for _ in range(15):
        world = World(gap=2.5)
        old, (target, truth) = world.head(), world.draw(EVEN, shifted=True)
        new = adapt_head(old, world.draw(EVEN)[0], target, labels=labels_of(torch.randperm(640)[:40], truth))
        for head, interval in ((old, new.report.old_accuracy), (new, new.report.new_accuracy)):
            held.append(interval is not None and interval.low <= accuracy(head, target, truth) <= interval.high)
    assert sum(held) >= 25


def test_labels_do_not_undo_what_it_finds_without_them(world):
    arguments, (target, truth) = (world.head(), world.draw(EVEN)[0]), world.draw(EVEN, shifted=True)
    without = accuracy(adapt_head(*arguments, target), target, truth)
    assert accuracy(with_twenty(*arguments, target, truth), target, truth) > without - 0.01


@pytest.mark.parametrize(("classes", "width", "gap", "each"), [(40, 64, 2.5, 24), (8, 48, 2, 80)])
def test_labels_too_few_to_tell_the_classes_apart_do_not_spoil_a_weak_head(classes, width, gap, each):
    gains = []
    for _ in range(20):
        world = World(classes, width, gap)
        world.move *= 0.5
        old, (target, truth) = world.head(), world.draw([each] * classes, shifted=True)
        labels = labels_of(torch.randperm(len(truth))[:20], truth)
        new = adapt_head(old, world.draw([each] * classes)[0], target, labels=labels)
        fresh = world.draw([each] * classes, shifted=True)
        gains.append(accuracy(new, *fresh) - accuracy(old, *fresh))
    assert np.mean(gains) > 0


def test_labels_that_bear_out_an_unshifted_head_leave_it_as_it_was(world):
    old, (target, truth) = world.head(), world.draw(EVEN)
    new = with_twenty(old, world.draw(EVEN)[0], target, truth)
    assert_identical(new(target), old(target).detach())
    assert new.report.old_accuracy == new.report.new_accuracy is not None


@pytest.mark.parametrize("shift", [0, 0.4])
@pytest.mark.parametrize("picked", ["mistakes", "least sure", "one class"])
def test_labels_of_unusual_rows_do_no_harm_and_estimate_nothing(picked, shift):
    world = World(gap=2.5)
    world.move *= shift
    old, (target, truth) = world.head(), world.draw(EVEN, shifted=True)
    order = torch.randperm(len(truth))
    rows = {
        "mistakes": order[(old(target).argmax(1) != truth)[order]],
        "least sure": confidence(old, target).argsort(),
        "one class": order[truth[order] == 2],
    }[picked][:20]
    new, fresh = (
        adapt_head(old, world.draw(EVEN)[0], target, labels=labels_of(rows, truth)),
        world.draw(EVEN, shifted=True),
    )
    assert accuracy(new, *fresh) > accuracy(old, *fresh) - 0.01
    assert new.report.new_accuracy is None
    assert "unlike the rest" in str(new.report)


def test_labels_come_in_any_container_and_as_the_heads_own_names(world):
    names, (source, classes), (target, truth) = (
        np.array(list("hgfedcba")),
        world.draw(EVEN),
        world.draw(EVEN, shifted=True),
    )
    old, rows = NearestMean().fit(source, names[classes]), rows_to_label(target, 20)
    given = {row: str(names[truth[row]]) for row in rows}
    expected, column = adapt_head(old, source, target, labels=given), [given.get(row) for row in range(len(target))]
    assert (expected.predict(target) == names[truth]).mean() > 0.9
    by_tensor = dict(zip(torch.tensor(rows[::-1]), names[truth[rows[::-1]]], strict=True))
    for labels in (by_tensor, column, pd.Series(column), dict(enumerate(column))):
        assert_identical(adapt_head(old, source, target, labels=labels).state_dict(), expected.state_dict())


@pytest.mark.parametrize("count", [1, 4, 640])
def test_any_number_of_labels_serves(world, count):
    old, (target, truth) = world.head(), world.draw(EVEN, shifted=True)
    new = adapt_head(old, world.draw(EVEN)[0], target, labels=labels_of(rows_to_label(target, count), truth))
    assert new.report.labels == count
    assert accuracy(new, target, truth) > accuracy(old, target, truth)


def test_labels_mend_the_confidence_of_a_head_that_needs_no_other_change():
    world = World(gap=1.2)
    old, (target, truth) = linear(10 * world.centres, None), world.draw(EVEN)
    new = adapt_head(old, world.draw(EVEN)[0], target, labels=labels_of(torch.randperm(640)[:60], truth))
    assert (new.report.action, new.report.changed) == ("reweighted", 0)
    before, after = (confidence(head, target).mean() - accuracy(head, target, truth) for head in (old, new))
    assert abs(after) < 0.15 < 0.3 < before


def test_a_wrong_label_or_two_cannot_discredit_the_head(world):
    arguments, (target, truth) = (world.head(), world.draw(EVEN)[0]), world.draw(EVEN, shifted=True)
    new = adapt_head(*arguments, target, labels=labels_of(rows_to_label(target, 2), (truth + 1) % CLASSES))
    assert accuracy(new, target, truth) > accuracy(adapt_head(*arguments, target), target, truth) - 0.03


@pytest.mark.parametrize("shifted", [False, True])
def test_labels_that_side_with_the_old_head_keep_it(shifted):
    world = World(gap=2.5)
    old, (target, _) = world.head(), world.draw(EVEN if shifted else FEW, shifted=shifted)
    new = adapt_head(old, world.draw(EVEN)[0], target, labels=old(target).argmax(1))
    assert (new.report.changed, new.report.new_accuracy.estimate) == (0, 1)


@pytest.mark.parametrize("load", [load_breast_cancer, load_wine])
@pytest.mark.parametrize("origin", [0, 100])
def test_a_table_whose_columns_have_their_own_units(load, origin):
    rows, truth = load(return_X_y=True)
    source, target = rows[::2], rows[1::2] * (1 + 0.1 * np.random.RandomState(1).randn(rows.shape[1]))
    source, target = (each + origin * rows.std(0) for each in (source, target))
    old = make_pipeline(StandardScaler(), LogisticRegression()).fit(source, truth[::2])
    new = adapt_head(old, source, target)
    assert (new.predict(target).numpy() == truth[1::2]).mean() >= old.score(target, truth[1::2])


def test_a_label_teaches_a_class_that_the_source_lacks(world):
    old, (source, _), (target, truth) = world.head(), world.draw(EVEN), world.draw(EVEN, shifted=True)
    new = with_twenty(old, source[old(source).argmax(1) != 0], target, truth)
    assert accuracy(new, target[:80], truth[:80]) > accuracy(old, target[:80], truth[:80]) + 0.2


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ({640: 0}, "sample 640, but the samples are numbered from 0 to 639"),
        ({-1: 0}, "sample -1"),
        ({"a.png": 0}, "by their positions"),
        ({0: 8}, r"the class 8, but the head's classes are \[0, 1"),
        ({0: "cat"}, "the class 'cat'"),
        ({0: 0.5}, "one integer"),
        ({torch.tensor(0): 1, torch.tensor(0): 2}, "two classes"),
        ([0, 1, 2], "dict from the samples' positions"),
    ],
)
def test_bad_labels_get_their_cause_and_a_remedy(world, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        adapt_head(world.head(), world.draw(EVEN)[0], world.draw(EVEN)[0], labels=labels)


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (0, 20), (13, 20), (20, 20), (700, 1000)])
def test_the_interval_is_scipys(right, rows):
    assert Accuracy.of(right, rows)[1:] == pytest.approx(
        binomtest(right, rows).proportion_ci(method="wilsoncc"), abs=1e-4
    )


def test_without_labels_its_confidence_is_closer_to_its_accuracy_than_the_old_heads():
    world = World(gap=2.5)
    old, fresh = world.head(), world.draw(EVEN, shifted=True)
    new = adapt_head(old, world.draw(EVEN)[0], world.draw(EVEN, shifted=True)[0], class_shares="source")
    before, after = (abs(confidence(head, fresh[0]).mean() - accuracy(head, *fresh)) for head in (old, new))
    assert after < before


def test_a_weak_head_of_many_classes_does_not_become_too_sure():
    world = World(classes=50, width=128, gap=2.5)
    world.move *= 0.4
    target, truth = world.draw([16] * 50, shifted=True)
    new = adapt_head(world.head(), world.draw([16] * 50)[0], target)
    assert new.report.action == "adapted"
    assert abs(confidence(new, target).mean() - accuracy(new, target, truth)) < 0.04


def test_twenty_labels_do_not_make_a_weak_head_of_many_classes_too_sure():
    gaps = []
    for _ in range(8):
        world = World(classes=50, width=128, gap=6)
        old, source = linear(world.centres / 4, None), world.draw([16] * 50)[0]  # about calibrated on the target
        world.centres, world.move = 0.4 * world.centres, 0.4 * world.move
        target, truth = world.draw([16] * 50, shifted=True)
        new = with_twenty(old, source, target, truth)
        assert new.report.action == "adapted"
        gaps.append([abs(confidence(head, target).mean() - accuracy(head, target, truth)) for head in (old, new)])
    before, after = np.mean(gaps, 0)
    assert after < before + 0.04


@pytest.mark.parametrize("shift", [0, 0.5])
def test_unknown_classes_are_no_shift_and_can_still_be_rejected(shift):
    world = World(classes=10, gap=5)
    world.move *= shift
    old = linear(world.centres[:7], -world.centres[:7].square().sum(1) / 2)
    target, truth = world.draw([80] * 10, shifted=True)
    new = adapt_head(old, world.draw([80] * 7)[0], target)
    assert (new.report.action == "adapted") == bool(shift)
    before, after = (roc_auc_score(truth < 7, head(target).detach().double().softmax(1).amax(1)) for head in (old, new))
    assert after > before - 0.03


@pytest.mark.parametrize("domain", [0, 1])
@pytest.mark.parametrize("factor", [100, -1e6])
def test_outliers_change_little(world, domain, factor):
    rows, fresh = [world.draw(EVEN)[0], world.draw(EVEN, shifted=True)[0]], world.draw(EVEN, shifted=True)
    clean = accuracy(adapt_head(world.head(), *rows), *fresh)
    rows[domain][::100] *= factor
    assert accuracy(adapt_head(world.head(), *rows), *fresh) > max(clean - 0.03, 0.85)


@pytest.mark.parametrize("shares", [None, "source"])
def test_a_good_head_is_not_traded_for_the_means_of_a_few_source_rows(shares):
    world = World(classes=100, width=192, gap=4)
    world.move *= 0.4
    old, (target, truth) = world.head(), world.draw([12] * 100, shifted=True)
    new = adapt_head(old, world.draw([12] * 100)[0], target, class_shares=shares)
    assert new.report.action == "adapted"
    assert accuracy(new, target, truth) > accuracy(old, target, truth)


def test_a_stream_adapts_again_from_the_original_head(world):
    old, source, target = world.head(), world.draw(EVEN)[0], world.draw(EVEN, shifted=True)[0]
    first = adapt_head(nn.Sequential(nn.Dropout(), old), source, target)
    other = target - 1.7 * world.move
    again = adapt_head(first, source, other)
    assert_identical(again(other), adapt_head(old, source, other)(other))
    assert again.report.changed == pytest.approx(float((again.predict(other) != first.predict(other)).float().mean()))
    assert again.state_dict().keys() == first.state_dict().keys()
    assert_identical(adapt_head(again, source, world.draw(EVEN)[0])(source), old(source).detach())


def test_a_stream_loses_neither_labels_nor_an_adaptation(world):
    source, (target, truth) = world.draw(EVEN)[0], world.draw(EVEN, shifted=True)
    taught = with_twenty(world.head(), source, target, truth)
    with pytest.warns(UserWarning, match="would forget"):
        kept = adapt_head(taught, source, target)
    with pytest.warns(UserWarning, match="too few distinct samples"):
        kept = adapt_head(kept, source, target[:5], labels={0: 0})
    assert_identical(kept(target), taught(target))
    assert (kept.report.changed, kept.report.labels) == (0, 20)
    assert with_twenty(kept, source, target, truth).report.action == "adapted"


def test_fewer_labels_replace_many_only_if_the_domain_has_moved_on(world):
    source, (target, truth) = world.draw(EVEN)[0], world.draw(EVEN, shifted=True)
    misnamed = (truth + 1) % CLASSES  # which only labels can teach
    taught = adapt_head(world.head(), source, target, labels=misnamed)
    with pytest.warns(UserWarning, match="would forget"):
        kept = adapt_head(taught, source, target, labels=labels_of(rows_to_label(target, 4), misnamed))
    assert_identical(kept(target), taught(target))
    assert accuracy(with_twenty(taught, source, target, truth), target, truth) > 0.88


def test_a_few_shot_classifier_is_adapted_saved_and_exported(world):
    (source, classes), (target, truth) = world.draw(EVEN), world.draw(EVEN, shifted=True)
    old = FewShotClassifier().fit(source[::16], classes[::16], unlabelled=source)
    new = with_twenty(old, source, target, truth)
    assert accuracy(new, target, truth) > accuracy(old, target, truth) + 0.1
    torch.testing.assert_close(adapt_head(old, source, source)(target), old(target))
    loaded = AdaptedHead()
    loaded.load_state_dict(new.state_dict())
    exported = torch.export.export(new, (target[:4],), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()
    for head in (loaded, pickle.loads(pickle.dumps(new)), exported):
        torch.testing.assert_close(head(target[7:8]), new(target)[7:8], atol=1e-4, rtol=1e-4)
    assert loaded.report == new.report


def test_the_plain_layer_predicts_exactly_as_the_adapted_head(world):
    (target, truth), fresh = world.draw(EVEN, shifted=True), world.draw(EVEN, shifted=True)[0]
    new = with_twenty(world.head(), world.draw(EVEN)[0], target, truth)
    assert torch.equal(new.to_linear(target[:2])(fresh).argmax(1), new.predict(fresh))
