import copy
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from torch import nn

from allocations import largest_tensor
from gaussian_world import CLASSES, EVEN, FEW, LONG_TAIL, WIDTH, World, accuracy, linear
from support import assert_identical, run_page
from uniform_prior import AdaptedHead, NearestMean, adapt_head


@pytest.fixture
def world():
    return World()


@pytest.fixture
def case(world):
    """A head, its source and a shifted target."""
    return world.head(), world.draw(EVEN)[0], world.draw(EVEN, shifted=True)[0]


@pytest.mark.parametrize(
    ("counts", "shares"),
    [(EVEN, None), (EVEN, "source"), (LONG_TAIL, None), (LONG_TAIL, LONG_TAIL), (FEW, np.array(FEW))],
)
def test_it_gains_on_fresh_rows_of_a_shifted_domain(world, counts, shares):
    old = world.head()
    new = adapt_head(old, world.draw(EVEN)[0], world.draw(counts, shifted=True)[0], class_shares=shares)
    fresh = world.draw(counts, shifted=True)
    assert new.report.action == "adapted"
    assert accuracy(new, *fresh) > accuracy(old, *fresh) + 0.1


@pytest.mark.parametrize("shares", [None, "source", [1] * CLASSES])
def test_without_a_shift_the_predictions_stay(world, shares):
    old, (source, _), (target, _) = world.head(), world.draw(EVEN), world.draw(EVEN)
    new = adapt_head(old, source, target, class_shares=shares)
    assert (new.report.action, new.report.changed) == ("unchanged", 0)
    torch.testing.assert_close(new(target), old(target))


@pytest.mark.parametrize("counts", [LONG_TAIL, FEW])
@pytest.mark.parametrize("source_counts", [EVEN, LONG_TAIL[::-1]])
def test_a_new_class_mix_is_not_taken_for_a_new_domain(world, counts, source_counts):
    old = world.head()
    old.bias.data += torch.tensor(source_counts).log()
    new = adapt_head(old, world.draw(source_counts)[0], world.draw(counts)[0])
    fresh = world.draw([10 * count for count in counts])
    assert new.report.action == "reweighted"
    assert accuracy(new, *fresh) > accuracy(old, *fresh)
    assert new.report.class_shares == pytest.approx(np.array(counts) / sum(counts), abs=0.04)


