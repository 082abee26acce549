import pytest
import torch
from torch.nn.functional import normalize

from support import assert_identical, assert_same_state
from uniform_prior import Uniformizer
from uniform_prior.evaluation import retrieval


def two_encoders(count=1500):
    """Each has its own offset, and its own directions of noise."""
    meaning = torch.randn(count, 24)
    return [
        meaning + torch.randn(24) + 0.5 * torch.randn(count, 24) + torch.randn(count, 4) @ torch.randn(4, 24) / 2
        for _ in range(2)
    ]


def recall(queries, gallery):
    return retrieval(queries[-500:], range(500), gallery=gallery[-500:], gallery_labels=range(500))["recall@1"]


@pytest.mark.parametrize("captions", [1, 3])
def test_unseen_pairs_are_found_more_easily_also_after_saving(captions):
    texts, images = two_encoders()
    given = texts[:1000].repeat(captions, 1), images[:1000].repeat(captions, 1)
    loaded = [Uniformizer(), Uniformizer()]
    for module, fitted in zip(
        loaded, Uniformizer.for_pairs(given[0] + 0.1 * torch.randn_like(given[0]), given[1]), strict=True
    ):
        module.load_state_dict(fitted.state_dict())
    assert recall(loaded[0](texts), loaded[1](images)) > recall(texts, images) + 0.2


@pytest.mark.parametrize("case", ["already perfect", "unmatched", "unmatched and repeated", "collapsed", "one image"])
def test_without_a_clear_gain_it_warns_and_changes_no_ranking(case):
    first, second = torch.randn(2, 200, 64)
    queries, gallery = {
        "already perfect": (first, first),
        "unmatched": (first, second),
        "unmatched and repeated": (first.repeat(5, 1) + 0.01 * torch.randn(1000, 64), second.repeat(5, 1)),
        "collapsed": (torch.zeros(200, 64), second),
        "one image": (first, second[:1].expand(200, -1)),
    }[case]
    with pytest.warns(UserWarning, match="No map clearly improved"):
        modules = Uniformizer.for_pairs(queries, gallery)
    for module in modules:
        torch.testing.assert_close(module(first), normalize(first))


def test_units_types_and_the_hosts_modes_make_no_difference():
    texts, images = two_encoders(400)
    expected, state = Uniformizer.for_pairs(texts, images), torch.get_rng_state()
    with torch.autocast("cpu"):
        found = Uniformizer.for_pairs(texts.numpy() * 2.0**80, images.requires_grad_())
    for pair in zip(found, expected, strict=True):
        assert_same_state(*pair)
    assert_identical(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("queries", "gallery", "message"),
    [
        (torch.ones(20, 4), torch.ones(21, 4), "a match for each"),
        (torch.ones(20, 4), torch.ones(20, 5), "one width"),
        (torch.ones(5, 4), torch.ones(5, 4), "at least 10"),
        (*torch.ones(2, 1, 1).expand(2, 10**6, 100_352), "up to 4,096"),
        (torch.ones(20, 4), torch.full((20, 4), torch.nan), "Sample 0 of gallery"),
    ],
)
def test_bad_input_is_named(queries, gallery, message):
    with pytest.raises(ValueError, match=message):
        Uniformizer.for_pairs(queries, gallery)
