import math

import numpy as np
import pytest
from scipy import stats

from support import ROOT
from uniform_prior import compare
from uniform_prior.comparison import paired_difference
from uniform_prior.comparison.result import Comparison
from uniform_prior.comparison.runs import Run
from uniform_prior.comparison.verdicts import IGNORES_SEED, IGNORES_SETTING

NAN = math.nan
BASE = [70.0, 74.0, 68.0, 77.0, 71.0]
BETTER = [73.1, 76.8, 71.3, 79.9, 74.2]


def differences(*rows, higher_is_better=True, confidence=0.95):
    """Of each row of scores but the first."""
    runs = [Run(str(name), seed, "", {"score": x}) for name, row in enumerate(rows) for seed, x in enumerate(row)]
    names = [str(name) for name in range(len(rows))]
    return list(Comparison(names, range(len(rows[0])), runs, None, higher_is_better, confidence).differences.values())


@pytest.mark.parametrize(("settings", "seeds", "confidence"), [(2, 2, 0.95), (2, 5, 0.95), (4, 7, 0.95), (3, 30, 0.8)])
def test_intervals_are_scipys_paired_ones_with_bonferronis_level(settings, seeds, confidence):
    scores = np.random.default_rng(0).normal(size=(settings, seeds)) + np.arange(settings)[:, None] / 2
    rows = {f"row {index}": row for index, row in enumerate(scores)}
    result = compare(lambda row, seed: row[seed], rows, seeds=seeds, confidence=confidence, progress=False)
    error_rate = (1 - confidence) / (settings - 1)
    for row, difference in zip(scores[1:], result.differences.values(), strict=True):
        test = stats.ttest_rel(row, scores[0])
        assert difference.interval == pytest.approx(tuple(test.confidence_interval(1 - error_rate)), rel=1e-9)
        assert difference.mean == pytest.approx((row - scores[0]).mean())
        assert (difference.verdict != "no clear difference") == (test.pvalue < error_rate)


@pytest.mark.parametrize("scores", [BETTER, [score + 2 for score in BASE], [*BETTER[:4], NAN]])
@pytest.mark.parametrize("options", [{}, {"higher_is_better": False, "confidence": 0.8}])
def test_runs_from_elsewhere_are_judged_as_compare_judges_its_own(scores, options):
    assert [paired_difference(np.array(scores), BASE, **options)] == differences(BASE, scores, **options)


@pytest.mark.parametrize(
    ("baseline", "message"), [(BASE[:4], "that of scores, 5"), (dict(enumerate(BASE)), "values"), ([BASE], "flat")]
)
def test_scores_that_cannot_be_paired_are_refused(baseline, message):
    with pytest.raises((TypeError, ValueError), match=message):
        paired_difference(BETTER, baseline)


NOISE = {
    "normal": lambda rng, shape: rng.normal(size=shape) + 3 * rng.normal(size=shape[1]),
    "heavy tails": lambda rng, shape: rng.standard_t(3, size=shape),
    "coarse": lambda rng, shape: rng.binomial(20, 0.95, size=shape) / 20,
    "skewed setting": lambda rng, shape: np.vstack(
        [rng.normal(size=(1, shape[1])), 3 * (1 - rng.exponential(size=(shape[0] - 1, shape[1])))]
    ),
}


def false_verdict_rate(noise, settings, seeds, trials):
    """How often any setting is said to help or hurt, when all have the same true mean."""
    rng = np.random.default_rng(0)
    studies = (differences(*NOISE[noise](rng, (settings, seeds)).tolist()) for _ in range(trials))
    return np.mean([any(each.verdict in ("helps", "hurts") for each in study) for study in studies])


@pytest.mark.parametrize(
    ("noise", "settings", "seeds", "lowest"),
    [("normal", 2, 5, 0.035), ("normal", 5, 5, 0.03), ("heavy tails", 2, 5, 0.02), ("coarse", 2, 2, 0)],
)
def test_false_verdicts_stay_at_the_stated_rate(noise, settings, seeds, lowest):
    assert lowest <= false_verdict_rate(noise, settings, seeds, 2000) < 0.065  # three standard errors above 5%


