"""adapt_head's model, written out row by row in NumPy, as realignment.py's docstring states it."""

import numpy as np
import pytest
import torch
from scipy.special import softmax

from gaussian_world import World
from uniform_prior import adapt_head
from uniform_prior.transfer.realignment import (
    LABEL_PULL,
    LABEL_RIDGE,
    LEAD,
    LEAD_IN_DOUBT,
    LEAN,
    NEIGHBOURS,
    PULL,
    ROUNDS,
    SMALL_SHIFT,
    TEMPERATURE,
)

CLASSES = 4


def centred(values, axis=0):
    return values - values.mean(axis, keepdims=True)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def class_means(values, classes):
    return np.stack([values[classes == each].mean(0) for each in range(CLASSES)])


def mean_square(rows):
    return (rows**2).sum(1).mean()


def ridge(rows, targets, penalty):
    return np.linalg.solve(rows.T @ rows + penalty * np.eye(rows.shape[1]), rows.T @ targets)


def reference(source, target, source_scores, scores, shift, labels):
    """The logits of the target's rows, before they are calibrated."""
    source, target, source_scores, scores = unit(source), unit(target), centred(source_scores, 1), centred(scores, 1)
    classes, count = source_scores.argmax(1), len(target)
    means, table = class_means(source, classes), class_means(source_scores, classes)
    within = source - means[classes]
    nearest = np.argsort(-unit(centred(target)) @ unit(centred(target)).T)[:, 1 : NEIGHBOURS + 1]
    differences = np.concatenate([target - target[others] for others in nearest.T])
    noise = within.T @ within / len(within) + differences.T @ differences / (2 * len(differences))
    values, vectors = np.linalg.eigh(noise)
    whitening = vectors / np.sqrt(values + values.mean())
    whitening /= np.sqrt(mean_square(centred(target) @ whitening))
    z, m, within = centred(target) @ whitening, centred(means) @ whitening, within @ whitening
    in_target = count / (np.bincount(scores.argmax(1)) ** 2).sum()
    doubt = mean_square(within) * (1 / (np.bincount(classes) - 1) + in_target).sum() / (m**2).sum()
    old = scores * np.trace(centred(table)) / mean_square(source_scores - table[classes])

    by_head = (scores.mean(0) - source_scores.mean(0)) / (table.diagonal() - source_scores.mean(0))
    by_means = m @ ((target.mean(0) - source.mean(0)) @ whitening) / (m**2).sum(1)
    spread, of_a_class = mean_square(z @ m.T), mean_square(within @ m.T)
    variety = np.clip(2 * (spread - of_a_class) / mean_square(m @ m.T), 0, 1)
    lean = (by_head.max() + by_means.max()) / 2 * (1 - variety) * np.sqrt(of_a_class / spread)
    assert 0 < lean < LEAN
    start = old - (1 - lean / LEAN) * old.mean(0)
    logits = solve(z, m, doubt, start, 2 * doubt * start, {})
    weights = [(shift * np.sqrt(target.shape[1])) ** 4, SMALL_SHIFT**4]
    logits = np.average([logits, TEMPERATURE * old], axis=0, weights=weights)
    if not labels:
        return logits
    labelled, truth = list(labels), np.eye(CLASSES)[list(labels.values())]
    rows = np.c_[z, np.full(count, LABEL_RIDGE**0.5)]
    by_others = [
        rows[row] @ ridge(np.delete(rows[labelled], i, 0), np.delete(truth, i, 0), LABEL_RIDGE)
        for i, row in enumerate(labelled)
    ]
    right, right_by_others = (
        (np.argmax(each, 1) == truth.argmax(1)).sum() + 1 for each in (logits[labelled], by_others)
    )
    trust = 1 / (1 + (right_by_others / right) ** 2)
    missed = truth - trust * softmax(logits[labelled], 1)
    evidence = trust * logits + (1 - trust) * LABEL_PULL * rows @ ridge(rows[labelled], missed, LABEL_RIDGE)
    return solve(z, m, doubt, evidence, evidence, labels)


def solve(z, m, doubt, logits, evidence, labels):
    count = len(z)
    pull, penalty = (1 - doubt) * PULL, np.sqrt(count / CLASSES)
    for _ in range(ROUNDS):
        q = softmax(logits, 1)
        q[list(labels)] = np.eye(CLASSES)[list(labels.values())]
        mix = q.mean(0)
        centres = m - mix @ m

        def error(c, q=q, centres=centres):
            return (q * (((z[:, None] - c * centres) @ m.T) ** 2).sum(2)).sum() / count

        square, slope, _ = np.polyfit([-1, 0, 1], [error(-1), error(0), error(1)], 2)
        c = np.clip(-slope / (2 * square), 0, 1)
        variance = error(c) / (m**2).sum() / (1 - doubt)
        if not labels:
            lead = (LEAD + LEAD_IN_DOUBT * doubt) * np.log(CLASSES)
            distances = ((c * centres[:, None] - c * centres) ** 2).sum(2)
            variance = max(variance, mix @ distances @ mix / (2 * lead))
        gaussian = -((z[:, None] - c * centres) ** 2).sum(2) / (2 * variance)
        votes = np.stack([z[i] @ ridge(np.delete(z, i, 0), np.delete(q - mix, i, 0), penalty) for i in range(count)])
        logits = np.log(mix + 1e-5) + gaussian + pull * votes + evidence
    return logits + pull * (z @ ridge(z, q, penalty) - votes)  # a stored head cannot leave a row out


@pytest.mark.parametrize(("labelled", "gap"), [(0, 2.5), (12, 2.5), (0, 6)])  # the last meets the limit on the lead
def test_the_head_gives_the_references_logits_times_a_factor_a_row(labelled, gap):
    world = World(classes=CLASSES, width=16, gap=gap)
    world.move *= 0.8
    (source, _), (target, truth) = world.draw([40] * CLASSES), world.draw([90, 25, 15, 10], shifted=True)
    source, target = (5 * torch.nn.functional.normalize(rows.double()) for rows in (source, target))
    old, labels = world.head().double(), {row: int(truth[row]) for row in range(0, 140, 12)[:labelled]}
    scores = (old(rows).detach().numpy() for rows in (source, target))
    new = adapt_head(old, source, target, labels=labels)
    expected = reference(source.numpy(), target.numpy(), *scores, new.report.shift, labels)
    found = new(target).numpy()
    np.testing.assert_allclose(unit(centred(found, 1)), unit(centred(expected, 1)), atol=1e-5)
