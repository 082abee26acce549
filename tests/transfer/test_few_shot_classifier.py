import copy
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, softmax
from sklearn.datasets import load_digits, load_iris, load_wine
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn
from torch.nn.functional import normalize

from allocations import largest_tensor
from support import assert_same_state, run_page
from uniform_prior import FewShotClassifier
from uniform_prior.transfer.screening import are_lopsided, without_near_copies

DIGITS, TRUTH = (torch.tensor(part) for part in load_digits(return_X_y=True))
DIGITS = DIGITS.float()
SEEN, FRESH = torch.arange(0, len(TRUTH), 2), torch.arange(1, len(TRUTH), 2)


def draw(counts, seed=0):
    """Rows to label, of the first digits, and the other rows that may be seen."""
    order = SEEN[torch.randperm(len(SEEN), generator=torch.Generator().manual_seed(seed))]
    labelled = torch.cat([order[TRUTH[order] == digit][:count] for digit, count in enumerate(counts)])
    return labelled, order[~torch.isin(order, labelled)]


def fit(labelled, unlabelled=None):
    return FewShotClassifier().fit(
        DIGITS[labelled], TRUTH[labelled], None if unlabelled is None else DIGITS[unlabelled]
    )


def accuracy(classifier, digits=10):
    rows = FRESH[TRUTH[FRESH] < digits]
    return np.mean(np.asarray(classifier.predict(normalize(DIGITS[rows]))) == TRUTH[rows].numpy())


@pytest.fixture(scope="module")
def fitted():
    labelled, rest = draw([2] * 10)
    return FewShotClassifier().fit(DIGITS[labelled], [f"digit {n}" for n in TRUTH[labelled]], DIGITS[rest[:200]])


def naive_log_chances(points, classes, queries):
    """The method of logistic.py and self_training.py, in float64, with scikit-learn's and SciPy's solvers."""
    (count, width), known, kinds = points.shape, len(classes), classes.max() + 1
    counts = np.bincount(classes)
    priors = np.log(counts + 20)
    penalty = 0.05 * (min(2 * points.var(0, ddof=1).sum(), 1) ** 3 if count > width else 1)

    def regress(targets):
        return Ridge(6 * count / width, fit_intercept=False).fit(points, targets).coef_.T

    def self_train(kept):
        targets = np.zeros((count, kinds))
        targets[kept, classes[kept]] = 1
        for step in range(9):
            weights = regress(targets)
            weights /= np.sqrt(((points @ weights) ** 2).mean(0))
            for row in range(known, count if step < 8 else 0):
                targets[row] = softmax(2.5 * np.append(points[row] @ weights, 1.2))[:-1]
        targets[:known] = 0
        scores = points @ regress(targets)
        ratios = [
            scores[kept[classes[kept] == kind], kind].mean() / np.average(scores[:, kind], weights=targets[:, kind])
            for kind in range(kinds)
        ]
        return min(np.clip(ratios, 0, 2).mean(), 1) ** 4 * weights

    def scorer(kept):
        start = 0.8 * self_train(kept) if count > known else np.zeros((width, kinds))
        sizes = np.bincount(classes[kept])
        means = np.stack([points[kept[classes[kept] == kind]].mean(0) for kind in range(kinds)])
        centre = means.mean(0)

        def loss(flat):
            logs = log_softmax((points[kept] - centre) @ flat.reshape(start.shape), 1)[range(len(kept)), classes[kept]]
            moved = ((flat - start.ravel()) ** 2).sum()
            return penalty / 2 * moved - (logs * sizes.mean() / sizes[classes[kept]]).sum()

        weights = minimize(loss, start.ravel(), method="L-BFGS-B").x.reshape(start.shape)
        weights -= weights.mean(1, keepdims=True)
        weights *= 6 * kinds**0.15 * np.exp(np.log(sizes).mean()) ** 0.3 / np.sqrt((weights**2).sum() / kinds)
        variance = ((points[kept] - means[classes[kept]]) ** 2).sum() / max(len(kept) - kinds, 1)
        slope = np.trace((means - centre) @ weights) / ((means - centre) ** 2).sum()
        offsets = slope * variance / sizes / kinds
        return lambda rows, factor: log_softmax(factor * ((rows - centre) @ weights + offsets) + priors, -1), offsets

    (final, offsets), spare, suggested = scorer(np.arange(known)), points[known:], 0
    if len(spare) > 1:
        means = np.stack([points[:known][classes == kind].mean(0) for kind in range(kinds)])
        answers, centred = (final(spare, 1) - priors - offsets).argmax(1), spare - means.mean(0)
        neighbours = cdist(centred, centred, "cosine").argsort(1)[:, 1:6]
        shares = (
            (answers[neighbours] == answers[:, None]).mean(),
            np.mean((centred @ (means - means.mean(0)).T).argmax(1) == answers),
        )
        agreement = np.maximum((kinds * np.array(shares) - 1) / (kinds - 1), 0.1).prod()
        suggested = 0.7 * math.log(agreement / 0.45) * min(len(spare) / (10 * kinds), 1)
        suggested = suggested if kinds > 4 else min(suggested, 0)
    logs = np.linspace(-3, 2, 201)
    evidence = -(((logs - suggested) / 0.2) ** 2) / 2
    for fold in range(4):
        held = [row for kind in range(kinds) if counts[kind] > 1 for row in np.flatnonzero(classes == kind)[fold::4]]
        score, _ = scorer(np.setdiff1d(range(known), held))
        for row in held:
            evidence += (1 - 1 / counts[classes[row]]) * score(points[row], np.exp(logs)[:, None])[:, classes[row]]
    return final(queries, math.exp(softmax(evidence) @ logs))


