import pytest
import torch
from sklearn.neighbors import NearestCentroid

from allocations import largest_tensor
from support import assert_same_state
from uniform_prior import NearestMean


@pytest.fixture
def points():
    classes = torch.randint(4, (80,))
    return torch.randn(4, 5)[classes] + torch.randn(80, 5), torch.tensor([10**12, -3, 7, 0])[classes]


@pytest.mark.parametrize("offset", [0, 1000])
def test_it_predicts_the_users_ids_as_scikit_learn_does(offset, points):
    features, labels, queries = points[0] + offset, points[1], torch.randn(200, 5) + offset
    expected = NearestCentroid().fit(features.double(), labels).predict(queries.double())
    with torch.autocast("cpu", torch.bfloat16):
        assert NearestMean().fit(features.numpy(), labels.numpy()).predict(queries).tolist() == expected.tolist()


def test_logits_are_minus_half_the_squared_distances(points):
    classifier, queries = NearestMean().fit(*points), torch.randn(9, 5)
    expected = -torch.cdist(queries, classifier.means).square() / 2
    torch.testing.assert_close(classifier(queries).log_softmax(1), expected.log_softmax(1))


def test_its_state_loads_into_a_new_one_with_the_ids_whole(points, tmp_path):
    classifier, loaded = NearestMean().fit(*points), NearestMean()
    torch.save(classifier.state_dict(), tmp_path / "state.pt")
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert loaded.predict(points[0]).tolist() == classifier.predict(points[0]).tolist()
    assert loaded.half().classes.tolist() == [-3, 0, 7, 10**12]


def test_bad_input_is_named_and_keeps_the_earlier_fit(points):
    features, labels = points
    with pytest.raises(RuntimeError, match="has not been fitted"):
        NearestMean().predict(features)
    classifier = NearestMean().fit(features, labels)
    for call, message in [
        (lambda: classifier.fit(features, 0 * labels), "at least 2 classes"),
        (lambda: classifier.fit(features, labels[1:]), "79 labels for 80 samples"),
        (lambda: classifier.fit(features.log(), labels), "NaN"),
        (lambda: classifier.predict(features.log()), "NaN"),
        (lambda: classifier.predict(features[:, 1:]), "width 5, but these have width 4"),
        (lambda: classifier.predict(features[0]), r"sample\[None\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_same_state(classifier, NearestMean().fit(features, labels))


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_the_units_do_not_matter(unit, points):
    features, labels = points
    expected = NearestMean().fit(features, labels).predict(features)
    assert torch.equal(NearestMean().fit(unit * features, labels).predict(unit * features), expected)


def test_very_many_classes_are_scored_in_blocks():
    means = torch.randn(50_000, 8)
    classifier = NearestMean().fit(means, torch.arange(50_000))
    assert largest_tensor(lambda: classifier.predict(means[:500])) <= 2**22
    assert classifier.predict(means[:500]).tolist() == list(range(500))


def test_means_that_overflowed_in_a_cast_are_refused():
    with pytest.raises(ValueError, match="overflowed"):
        NearestMean().fit(1e6 * torch.eye(2), [0, 1]).half().predict(torch.eye(2))