@pytest.mark.parametrize("counts", [[400] + [0] * (CLASSES - 1), [400, 20]], ids=["one class", "two, 20 to 1"])
def test_a_shifted_target_that_one_class_dominates_is_not_split(counts):
    world = World(classes=len(counts), gap=4.5 if len(counts) > 2 else 3)
    world.centres[:, WIDTH // 2 :] = 0
    world.move = (torch.arange(WIDTH) >= WIDTH // 2).float()  # which the head does not see
    old, (target, _) = world.head(), world.draw(counts, shifted=True)
    with pytest.warns(UserWarning, match="mostly one class.*rows_to_label"):
        new = adapt_head(old, world.draw([200] * len(counts))[0], target)
    assert_identical(new(target), old(target).detach())


def test_a_class_that_the_head_takes_for_three_is_not_split_further():
    world, centres = World(), 4 * torch.eye(CLASSES, WIDTH)
    world.centres, world.move = centres, 0.5 * (torch.arange(WIDTH) >= WIDTH // 2)
    old, source = world.head(), world.draw([200] * CLASSES)[0]
    world.centres = 0.29 * centres[0] + 0.5 * centres[:3] + 5 * torch.eye(WIDTH)[CLASSES : CLASSES + 3]  # three styles
    target, _ = world.draw([300] * 3, shifted=True)
    with pytest.warns(UserWarning, match="mostly one class, or a few"):
        assert adapt_head(old, source, target).report.changed == 0


@pytest.mark.parametrize("shares", [None, "source"])
def test_a_shift_towards_a_class_is_not_taken_for_new_proportions(shares):
    world = World(classes=5, width=16, gap=2.5)
    world.move = 0.8 * (world.centres[0] - world.centres.mean(0))
    old, (target, labels) = world.head(), world.draw([200] * 5, shifted=True)
    new = adapt_head(old, world.draw([200] * 5)[0], target, class_shares=shares)
    assert accuracy(new, target, labels) >= accuracy(old, target, labels)


def test_a_small_shift_of_narrow_features_does_not_merge_classes_that_overlap():
    pixels, labels = load_digits(return_X_y=True)
    rows = PCA(6, svd_solver="full").fit_transform(pixels / 16)
    old = LogisticRegression(max_iter=1000).fit(rows[::2], labels[::2])
    target = rows[1::2] + 0.3 * (np.arange(6) == 5)
    new = adapt_head(old, rows[::2], target)
    assert new.report.action == "adapted"
    assert (new.predict(target).numpy() == labels[1::2]).mean() > old.score(target, labels[1::2]) - 0.02


def test_a_few_dozen_shifted_samples_need_labels_or_proportions(world):
    old, source, (target, labels) = world.head(), world.draw(EVEN)[0], world.draw([8] * CLASSES, shifted=True)
    with pytest.warns(UserWarning, match="a shift takes 100"):
        assert adapt_head(old, source, target).report.changed == 0
    for given in ({"labels": labels}, {"class_shares": "source"}):
        assert adapt_head(old, source, target, **given).report.action == "adapted"


def test_true_shares_of_unshifted_rows_are_used_without_a_warning(world, recwarn):
    old, (target, _) = world.head(), world.draw(FEW)
    new = adapt_head(old, world.draw(EVEN)[0], target, class_shares=FEW)
    assert set(new.predict(target).tolist()) == {0, 1} < set(old(target).argmax(1).tolist())
    assert not recwarn


def test_shares_that_unshifted_rows_contradict_are_set_aside(world):
    old, (target, labels) = world.head(), world.draw(FEW)
    with pytest.warns(UserWarning, match="contradict class_shares"):
        new = adapt_head(old, world.draw(EVEN)[0], target, class_shares="source")
    assert accuracy(new, target, labels) >= accuracy(old, target, labels)


@pytest.mark.filterwarnings("ignore:adapt_head")
def test_the_report_tells_what_happened(case, world):
    old, source, target = case
    new, further = adapt_head(*case), adapt_head(old, source, target + world.move)
    assert new.report.changed == pytest.approx(float((new.predict(target) != old(target).argmax(1)).float().mean()))
    assert new.report.class_shares == pytest.approx((new.predict(target).bincount() / len(target)).tolist())
    assert adapt_head(old, source, world.draw(EVEN)[0]).report.shift < 0.1 < new.report.shift < further.report.shift
    assert f"Predictions changed: {new.report.changed:.1%}" in str(new.report)


@pytest.mark.parametrize(
    ("source_rows", "target_rows", "reason"),
    [
        (slice(None), slice(0), "too few distinct samples"),
        (slice(None), slice(1), "too few distinct samples"),
        (slice(None), slice(None, None, 60), "too few distinct samples"),
        (slice(None), torch.arange(500) % 5, "too few distinct samples"),
        (slice(0), slice(None), "source's samples"),
        (slice(None, None, 80), slice(None), "source's samples"),
        (slice(40), slice(None), "source's samples"),
    ],
)
def test_thin_evidence_leaves_the_head_as_it_was_and_says_why(case, source_rows, target_rows, reason):
    old, source, target = case
    with pytest.warns(UserWarning, match=reason):
        new = adapt_head(old, source[source_rows], target[target_rows])
    torch.testing.assert_close(new(target), old(target))
    assert math.isnan(new.report.shift)
    assert "not measured" in str(new.report)


def test_a_class_that_the_source_lacks_keeps_its_rows(case):
    old, source, target = case
    new = adapt_head(old, source[old(source).argmax(1) != 3], target)
    assert new.report.changed > 0.05
    assert torch.equal(new.predict(target) == 3, old(target).argmax(1) == 3)


def test_a_nearest_mean_keeps_its_class_ids_whatever_the_units(world):
    (source, labels), (target, truth) = world.draw(EVEN), world.draw(EVEN, shifted=True)
    old = NearestMean().fit(source, 10 * labels - 7)
    answers = adapt_head(old, source, target).predict(target)
    assert (answers == 10 * truth - 7).float().mean() > (old.predict(target) == 10 * truth - 7).float().mean() + 0.1
    for unit in (1e-4, 1e4):
        new = adapt_head(NearestMean().fit(unit * source, 10 * labels - 7), unit * source, unit * target)
        assert (new.predict(unit * target) == answers).float().mean() > 0.99


@pytest.mark.parametrize("shares", [None, "source", [1, 1]])
def test_one_logit_stays_one_logit(shares):
    world = World(classes=2, gap=2.5)
    two = world.head()
    one = linear(two.weight.diff(dim=0), two.bias.diff())
    (source, _), (target, labels) = world.draw([300, 300]), world.draw([300, 300], shifted=True)
    new = adapt_head(one, source, target, class_shares=shares)
    assert accuracy(new, target, labels) > accuracy(one, target, labels) + 0.05
    expected = adapt_head(two, source, target, class_shares=shares)(target).diff()
    torch.testing.assert_close(new(target), expected, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_and_autocast(case, dtype):
    old, source, target = case
    expected = adapt_head(*case).predict(target)
    with torch.autocast("cpu"):
        new = adapt_head(old.to(dtype), source.to(dtype), target.to(dtype))
    assert (new.predict(target.to(dtype)) == expected).float().mean() > 0.98
    assert (new.to(dtype).predict(target.to(dtype)) == expected).float().mean() > 0.98


def test_a_head_without_a_bias_behind_dropout_on_arrays(world):
    old, (source, _), (target, labels) = linear(world.centres, None), world.draw(EVEN), world.draw(EVEN, shifted=True)
    new = adapt_head(nn.Sequential(nn.Dropout(), old), source.numpy(), target.double().numpy())
    assert accuracy(new, target.numpy(), labels) > accuracy(old, target, labels) + 0.1


def test_more_classes_than_features():
    world = World(classes=40, width=24, gap=6)
    world.move *= 0.6
    old, (target, labels) = world.head(), world.draw([30] * 40, shifted=True)
    new = adapt_head(old, world.draw([30] * 40)[0], target)
    # The shift is small, so the old head keeps a say, and with it some of its mistakes.
    assert 1 - accuracy(new, target, labels) < 0.6 * (1 - accuracy(old, target, labels))


def test_more_rows_than_it_learns_from_in_the_order_of_their_classes(world):
    old, (target, labels) = world.head(), world.draw([2500] * CLASSES, shifted=True)
    new = adapt_head(old, world.draw([2500] * CLASSES)[0], target, class_shares="source")
    assert accuracy(new, target, labels) > accuracy(old, target, labels) + 0.1
    assert new.report.class_shares == pytest.approx([1 / CLASSES] * CLASSES, abs=0.02)


def test_dead_features_rows_of_zeros_and_a_source_without_spread_give_finite_logits(world):
    old, (source, labels), (target, _) = world.head(), world.draw(EVEN), world.draw(EVEN, shifted=True)
    source[:, :5], target[:, :5], target[::9] = 0, 0, 0
    for rows in (source, world.centres[labels]):
        assert adapt_head(old, rows, target)(target).isfinite().all()


def test_it_is_a_guest(case):
    old, source, target = case
    before = copy.deepcopy((old.state_dict(), source, target, torch.get_rng_state()))
    new = adapt_head(old, source.requires_grad_(), target)
    assert_identical((old.state_dict(), source.detach(), target, torch.get_rng_state()), before)
    assert old.training
    torch.rand(3)
    assert_identical(adapt_head(*case).state_dict(), new.state_dict())
    logits = new(target)
    old.weight.data.zero_()
    assert_identical(new(target), logits)


def test_gradients_pass_through_even_at_zero_and_after_inference_mode(case):
    with torch.inference_mode():
        new = adapt_head(*case)
    rows = case[2].relu().index_fill(0, torch.tensor(0), 0).requires_grad_()
    new(rows)[:, 0].sum().backward()
    assert rows.grad.isfinite().all()
    assert rows.grad.any()


@pytest.mark.parametrize(("counts", "shifted"), [(EVEN, True), (FEW, False), (EVEN, False)])
def test_it_is_saved_loaded_exported_and_maps_each_row_by_itself(world, counts, shifted, tmp_path):
    target = world.draw(counts, shifted=shifted)[0]
    new = adapt_head(world.head(), world.draw(EVEN)[0], target)
    save_file(new.state_dict(), tmp_path / "head.safetensors")
    torch.save(new.state_dict(), tmp_path / "head.pt")
    for state in (load_file(tmp_path / "head.safetensors"), torch.load(tmp_path / "head.pt", weights_only=True)):
        loaded = AdaptedHead()
        loaded.load_state_dict(state)
        assert_identical(loaded(target), new(target))
        assert loaded.report == new.report
    exported = torch.export.export(new, (target[:4],), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()
    for head in (new, exported):
        torch.testing.assert_close(head(target[7:8]), new(target)[7:8], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": torch.tensor(99)}, "Upgrade"),
        ({"old_bias": torch.zeros(3)}, "does not fit"),
        ({"adapted": torch.arange(CLASSES) + 1}, "does not fit"),
        ({"class_ids": torch.arange(3), "counts": torch.arange(3)}, "does not fit"),
        ({"outcome": torch.tensor(99)}, "does not fit"),
    ],
)
def test_a_damaged_state_is_refused(case, change, message):
    with pytest.raises(ValueError, match=message):
        AdaptedHead().load_state_dict(adapt_head(*case).state_dict() | change)


def test_an_empty_head_says_where_to_get_one():
    for use in (lambda head: head(torch.ones(1, 3)), lambda head: head.report):
        with pytest.raises(RuntimeError, match="adapt_head"):
            use(AdaptedHead())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target_features": torch.ones(50, 47)}, "target_features, of width 47"),
        ({"source_features": torch.ones(50, 49)}, "source_features, of width 49"),
        ({"target_features": torch.full((50, 48), torch.nan)}, "Sample 0 of target_features holds NaN"),
        ({"source_features": torch.full((50, 48), torch.inf)}, "Sample 0 of source_features"),
        ({"target_features": (torch.ones(50, 48), None)}, "unpack what embed returns"),
        ({"class_shares": [1, 1]}, "has 8 classes"),
        ({"class_shares": [-1] + [1] * 7}, "not negative"),
        ({"class_shares": [0] * 8}, "not all zero"),
        ({"class_shares": "uniform"}, 'None, "source" or a list'),
    ],
)
def test_bad_input_gets_its_cause_and_a_remedy(case, change, message):
    arguments = dict(zip(("head", "source_features", "target_features"), case, strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        adapt_head(**arguments | change)


def test_the_manuals_example_runs_and_gains(tmp_path, monkeypatch):
    pytest.importorskip("mlxtend")
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/adapt-head.md")
    assert names["after"] > names["before"] + 0.03


@pytest.mark.parametrize("shares", [None, [1] * CLASSES])
def test_a_balanced_head_is_not_reweighted_for_a_long_tail_in_the_source(shares):
    world = World(gap=2.2)
    source, (target, labels) = world.draw([4 * count for count in LONG_TAIL])[0], world.draw([400] * CLASSES)
    adapted = adapt_head(world.head(), source, target, class_shares=shares)
    assert accuracy(adapted, target, labels) > accuracy(world.head(), target, labels) - 0.005


def test_copies_of_unshifted_rows_are_no_shift(world):
    assert (
        adapt_head(world.head(), world.draw(EVEN)[0], world.draw([5] * 8)[0].repeat(20, 1)).report.action != "adapted"
    )


@pytest.mark.parametrize(("classes", "advised"), [(4, False), (2, True)])
def test_the_report_points_out_classes_that_are_never_predicted(classes, advised):
    head = torch.nn.Linear(16, 4, bias=False)
    torch.nn.init.eye_(head.weight)
    source, target = (8 * torch.eye(16)[torch.arange(400) % count] + torch.randn(400, 16) for count in (4, classes))
    report = adapt_head(head, source, target + 2 * (torch.arange(16) > 7)).report
    assert report.action == "adapted"
    assert ("almost never predicted: 2 of 4" in str(report)) == advised


def test_a_problem_past_memory_is_refused_before_any_row_is_read():
    rows = torch.full((1, 4), torch.nan).expand(10**6, -1)
    with pytest.raises(ValueError, match="at most 2,684 samples of each domain"):
        adapt_head(nn.Linear(4, 50_000), rows, rows)


@pytest.mark.filterwarnings("ignore:adapt_head")
def test_a_head_of_very_many_classes_scores_its_rows_in_blocks():
    head, rows = nn.Linear(4, 50_000), torch.randn(300, 4)
    assert largest_tensor(lambda: adapt_head(head, rows, rows + 1).predict(rows)) <= 2**22