@pytest.mark.parametrize(
    ("counts", "spare"), [((1, 1, 1), 90), ((1, 3, 9), 90), ((5, 5, 2), 0), ((2, 2, 2), 7), ((2, 1), 0)]
)
def test_it_equals_a_naive_reference(counts, spare):
    classes = torch.cat([torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)), torch.arange(120) % 4])
    rows, known = 2 * torch.randn(4, 16)[classes] + 3 * torch.randn(len(classes), 16), sum(counts)
    seen, queries = rows[: known + spare], rows[-30:]
    classifier = FewShotClassifier().fit(seen[:known], classes[:known], seen[known:])
    points, mapped = (classifier.uniformizer(part).double().numpy() for part in (seen, queries))
    if spare >= 10 and are_lopsided(normalize(seen), classes[:known]):
        points = points[:known]
    expected = naive_log_chances(points, classes[:known].numpy(), mapped)
    np.testing.assert_allclose(classifier(queries).softmax(1), np.exp(expected), atol=0.01)


@pytest.mark.parametrize(("counts", "gain"), [([1] * 10, 0.08), ([4] * 10, 0.02), ([1, 8] * 5, 0.08)])
def test_it_beats_logistic_regression_on_digits_and_knows_how_often_it_is_right(counts, gain):
    gains, excess = [], []
    for seed in range(4):
        labelled, rest = draw(counts, seed)
        ours, plain = fit(labelled, rest), LogisticRegression(C=100).fit(normalize(DIGITS[labelled]), TRUTH[labelled])
        gains.append(accuracy(ours) - accuracy(plain))
        excess.append(ours(DIGITS[FRESH]).softmax(1).amax(1).mean() - accuracy(ours))
    assert np.mean(gains) > gain
    assert abs(np.mean(excess)) < 0.08


@pytest.mark.parametrize(
    "choose",
    [
        lambda rows: rows,
        lambda rows: rows[TRUTH[rows] >= 5],
        lambda rows: rows[TRUTH[rows] == 0],
        lambda rows: rows[(TRUTH[rows] < 2) | ((TRUTH[rows] < 5) & (rows % 20 == 0))],
        lambda rows: rows[:1],
        lambda rows: rows[:20].repeat(30),
    ],
    ids=["half of other classes", "only other classes", "one class", "unbalanced", "one row", "copies"],
)
def test_awkward_unlabelled_rows_do_no_harm(choose):
    draws = [draw([2] * 5, seed) for seed in range(5)]
    assert np.mean([accuracy(fit(few, choose(rest)), 5) - accuracy(fit(few), 5) for few, rest in draws]) > -0.015


