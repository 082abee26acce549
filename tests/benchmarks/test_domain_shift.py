import copy

import pytest
import timm
import torch
from torch import nn

import domain_shift
import small_data
from benchmark_runs import smoke
from common.frozen.sets import PACS_DOMAINS
from common.shift import feature_peers, methods, network_peers, summary
from common.shift.batch_norms import restate_for_source
from common.shift.cases import LONG_TAIL, MIXES, QUARTER, SAME, draw
from common.shift.domains import Domain, targets_of
from common.shift.scores import Case, by_method, means, minus, only

CLASSES = [f"kind {number}" for number in range(4)]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    data = small_data.write(tmp_path_factory.mktemp("data"), "mnist", "usps")
    for folder in ("eurosat", *(f"pacs/{domain}" for domain in PACS_DOMAINS)):
        small_data.write_files(data / folder, small_data.class_files(CLASSES, 16, 32))
    chosen = ("EuroSAT, fine-tuned", "EuroSAT, SampleQuantile", "PACS, frozen: adapt_head", "Digits, fine-tuned: none")
    with pytest.warns(UserWarning, match="adapt_head: the head is unchanged"):
        return smoke(domain_shift.BENCHMARK, data, tmp_path_factory.mktemp("out"), "--only", *chosen)


def test_every_method_is_scored_on_the_same_cases(results):
    scores = by_method(results)
    cases = [set(only(scores[method], family="EuroSAT", features="fine-tuned")) for method in methods.METHODS]
    assert len(cases[0]) == 4 * len(MIXES) * len(methods.PARTS)
    assert all(each == cases[0] for each in cases)
    assert len(means(only(scores[methods.UNKNOWN_SHARES], family="PACS", shifted=True))) == 12
    assert len(means(only(scores[methods.UNKNOWN_SHARES], family="PACS", shifted=True, held_out=True))) == 6
    assert all(method in summary.tables(results)[1] for method in methods.METHODS if method != methods.NONE)


@pytest.mark.parametrize(("mix", "present", "ratio"), [(SAME, 8, 1), (LONG_TAIL, 8, 20), (QUARTER, 2, 1)])
def test_a_draw_has_its_mix_and_no_row_twice_or_from_training(mix, present, ratio):
    labels = torch.arange(4000) % 8
    drawn = draw(labels, mix, seed=0, pair="a→b", first=800)
    rows = torch.cat([drawn.adapted, drawn.fresh])
    assert len(rows.unique()) == len(rows)
    assert rows.min() >= 800
    for part in (drawn.adapted, drawn.fresh):
        counts = labels[part].unique(return_counts=True)[1]
        assert (len(counts), counts.max() / counts.min()) == (present, ratio)


def test_three_seeds_give_a_costly_peer_every_target():
    domains = [Domain(name, None, None, 1) for name in "abcd"]
    found = [target.name for seed in range(3) for target in targets_of(domains[2], domains, all_pairs=False, seed=seed)]
    assert sorted(found) == ["a", "b", "d"]


def test_a_difference_uses_only_the_cases_that_both_methods_ran():
    first, second = (Case("PACS", "frozen", "art", target, SAME, "fresh", 0) for target in ("photo", "sketch"))
    assert minus({first: 70.0, second: 10.0}, {first: 60.0}) == {first: 10.0}


def test_restated_norms_keep_the_function_and_make_batch_statistics_harmless_on_the_source():
    network, images = timm.create_model("test_resnet", zero_init_last=False).eval(), torch.rand(64, 3, 64, 64)
    expected = network(images)
    assert not torch.allclose(copy.deepcopy(network).train()(images), expected, atol=1e-2)
    restate_for_source(network, images)
    torch.testing.assert_close(network(images), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(network.train()(images), expected, atol=1e-2, rtol=1e-2)


def shot(head, source, adapted, fresh):
    model = network_peers.train_shot(nn.Identity(), head, source, adapted, network_peers.ShotSettings(), seed=0)
    return model(adapted), model(fresh)


@pytest.mark.parametrize(
    "peer", [feature_peers.centring, feature_peers.coral, feature_peers.t3a, feature_peers.lame, shot]
)
def test_a_peer_gains_where_it_should(peer):
    centres, labels = 4 * torch.eye(4, 16), torch.arange(400) % 4
    head = nn.Linear(16, 4).requires_grad_(False)
    head.load_state_dict({"weight": centres / 4, "bias": torch.zeros(4)})
    source, adapted, fresh = (centres[labels] + torch.randn(400, 16) + move * centres[0] for move in (0, 0.6, 0.6))
    before, after = (logits.argmax(1) == labels for logits in (head(fresh), peer(head, source, adapted, fresh)[1]))
    assert after.sum() > before.sum()