@pytest.mark.slow
def test_the_manuals_rates_of_false_verdicts():
    page = (ROOT / "docs/does-it-help.md").read_text(encoding="utf-8")
    studies = [(2, 3), (2, 5), (5, 5), (2, 20)]
    worst = {noise: max(false_verdict_rate(noise, *study, 10_000) for study in studies) for noise in NOISE}
    assert f"up to {worst.pop('skewed setting'):.1%}" in page
    assert f"at most {max(worst.values()):.1%}" in page


def test_all_intervals_cover_the_true_differences_at_once():
    rng, truth = np.random.default_rng(1), np.array([0.0, 2.0, -1.0, 0.3])
    covered = []
    for _ in range(2000):
        scores = truth[:, None] + rng.normal(size=(4, 5)) * [[0.1], [1], [2], [0.5]] + 5 * rng.normal(size=5)
        intervals = np.array([each.interval for each in differences(*scores.tolist())])
        covered.append(((intervals[:, 0] < truth[1:]) & (truth[1:] < intervals[:, 1])).all())
    assert 0.935 < np.mean(covered) < 0.975  # Bonferroni's rule errs on the wide side


@pytest.mark.parametrize("shift", [0.1, -0.3, 0.8])
def test_the_seeds_needed_give_four_chances_in_five(shift):
    (difference,) = differences(BASE, (BASE + stats.zscore([1, 4, 2, 8, 5], ddof=1) + shift).tolist())

    def power(seeds):
        return stats.nct.sf(stats.t.ppf(0.975, seeds - 1), seeds - 1, abs(shift) * math.sqrt(seeds))

    assert difference.verdict == "no clear difference"
    assert power(difference.seeds_needed - 1) < 0.801
    assert power(difference.seeds_needed) > 0.799


def test_no_number_of_seeds_settles_a_difference_of_nothing():
    (difference,) = differences([1, 2, 3, 4], [2, 1, 4, 3])
    assert (difference.verdict, difference.seeds_needed) == ("no clear difference", None)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_the_direction_decides_between_helps_and_hurts(scale):
    base, better = ([scale * score for score in row] for row in (BASE, BETTER))
    assert [differences(base, better, higher_is_better=up)[0].verdict for up in (True, False)] == ["helps", "hurts"]
    assert [differences(better, base, higher_is_better=up)[0].verdict for up in (True, False)] == ["hurts", "helps"]


def test_equal_differences_are_not_certainty():
    (coincidence,) = differences([0.85, 0.90], [0.90, 0.95])
    assert coincidence.verdict == "no clear difference"
    (steady,) = differences(BASE, [score + 0.1 for score in BASE])
    assert steady.verdict == "helps"
    assert steady.interval[0] < 0.09


@pytest.mark.parametrize(("rows", "note"), [((BASE, BASE), IGNORES_SETTING), (([70] * 5, [71] * 5), IGNORES_SEED)])
def test_scores_without_spread_get_no_verdict(rows, note):
    (difference,) = differences(*rows)
    assert (difference.verdict, difference.notes) == ("no verdict", (note,))
    assert all(map(math.isnan, difference.interval))


@pytest.mark.parametrize(
    ("baseline", "scores", "verdict", "pairs"),
    [
        (BASE, [NAN, *BETTER[1:]], "no verdict", 4),
        (BASE, [math.inf, *BETTER[1:]], "no verdict", 4),
        (BETTER, [NAN, *BASE[1:]], "hurts", 4),
        ([NAN, *BASE[1:]], BETTER, "helps", 4),
        ([NAN, *BETTER[1:]], BASE, "no verdict", 4),
        ([NAN, *BASE[1:]], [NAN, *BETTER[1:]], "helps", 4),
        (BASE, [NAN] * 5, "no verdict", 0),
    ],
)
def test_a_failed_run_never_counts_in_favour_of_its_side(baseline, scores, verdict, pairs):
    (difference,) = differences(baseline, scores)
    assert (difference.verdict, difference.pairs) == (verdict, pairs)
    assert "NaN or infinity" in difference.notes[0]