@pytest.mark.parametrize("count", [1, 2])
def test_of_two_classes_unlabelled_rows_of_one_do_no_harm_and_rows_of_both_help(count):
    gains = []
    for seed, pair in enumerate(torch.combinations(torch.tensor([1, 2, 3, 5, 7, 8, 9])).tolist()):
        few, rest = draw([count * (digit in pair) for digit in range(10)], seed)
        fresh, *spares = (
            rows[torch.isin(TRUTH[rows], torch.tensor(digits))]
            for rows, digits in [(FRESH, pair), (rest, []), (rest, pair[:1]), (rest, pair[1:]), (rest, pair)]
        )
        alone, *others = ((fit(few, spare).predict(DIGITS[fresh]) == TRUTH[fresh]).float().mean() for spare in spares)
        gains.append([other - alone for other in others])
    first, second, both = np.mean(gains, 0)
    assert min(first, second) > -0.01
    assert both > 0.01


def test_the_labels_of_tight_classes_are_not_taken_for_copies():
    """Two classes are tight and close together, as plain sky and water are, and three are loose."""
    classes, centres = torch.arange(300) % 5, torch.randn(5, 16)
    centres[1] = centres[0] + 0.03 * torch.randn(16)
    rows = centres[classes] + torch.randn(300, 16) * torch.tensor([0.05, 0.05, 1, 1, 1])[classes, None]
    assert len(without_near_copies(normalize(rows), classes[:20])[1]) >= 18


def test_near_copies_of_labelled_rows_change_nothing():
    labelled, rest = draw([2] * 10)
    copies = DIGITS[labelled].repeat(14, 1) + 0.7 * torch.randn(280, 64)
    rows, labels = torch.cat([DIGITS[labelled], copies]), TRUTH[labelled].repeat(15)
    assert_same_state(FewShotClassifier().fit(rows, labels, DIGITS[rest[:300]]), fit(labelled, rest[:300]))


@pytest.mark.parametrize("spare", [0, 200])
def test_a_class_with_few_labels_is_still_predicted(spare):
    recalls = []
    for _ in range(5):
        classes = torch.cat([(torch.arange(33) < 3).long(), torch.arange(600) % 2])
        rows = 0.3 * torch.randn(2, 256)[classes] + torch.randn(633, 256)
        right = FewShotClassifier().fit(rows[:33], classes[:33], rows[33:][:spare]).predict(rows) == classes
        recalls.append([right[-400::2].float().mean(), right[-399::2].float().mean()])
    assert np.mean(recalls, 0).min() > 0.75


@pytest.mark.parametrize(("load", "least"), [(load_iris, 0.9), (load_wine, 0.8)])
def test_narrow_features_that_point_the_same_way_are_not_underfitted(load, least):
    rows, classes = load(return_X_y=True)
    draws = [np.concatenate([np.flatnonzero(classes == kind)[at::9][:5] for kind in range(3)]) for at in range(6)]
    answers = [FewShotClassifier().fit(rows[few], classes[few]).predict(rows).numpy() for few in draws]
    assert np.mean(answers == classes) > least


def test_unlabelled_rows_do_not_make_it_overconfident_of_a_few_classes():
    excess = []
    for seed in range(8):
        labelled, rest = draw([0, 4, 0, 4, 0, 0, 0, 0, 4, 4], seed)
        spare, fresh = (rows[torch.isin(TRUTH[rows], TRUTH[labelled])] for rows in (rest, FRESH))
        classifier = fit(labelled, spare)
        right = classifier.predict(DIGITS[fresh]) == TRUTH[fresh]
        excess.append(classifier(DIGITS[fresh]).softmax(1).amax(1).mean() - right.float().mean())
    assert np.mean(excess) < 0.08


def test_labels_that_mean_nothing_give_no_confidence():
    classifier = FewShotClassifier().fit(DIGITS[SEEN[:400]], torch.arange(400)[torch.randperm(400)] % 4, DIGITS[FRESH])
    assert classifier(DIGITS[FRESH]).softmax(1).amax(1).mean() < 0.4


def test_many_labels_tell_how_common_a_class_is():
    classifier = FewShotClassifier().fit(torch.randn(1000, 8), torch.arange(1000) < 100)
    assert 0.08 < classifier(torch.randn(500, 8)).softmax(1)[:, 1].mean() < 0.2  # the smoothing leans towards 0.5


def test_copies_zeros_and_the_way_of_passing_rows_change_nothing():
    labelled, rest = draw([3] * 4)
    rows, labels, rest = DIGITS[labelled], TRUTH[labelled].tolist(), DIGITS[rest[:60]]
    expected = FewShotClassifier().fit(rows, labels, rest)
    for arguments in [
        (rows.repeat(2, 1), 2 * labels, torch.cat([rows, rest, rest, torch.zeros(5, 64)])),
        (torch.cat([rest[:9], rows]), [None] * 9 + labels, rest[9:]),
        (rows.half().numpy(), pd.Series(labels), pd.DataFrame(rest.numpy())),
        (2.0**100 * rows, labels, 2.0**-100 * rest),
    ]:
        assert_same_state(FewShotClassifier().fit(*arguments), expected)


