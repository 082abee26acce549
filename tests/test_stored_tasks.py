"""The samplers, learners and results that the first release stored."""

import pickle
from dataclasses import replace

import pytest
import torch

from stored.make_release_0_1_tasks import STRATEGIES, new_reptile, new_sampler, rest_of_epoch, two_steps
from support import ROOT


@pytest.fixture
def stored():
    return torch.load(ROOT / "tests" / "stored" / "release_0_1_tasks.pt", weights_only=False)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("name", STRATEGIES)
def test_a_sampler_finishes_its_epoch_as_it_did(stored, name, whole, monkeypatch):
    # A state holds no options, so the program names that release's search, as the changelog says. A pickle holds them.
    monkeypatch.setitem(STRATEGIES, "search", replace(STRATEGIES["search"], anchors=False, views=1))
    if whole:
        tasks = pickle.loads(stored[name]["whole"])
    else:
        tasks = new_sampler(name, stored["images"], stored["model"], seed=0)
        tasks.load_state_dict(stored[name]["state"])
    assert (tasks.strategy, tasks.epoch, tasks.remaining()) == (STRATEGIES[name], 2, [0, 2])
    torch.testing.assert_close(rest_of_epoch(tasks), stored[name]["expected"])


def test_a_pickled_sampler_stays_in_its_epoch_as_it_did(stored):
    tasks = pickle.loads(stored["random labels"]["whole"])
    torch.testing.assert_close(*(list(torch.utils.data.DataLoader(tasks, 2, collate_fn=tasks.collate)) for _ in "ab"))


def test_reptile_goes_on_as_it_did(stored):
    reptile, (state, weights) = new_reptile(seed=0), stored["reptile"]["states"]
    reptile.load_state_dict(state)
    reptile.model.load_state_dict(weights)
    for resumed in (reptile, pickle.loads(stored["reptile"]["whole"])):
        assert two_steps(resumed, stored["images"]) == pytest.approx(stored["reptile"]["expected"])


def test_a_comparison_and_a_diagnosis_print_as_they_did(stored):
    printed = [str(result) for result in pickle.loads(stored["results"]["whole"])]
    assert printed == [text.replace(" rows of ", " samples of ") for text in stored["results"]["expected"]]
