import pickle

import pytest
import torch
from torch.distributions import Normal

from uniform_prior import diagnose

EVEN = torch.rand(1000, 10, generator=torch.Generator().manual_seed(0)) * 2 - 1
DEAD = EVEN * (torch.arange(10) >= 3)


def test_a_baseline_may_be_a_diagnosis_and_is_shown_but_changes_no_measure():
    result = diagnose(DEAD, baseline=diagnose(EVEN))
    assert str(result) == str(diagnose(DEAD, baseline=EVEN))
    assert "dead units         30.0%     baseline 0.0%" in str(result).splitlines()
    assert result.metrics() == diagnose(DEAD).metrics()


def test_a_baseline_that_cannot_be_compared_is_refused():
    with pytest.raises(ValueError, match="50 samples and the features 1,000"):
        diagnose(EVEN, baseline=EVEN[:50])
    with pytest.raises(ValueError, match="another prior"):
        diagnose(EVEN, baseline=diagnose(EVEN, prior=Normal(0.0, 1.0)))


def test_a_diagnosis_that_was_pickled_without_a_baseline_field_prints():
    earlier = diagnose(DEAD)
    del vars(earlier)["_baseline"]
    assert str(pickle.loads(pickle.dumps(earlier))) == str(diagnose(DEAD))