@pytest.mark.parametrize("rows", [torch.ones(2, 3), torch.zeros(2, 3), torch.ones(40, 3)])
def test_classes_that_cannot_be_told_apart_get_even_chances(rows):
    classifier = FewShotClassifier().fit(rows, torch.arange(len(rows)) % 2, torch.ones(3, 3))
    torch.testing.assert_close(classifier(torch.randn(5, 3)).softmax(1), torch.full((5, 2), 0.5), atol=0.01, rtol=0)


def test_it_fits_the_same_in_any_mode_and_leaves_the_random_state():
    labelled, rest = draw([2] * 3)
    before, expected = torch.get_rng_state(), fit(labelled, rest[:50])
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        classifier = fit(labelled, rest[:50])
    assert_same_state(classifier, expected)
    assert torch.equal(torch.get_rng_state(), before)
    rows = DIGITS[:3].clone().requires_grad_()
    classifier(rows)[:, 0].sum().backward()
    assert rows.grad.abs().sum() > 0


def test_it_is_saved_pickled_and_copied_with_its_labels(fitted, tmp_path):
    torch.save(nn.Sequential(fitted).state_dict(), tmp_path / "state.pt")
    loaded = nn.Sequential(FewShotClassifier())
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for twin in (loaded[0], pickle.loads(pickle.dumps(fitted)), copy.deepcopy(fitted)):
        assert torch.equal(twin(DIGITS), fitted(DIGITS))
        assert twin.predict(DIGITS).tolist() == fitted.classes[fitted(DIGITS).argmax(1)].tolist()
    assert fitted.classes.tolist() == [f"digit {n}" for n in range(10)]


def test_it_is_exported_with_a_model_and_takes_one_row_at_a_time(fitted):
    model, images = nn.Sequential(nn.Flatten(), fitted), DIGITS[:9].view(9, 8, 8)
    exported = torch.export.export(model, (images[:4],), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()
    torch.testing.assert_close(torch.cat([exported(image[None]) for image in images]), model(images))


def test_bad_input_and_bad_states_are_named_and_keep_the_earlier_fit(fitted):
    classifier, rows, labels = copy.deepcopy(fitted), DIGITS[:20], TRUTH[:20]
    other = FewShotClassifier().fit(rows[:, :30], labels).state_dict()
    for call, message in [
        (lambda: classifier.fit(rows, 0 * labels), "at least 2 classes"),
        (lambda: classifier.fit(rows, labels[1:]), "19 labels for 20 samples"),
        (lambda: classifier.fit(rows.log(), labels), "Sample 0 of features holds NaN"),
        (lambda: classifier.fit(rows, labels, rows.log()), "Sample 0 of unlabelled holds NaN"),
        (lambda: classifier.fit(rows, labels, rows[:, 1:]), "unlabelled samples have width 63"),
        (lambda: classifier.fit(rows[:2, :1], [0, 1]), "width 2 to 16,384"),
        (lambda: classifier.fit(rows[:1].expand(20_001, 64), torch.arange(20_001) % 2), "up to 20,000 labels"),
        (lambda: classifier.fit(rows[:1].expand(2001, 64), range(2001)), "got 2,001 of 2,001"),
        (lambda: classifier.predict(rows[:, 1:]), "width 64, but these have width 63"),
        (lambda: classifier.load_state_dict(other | {"weight": torch.zeros(10, 64)}), "does not fit"),
        (lambda: classifier.load_state_dict(other | {"uniformizer.centre": torch.zeros(30).log()}), "not finite"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_same_state(classifier, fitted)
    with pytest.raises(RuntimeError, match="has not been fitted"):
        FewShotClassifier().predict(rows)


def test_memory_does_not_grow_with_the_unlabelled_rows():
    many = torch.randn(400_000, 16)
    assert largest_tensor(lambda: FewShotClassifier().fit(many[:2], [0, 1], many)) < many.numel() / 2


def test_its_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/few-shot.md")
    assert names["accuracy"] > 0.75
    assert_same_state(names["restored"], names["classifier"])
