import re

import pytest
import torch

import regularizers
import regularizers_tuning
import uniform_prior
from common.harness import Results
from common.suite import summary
from common.suite.methods import METHODS
from own_divergence import Drifting
from support import ROOT, assert_identical, regularizer
from uniform_prior import Adversarial, Quantile, SampleQuantile, UniformityRegularizer


def test_the_weights_are_those_of_the_published_tuning_and_of_the_manual():
    (tuning,) = Results.load_all(regularizers_tuning.BENCHMARK, regularizers.PUBLISHED)
    chosen, names = summary.chosen_weights(tuning), ["the paper's", "URM", "feature L2", "quantile", "sample quantile"]
    tuned = {METHODS[name].build(8, 0).function._divergence: chosen[name] for name in names}
    assert {each: UniformityRegularizer(divergence=each, weight="recommended").weight for each in tuned} == tuned
    page = (ROOT / "docs/regularizer.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(\w+\(.*\))` \| ([\d.]+) \|$", page, re.MULTILINE)
    assert {eval(code, dict(vars(uniform_prior))): float(weight) for code, weight in rows} == tuned


def test_the_default_stays_and_the_recommended_weight_may_be_set_later():
    reg, features = UniformityRegularizer(divergence=SampleQuantile()), torch.randn(4, 8, requires_grad=True)
    assert reg.weight == 0.1
    reg.weight = "recommended"
    assert_identical(reg(features), regularizer(divergence=SampleQuantile(), weight=1.0)(features))


def test_the_authors_recipe_has_their_settings_and_their_weight():
    assert Adversarial.for_metric_learning() == Adversarial(chunk=128, update_every=10, betas=(0.5, 0.999), lr=1e-5)
    assert (
        UniformityRegularizer(divergence=Adversarial.for_metric_learning(chunk=96), weight="recommended").weight == 0.2
    )


@pytest.mark.parametrize(
    "divergence", [Drifting(), Adversarial(chunk=128), Adversarial(lr=1e-2), Quantile(decorrelation=0)]
)
def test_what_was_never_tuned_is_refused(divergence):
    with pytest.raises(ValueError, match=r"No weight has been tuned.*sweep.*recommended_weight"):
        UniformityRegularizer(divergence=divergence, weight="recommended")


def test_a_users_divergence_names_its_own():
    divergence = Drifting()
    divergence.recommended_weight = 3
    assert UniformityRegularizer(divergence=divergence, weight="recommended").weight == 3
    divergence.recommended_weight = -3
    with pytest.raises(ValueError, match=r"Drifting\.recommended_weight must be"):
        UniformityRegularizer(divergence=divergence, weight="recommended")
