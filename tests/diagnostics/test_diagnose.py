import math
import warnings

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import pdist
from torch import nn
from torch.distributions import Normal

from allocations import largest_tensor
from uniform_prior import diagnose
from uniform_prior.diagnostics import blocks, measures, spectra

LABELS = torch.arange(40) % 5


@pytest.fixture
def features():
    """Eighths, which every float type holds exactly."""
    return torch.randint(-8, 9, (40, 6)) / 8


def assert_same(first, second):
    assert first.metrics() == pytest.approx(second.metrics(), rel=1e-6)


@pytest.mark.parametrize("shape", [(60, 7), (9, 50)])
@pytest.mark.parametrize("elements", [16, 2**21])
def test_the_measures_equal_their_definitions_in_scipy(shape, elements, monkeypatch):
    monkeypatch.setattr(blocks, "ELEMENTS", elements)
    monkeypatch.setattr(spectra, "_BAND", elements // 4)
    rng, rows = np.random.default_rng(0), shape[0]
    labels = np.append(np.arange(rows - 1) % 3, 7)  # the last class has one row
    values = rng.normal(size=(8, shape[1]))[labels] + rng.normal(size=shape) * rng.uniform(0.1, 3, shape[1])
    prior = stats.norm.ppf((np.arange(rows) + 0.5) / rows, scale=2)
    classes = [values[labels == label] for label in np.unique(labels)]
    within = np.mean([pdist(members, "cosine").mean() for members in classes[:-1]])
    spectrum = np.linalg.svd(values / np.linalg.norm(values, axis=1, keepdims=True), compute_uv=False)
    assert diagnose(values, labels, prior=Normal(0.0, 2.0)).metrics() == pytest.approx(
        {
            "distance_to_prior": np.mean([stats.wasserstein_distance(unit, prior) for unit in values.T]),
            "effective_rank": math.exp(stats.entropy(np.linalg.svd(values - values.mean(0), compute_uv=False))),
            "spectral_decay": stats.entropy(np.ones(len(spectrum)), spectrum),
            "density": within / pdist([members.mean(0) for members in classes], "cosine").mean(),
            "dead_units": 0,
        },
        rel=1e-9,
    )


@pytest.mark.parametrize(
    ("change", "distance"), [(lambda x: x, 0), (lambda x: x + 3, 3), (torch.relu, 0.25), (lambda x: 0 * x, 0.5)]
)
def test_known_distances_to_the_uniform_prior(change, distance):
    grid = (torch.arange(1000) + 0.5) / 500 - 1
    units = torch.stack([grid[torch.randperm(1000)] for _ in range(3)], dim=1)
    assert diagnose(change(units)).distance_to_prior == pytest.approx(distance, abs=1e-6)


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
@pytest.mark.parametrize("used", [1, 3, 8])
def test_known_spectra_and_dead_units_at_any_scale(used, scale):
    axes = scale * torch.cat([torch.eye(8)[:used], -torch.eye(8)[:used]]).repeat(4, 1)
    diagnosis = diagnose(axes)
    assert (diagnosis.effective_rank, diagnosis.dead_units) == pytest.approx((used, 1 - used / 8))
    assert diagnosis.spectral_decay == pytest.approx(stats.entropy([1] * 8, [1] * used + [1e-6] * (8 - used)), abs=1e-9)
    turned = diagnose(axes @ torch.linalg.qr(torch.randn(8, 8)).Q)
    assert (turned.effective_rank, turned.spectral_decay) == pytest.approx((used, diagnosis.spectral_decay), abs=1e-5)


@pytest.mark.parametrize("scale", [1e-20, 1])
def test_known_density(scale):
    # Within each class the rows are at right angles, and the centres point opposite ways.
    rows = scale * torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    assert diagnose(rows, ["cat", "cat", "dog", "dog"]).density == pytest.approx(0.5)


@pytest.mark.parametrize("value", [0.0, 0.1])
def test_collapsed_features_have_no_rank_and_only_dead_units(value):
    diagnosis = diagnose(torch.full((37, 4), value, dtype=torch.float64))
    assert (diagnosis.effective_rank, diagnosis.dead_units, diagnosis.density) == (0, 1, None)
    assert "dead units         100.0%" in str(diagnosis).splitlines()


def test_a_collapse_is_not_hidden_by_rounding_or_by_zeros():
    row = 1 + torch.rand(6)
    rounded = diagnose(row * (1 + 1e-7 * torch.randn(40, 6)), LABELS)
    assert (rounded.effective_rank, rounded.dead_units) == (0, 1)
    assert math.isnan(rounded.density)
    assert diagnose(torch.zeros(40, 6)).spectral_decay == pytest.approx(rounded.spectral_decay)


def read_only(tensor):
    array = tensor.numpy()
    array.flags.writeable = False
    return array


FORMS = {
    **{str(dtype): lambda x, dtype=dtype: x.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.float8_e4m3fn)},
    **{dtype: lambda x, dtype=dtype: x.numpy().astype(dtype) for dtype in ("f2", ">f4", "f8", "longdouble")},
    "in a graph": lambda x: x.clone().requires_grad_() * 1,
    "read-only": read_only,
    "reversed": lambda x: x.numpy()[:, ::-1],
    "8-bit maps": lambda x: x[:, :, None, None].expand(-1, -1, 2, 2).to(torch.float8_e4m3fn),
    "a transformer's output": lambda x: {"last_hidden_state": x[:, None].expand(-1, 3, -1), "pooler_output": -x},
    "cuda": pytest.param(lambda x: x.cuda(), marks=pytest.mark.cuda),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_features_in_any_form_give_the_same(form, features):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(diagnose(form(features), LABELS), diagnose(features, LABELS))


@pytest.mark.parametrize("labels", [LABELS.numpy().astype(str), list(LABELS), LABELS[:, None], LABELS * -1e9])
def test_labels_in_any_form_give_the_same(labels, features):
    assert_same(diagnose(features, labels), diagnose(features, LABELS))


def test_maps_and_tokens_are_pooled_as_by_the_regularizer(monkeypatch):
    monkeypatch.setattr(blocks, "ELEMENTS", 256)
    maps, tokens = torch.randn(20, 6, 3, 3), torch.randn(20, 5, 6)
    signals = nn.Conv1d(5, 4, 1)(tokens).relu()
    for output, pool, pooled in [
        (maps, "auto", maps.mean((2, 3))),
        (maps.permute(0, 2, 3, 1), "channels_last", maps.mean((2, 3))),
        (maps, "flatten", maps.flatten(1)),
        (tokens, "auto", tokens.mean(1)),
        (tokens, "cls", tokens[:, 0]),
        (tokens, lambda sequence_first: sequence_first.mean(0), tokens.mean(0)),
        (signals, "auto", signals.mean(2)),
    ]:
        assert_same(diagnose(output, pool=pool), diagnose(pooled))


def test_the_features_and_the_global_generator_are_left_alone(features):
    given, state = features.double().T.contiguous().T, torch.get_rng_state()
    diagnose(given, LABELS)
    assert torch.equal(given, features.double())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("shape", [(6000, 32), (24, 8000)])
def test_no_step_copies_the_features(shape, monkeypatch):
    monkeypatch.setattr(blocks, "ELEMENTS", 2**14)
    given, labels = torch.randn(shape), torch.arange(shape[0]) % 2
    assert 0 < largest_tensor(lambda: diagnose(given, labels)) <= 2**14


def test_the_quantiles_of_very_wide_features_come_from_evenly_spaced_units(monkeypatch):
    monkeypatch.setattr(blocks, "ELEMENTS", 40)
    wide = torch.randn(8, 13, dtype=torch.float64)
    assert torch.equal(measures.Marginals.of(wide, Normal(0.0, 1.0)).quantiles, wide.T[::3].sort().values)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_diverged_model_gives_nan_and_a_warning(value, features):
    features[3, 2] = value
    with pytest.warns(UserWarning, match="NaN or infinity"):
        metrics = diagnose(features, LABELS).metrics()
    assert [math.isnan(value) for value in metrics.values()] == [True] * 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": torch.ones(40)}, "batch, width"),
        ({"features": torch.ones(0, 3)}, "empty"),
        ({"features": torch.ones(1, 3)}, "one input"),
        ({"features": torch.ones(40, 3, dtype=torch.long)}, "floating point"),
        ({"features": np.full((40, 3), "cat", dtype=object)}, "must be numbers"),
        ({"features": [torch.ones(4, 3)] * 2}, "torch.cat"),
        ({"features": torch.ones(1, 1).expand(9000, 9000)}, "at most 8,192 samples"),
        ({"features": torch.ones(1, 1, 1, 1).expand(10**6, 2048, 7, 7), "pool": "flatten"}, "at most 8,192 samples"),
        ({"features": torch.ones(4, 7, 7, 64)}, "channels_last"),
        ({"labels": LABELS[1:]}, "39 labels for 40 samples"),
        ({"labels": torch.eye(5)[LABELS]}, "one-hot"),
        ({"labels": LABELS / 3}, "fractions"),
        ({"labels": [0] * 40}, "two classes"),
        ({"labels": range(40)}, "two samples in one"),
        ({"labels": 5}, "labels must be"),
        ({"prior": "uniform"}, "icdf"),
        ({"pool": "max"}, "pool must be"),
    ],
)
def test_bad_input_is_named(options, message, features):
    with pytest.raises((TypeError, ValueError), match=message):
        diagnose(**{"features": features} | options)
