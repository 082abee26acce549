import pickle

import pytest
import torch
from torch.distributions import Normal

from support import regularizer
from uniform_prior import Adversarial, Divergence, FeatureL2, diagnose

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
HALF = torch.arange(8) % 2


class Mean(Divergence):
    def measure(self, features, context):
        return features.mean()


def fed(features_at, calls, reg=None, **options):
    reg = reg or regularizer(**{"divergence": Mean()} | options)
    for call in range(calls):
        reg(features_at(call).requires_grad_())
    return reg


def dying(call):
    return torch.rand(64, 8) * (HALF if call >= 50 else 1)


def drifting(call):
    """From a distance of 1.06 to one of 1.24."""
    return torch.rand(64, 8) * 2 + 0.06 + 0.18 * min(call / 300, 1)


def test_dying_units_warn_once_on_a_cpu_without_being_asked():
    with pytest.warns(UserWarning, match="dying: 50%.*against 0%.*lower the weight") as caught:
        stats = fed(dying, 400).stats()
    assert (len(caught), stats["dead_units"]) == (1, 0.5)


def test_features_that_move_away_warn_once():
    with pytest.warns(UserWarning, match=r"moving away.*from 1\.0\d to 1\.2\d.*weight=0.*raise the weight") as caught:
        stats = fed(drifting, 400).stats()
    assert len(caught) == 1
    assert (stats["distance_to_prior"], stats["distance_change"]) == pytest.approx((1.24, 0.18), abs=0.04)


def test_dying_units_bring_no_advice_to_raise_the_weight():
    with pytest.warns(UserWarning, match="dying") as caught:
        stats = fed(lambda call: drifting(call) * (HALF * 3 if call >= 50 else 1), 400).stats()
    assert len(caught) == 1
    assert stats["distance_change"] > 0.5


@pytest.mark.parametrize("ask", ["stats", "remove"])
def test_reading_or_removing_warns_at_the_users_line_also_after_a_pickle(ask):
    reg = pickle.loads(pickle.dumps(fed(dying, 200, weight=0)))
    assert reg.stats()["dead_units"] == 0.5
    reg.weight = 1
    with pytest.warns(UserWarning, match="dying") as caught:
        getattr(reg, ask)()
    assert caught[0].filename == __file__


HARMLESS = {
    "small batches of rare features": lambda call: (torch.rand(4, 8) < (0.5 if call < 100 else 0.002)).float(),
    "units that never lived": lambda call: torch.rand(64, 8) * HALF,
    "one class a batch": lambda call: torch.rand(64, 8) * (torch.arange(8) == call // 5 % 8),
    "an early rise that reverses": lambda call: torch.rand(64, 8) + min(call / 50, 3 - call / 200),
    "one wild batch": lambda call: torch.rand(64, 8) * (1e30 if call == 399 else 1),
    "bad batches": lambda call: torch.rand(64, 8) * {0: torch.nan, 150: torch.inf, 399: torch.nan}.get(call, 1),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_no_false_alarm(case):
    stats = fed(HARMLESS[case], 2500 if case.startswith("small") else 400).stats()
    assert stats["dead_units"] == (0.5 if case == "units that never lived" else 0)
    assert stats["distance_to_prior"] > 0


@pytest.mark.parametrize("divergence", [FeatureL2(), Adversarial(hidden=(), tanh=True, update_every=400)])
def test_a_divergence_that_does_not_aim_at_the_prior_shows_the_drift_without_a_warning(divergence):
    assert fed(drifting, 400, divergence=divergence).stats()["distance_change"] > 0.14


@pytest.mark.parametrize("shape", [(32, 8), (500, 1000)])
def test_the_figures_are_those_of_diagnose(shape):
    features, prior = (3 * torch.randn(8, *shape)).relu() * (torch.arange(shape[1]) % 5 > 0), Normal(0.0, 2.0)
    stats = fed(lambda call: features[call], 8, prior=prior).stats()
    expected = diagnose(features.flatten(0, 1)[:: 1 + shape[0] // 100, :200], prior=prior)
    assert stats["dead_units"] == pytest.approx(expected.dead_units)
    assert stats["distance_to_prior"] == pytest.approx(expected.distance_to_prior, rel=0.02)


def test_loading_a_state_makes_a_new_start():
    reg = fed(lambda call: torch.rand(64, 8) + call, 20)
    assert reg.stats()["distance_change"] > 1
    reg.load_state_dict(reg.state_dict())
    assert fed(lambda call: torch.rand(64, 8), 1, reg).stats()["distance_change"] == 0


def test_a_divergences_own_figure_keeps_its_name():
    class Counting(Mean):
        def measure(self, features, context):
            context.stats["dead_units"] = 7
            return super().measure(features, context)

    assert fed(dying, 1, divergence=Counting()).stats()["dead_units"] == 7
