import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch import nn
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, TensorDataset

from common.transfer.plain import Constants, uniformized
from support import assert_identical, assert_same_state, torchrun
from uniform_prior import Uniformizer
from uniform_prior.evaluation import few_shot, retrieval
from uniform_prior.transfer import uniformizer


def crowded(classes=40, each=20, *, seed=0, nuisance=1.5):
    """Classes in a corner of 48 dimensions, under noise that is strong in the same six directions for every seed."""
    directions = torch.randn(6, 48, generator=torch.Generator().manual_seed(99)) / 6**0.5
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(classes * each) % classes
    centres, noise = torch.randn(classes, 48, generator=generator), torch.randn(len(labels), 54, generator=generator)
    return 4 + 0.6 * centres[labels] + 0.6 * noise[:, 6:] + nuisance * noise[:, :6] @ directions, labels


def gain(uniform, **options):
    features, labels = crowded(seed=1, **options)
    return retrieval(uniform(features), labels)["recall@1"] - retrieval(features, labels)["recall@1"]


@pytest.mark.parametrize("width", [None, 2, 12])
@pytest.mark.parametrize("rows", [400, 40])
@pytest.mark.parametrize("labelled", [0, 0.6, 1])
@pytest.mark.parametrize("after_relu", [False, True])
def test_the_fit_follows_its_equations(after_relu, labelled, rows, width):
    (features, labels), scored = crowded(8, rows // 8, nuisance=0.5), crowded(10, 3, seed=1)[0]
    if after_relu:
        features, scored = (features - 4).relu(), (scored - 4).relu()
    labels[int(labelled * rows) :] = -1
    found = Uniformizer(width=width).fit(features, labels)(scored).double()
    expected = uniformized(features.double(), labels, scored.double(), Constants(), width)
    torch.testing.assert_close(found @ found.T, expected @ expected.T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("width", [None, 11])
def test_with_labels_it_searches_the_fitted_classes_as_well_as_shrinkage_lda(width):
    (rows, later), (labels, classes) = (part.chunk(2) for part in crowded(12, 200))
    lda = LinearDiscriminantAnalysis(solver="eigen", shrinkage=0.2).fit(normalize(rows), labels)
    projected = (normalize(later) - normalize(rows).mean(0)).numpy() @ lda.scalings_[:, :width]
    spread = Uniformizer(width=width).fit(rows, labels)(later)
    assert retrieval(spread, classes)["map@r"] > retrieval(projected, classes)["map@r"] - 0.02


def test_new_classes_are_found_more_easily_and_most_of_all_with_labels():
    features, labels = crowded()
    assert 0.15 < gain(Uniformizer().fit(features)) < gain(Uniformizer().fit(features, labels))


def test_a_hundred_rows_already_help():
    assert gain(Uniformizer().fit(crowded()[0][:100])) > 0.1


@pytest.mark.parametrize(("copies", "noise"), [(2, 0.0), (8, 0.05), (8, 0.2)])
def test_near_duplicates_do_not_spoil_the_fit(copies, noise):
    features = crowded()[0]
    repeated = features.repeat_interleave(copies, 0)
    repeated += noise * torch.randn_like(repeated)
    assert gain(Uniformizer().fit(repeated)) > 0.9 * gain(Uniformizer().fit(features))


def test_a_placeholder_that_fills_half_the_collection_counts_once():
    features = crowded()[0]
    padded = torch.cat([features, torch.rand(48).expand_as(features), torch.zeros(300, 48)])
    assert gain(Uniformizer().fit(padded)) > 0.9 * gain(Uniformizer().fit(features))


@pytest.mark.parametrize("classes", [5, 200])
@pytest.mark.parametrize("noise", [0.02, 0.5, 1.5])
def test_features_that_are_already_spread_keep_their_scores(classes, noise):
    labels = torch.arange(4000) % classes
    features = normalize(torch.randn(classes, 64)[labels] + noise * torch.randn(4000, 64))
    spread = Uniformizer().fit(features)(features)
    assert few_shot(spread, labels, baseline=features, tasks=300)["gain"] > -0.005
    assert retrieval(spread, labels)["recall@1"] > retrieval(features, labels)["recall@1"] - 0.01


def isotropic(classes, width=64, noise=1.5):
    generator, labels = torch.Generator().manual_seed(0), torch.arange(2400) % classes
    centres, offsets = (torch.randn(rows, width, generator=generator) for rows in (classes, 2400))
    return centres[labels] + noise * offsets, labels


def iris():
    features, labels = load_iris(return_X_y=True)
    return torch.tensor(features).float(), torch.tensor(labels)


@pytest.mark.parametrize(
    ("change", "data", "least_loss"),
    [
        ({"long_tail": -torch.inf}, isotropic(200), 0.02),
        ({"stretch": 0}, isotropic(5), 0.02),
        ({"least_ridge": 0}, iris(), 0.02),
        ({"even_lengths": False}, iris(), 0.02),
        ({"few_dimensions": 0}, iris(), 0.1),
    ],
)
def test_the_constants_that_the_benchmark_does_not_need_protect_other_data(change, data, least_loss):
    order = torch.randperm(len(data[1]), generator=torch.Generator().manual_seed(0))
    (rows, scored), (_, labels) = (part[order].chunk(2) for part in data)
    kept, changed = Uniformizer().fit(rows)(scored), uniformized(rows, None, scored, Constants(**change))
    assert retrieval(kept, labels)["map@r"] > retrieval(changed, labels)["map@r"] + least_loss


@pytest.mark.parametrize(("count", "labelled"), [(100, False), (100, True), (1000, True)])
def test_a_sample_of_isotropic_features_does_not_harm_new_classes(count, labelled):
    features, labels = isotropic(120, 256, 2.5)
    fitted, new = torch.where(labels < 50)[0][:count], labels >= 50
    uniform = Uniformizer().fit(features[fitted], labels[fitted] if labelled else None)
    before, after = (retrieval(each, labels[new])["map@r"] for each in (features[new], uniform(features[new])))
    assert after > before - 0.005


def test_a_narrow_table_is_not_harmed():
    (features, labels), gains = iris(), []
    for _ in range(20):
        fitted, scored = torch.randperm(150).chunk(2)
        before, after = features[scored], Uniformizer().fit(features[fitted])(features[scored])
        gains.append(retrieval(after, labels[scored])["map@r"] - retrieval(before, labels[scored])["map@r"])
    assert np.mean(gains) > -0.005


def test_the_labels_of_a_few_classes_do_not_harm_new_ones():
    features, labels = crowded(4, 200)
    assert gain(Uniformizer().fit(features, labels)) > gain(Uniformizer().fit(features)) - 0.03


def test_only_columns_with_a_long_tail_are_compressed():
    features = torch.randn(1000, 32)
    assert Uniformizer().fit(features).compression == 0 < Uniformizer().fit(features.relu()).compression


def test_a_tail_that_is_one_of_a_few_classes_is_not_compressed():
    features = (4 * torch.eye(5).repeat(200, 20) + torch.randn(1000, 100)).relu()
    assert Uniformizer().fit(features).compression == 0


@pytest.mark.parametrize("labels", [-7 * np.arange(800), ["one class"] * 800])
def test_labels_that_tell_nothing_leave_the_work_to_the_neighbours(labels):
    features = crowded()[0]
    torch.testing.assert_close(Uniformizer().fit(features, labels)(features), Uniformizer().fit(features)(features))


def test_rows_without_a_label_are_no_class():
    features, labels = crowded(each=50)
    unlabelled = torch.rand(2000) < 0.9
    partly = Uniformizer().fit(features, labels.masked_fill(unlabelled, -1))
    alone = Uniformizer().fit(features, labels.where(~unlabelled, torch.arange(100, 2100)))
    torch.testing.assert_close(partly(features), alone(features))
    assert gain(partly) > gain(Uniformizer().fit(features))
    torch.testing.assert_close(Uniformizer().fit(features, [None] * 2000).matrix, Uniformizer().fit(features).matrix)


def test_the_sample_keeps_the_few_rows_that_have_labels():
    labels = [f"class {row % 10}" if row < 300 else None for row in range(20_000)]
    sample = uniformizer.draw_sample(torch.ones(20_000, 1), labels, 800, across_ranks=False, check_width=int)
    assert sample.labels.unique(return_counts=True)[1].tolist() == [500] + [30] * 10


@pytest.mark.parametrize("rows", [800, 40])
def test_a_narrower_output_keeps_the_leading_directions(rows):
    features = crowded()[0][:rows]
    narrow, wide = Uniformizer(width=16).fit(features), Uniformizer().fit(features)
    assert (narrow.in_features, narrow.out_features) == (48, 16)
    whitened = (normalize(features) - narrow.centre) @ wide.matrix
    expected = normalize(whitened @ torch.linalg.svd(whitened - whitened.mean(0)).Vh[:16].T)
    torch.testing.assert_close(narrow(features) @ narrow(features).T, expected @ expected.T, atol=2e-3, rtol=0)


@given(st.sampled_from([1e-30, 1e-6, 255.0, 1e30]), st.sampled_from([torch.float32, torch.float64]))
def test_the_units_do_not_matter(scale, dtype):
    features = crowded(10, 6)[0].sub(4).relu()
    scaled = (scale * features).to(dtype)
    spread = Uniformizer().fit(scaled)(scaled)
    assert spread.dtype == dtype
    torch.testing.assert_close(spread.float(), Uniformizer().fit(features)(features), atol=1e-3, rtol=0)


def test_each_row_is_mapped_by_itself_with_or_without_gradients():
    features = crowded(200)[0].sub(4).relu()
    uniform = Uniformizer().fit(features[:500])
    whole = uniform(features)
    torch.testing.assert_close(whole.norm(dim=1), torch.ones(4000))
    torch.testing.assert_close(uniform(features[-1:]), whole[-1:])
    torch.testing.assert_close(uniform(features.numpy()), whole)
    torch.testing.assert_close(uniform(features.requires_grad_()), whole)
    assert uniform(features[:0].detach()).shape == (0, 48)
    assert not list(uniform.parameters())


def test_rows_of_any_length_may_share_a_call():
    features = crowded(200)[0].sub(4).relu()
    uniform = Uniformizer().fit(features[:500])
    mixed = features * torch.cat([torch.logspace(-36, 36, 3999), torch.zeros(1)])[:, None]
    torch.testing.assert_close(uniform(mixed)[:-1], uniform(features)[:-1])
    torch.testing.assert_close(uniform(mixed), uniform(mixed.clone().requires_grad_()))


def test_the_gradient_is_right():
    uniform = Uniformizer().fit(torch.randn(50, 6).exp())
    rows = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(uniform, rows, check_forward_ad=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(200, 16), (12, 600), (50, 3)])
def test_zero_rows_constant_columns_and_few_rows_give_finite_gradients(dtype, shape):
    features = 300 * torch.randn(shape).relu()
    features[:, 0], features[:, 1], features[3] = 0, 7, 0
    features = features.to(dtype).requires_grad_()
    spread = Uniformizer().fit(features)(features)
    torch.testing.assert_close(spread.norm(dim=1), torch.ones(len(spread)))
    (spread * torch.randn_like(spread)).sum().backward()
    assert features.grad.isfinite().all()
    assert features.grad.any()


def test_the_hosts_modes_and_random_state_make_no_difference():
    features = crowded()[0]
    expected, state = Uniformizer().fit(features), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        uniform = Uniformizer().fit(features)
        assert_identical(uniform(features), expected(features))
    assert_identical(torch.get_rng_state(), state)
    uniform(features.requires_grad_()).sum().backward()


@pytest.mark.parametrize("labelled", [False, True])
def test_a_stream_and_a_memory_map_give_the_fit_of_the_matrix(labelled, tmp_path, monkeypatch):
    monkeypatch.setattr(uniformizer, "SAMPLE_SIZE", 200)
    features, labels = crowded()
    given = (features, labels) if labelled else (features,)
    expected = Uniformizer().fit(*given)
    np.save(tmp_path / "rows.npy", features.numpy())
    assert_same_state(Uniformizer().fit(np.load(tmp_path / "rows.npy", mmap_mode="r"), *given[1:]), expected)
    for size in (7, 300):
        assert_same_state(Uniformizer().fit(DataLoader(TensorDataset(*given), size)), expected)


def test_the_sample_covers_sorted_rows_and_keeps_classmates_together():
    features, labels = torch.arange(50_000.0)[:, None], torch.arange(50_000) // 10
    unlabelled = uniformizer.draw_sample(features, None, 800, across_ranks=False, check_width=int)
    assert unlabelled.rows.histc(5, 0, 50_000).min() > 120
    labelled = uniformizer.draw_sample(features, labels, 800, across_ranks=False, check_width=int)
    assert labelled.labels.unique(return_counts=True)[1].tolist() == [8] * 100
    assert_identical(labelled.rows[:, 0].long() // 10, labelled.labels)


def test_ranks_fit_their_shards_and_end_alike(tmp_path):
    features, labels = crowded()
    torch.save((features, labels), tmp_path / "rows.pt")
    torchrun(Path(__file__).with_name("uniformizer_ranks.py"), tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for name in ("shards", "labelled shards", "one empty shard"):
        assert_identical(first[name], second[name])
    torch.testing.assert_close(first["shards"], Uniformizer().fit(features)(features), atol=1e-3, rtol=0)
    assert_identical(second["alone"], Uniformizer().fit(features[100:])(features))
    assert "Rank 1 could not read its features: Sample 0" in first["NaN"]
    assert "NaN" in second["NaN"]
    assert "at least 10 samples" in first["too few"] == second["too few"]


@pytest.mark.parametrize("width", [None, 8])
def test_the_state_loads_into_an_unfitted_module(width, tmp_path):
    features = crowded()[0].sub(4).relu()
    model = nn.Sequential(nn.Identity(), Uniformizer(width=width).fit(features))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    torch.save(model.state_dict(), buffer := io.BytesIO())
    buffer.seek(0)
    for state in (load_file(tmp_path / "model.safetensors"), torch.load(buffer, weights_only=True)):
        loaded = nn.Sequential(nn.Identity(), Uniformizer())
        loaded.load_state_dict(state)
        assert_identical(loaded(features), model(features))
    assert_identical(copy.deepcopy(model)(features), model(features))


def test_it_is_exported_with_a_model_for_any_batch_size():
    body, inputs = nn.Sequential(nn.Linear(5, 12), nn.ReLU()), torch.randn(60, 5)
    model = nn.Sequential(body, Uniformizer().fit(body(inputs)))
    exported = torch.export.export(model, (inputs[:4],), dynamic_shapes=[{0: torch.export.Dim("batch")}]).module()
    for rows in (inputs, inputs[:1]):
        torch.testing.assert_close(exported(rows), model(rows))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.rand(50, 48).index_fill(0, torch.tensor(31), torch.nan),), "Sample 31 of features holds NaN"),
        (([torch.rand(20, 48), torch.full((2, 48), torch.inf)],), "Sample 20 of features"),
        ((torch.rand(9, 48),), "at least 10 samples"),
        ((torch.zeros(50, 48),), "not all zeros, but got 0"),
        ((iter([]),), "but got 0"),
        ((torch.ones(50, 48),), "point the same way"),
        ((torch.rand(12, 48),), "Lower width"),
        ((torch.rand(50, 8),), "more than the features' 8"),
        ((torch.rand(50, 1),), "width 2 to 16,384"),
        ((torch.ones(1, 1).expand(10**6, 100_352),), "width 2 to 16,384"),
        (([torch.full((20, 20_000), torch.nan)],), "width 2 to 16,384"),
        ((torch.rand(50, 48), range(49)), "49 labels for 50 samples"),
        ((torch.rand(50, 48, 2),), r"shape \(samples, width\)"),
        (((torch.rand(50, 48), None),), "Unpack what embed returns"),
        (([torch.rand(20, 48), torch.rand(20, 47)],), "differs from one batch to another"),
        (([torch.rand(20, 48)], range(20)), "A stream carries its own labels"),
        ((nn.Linear(2, 2),), "embed"),
    ],
)
def test_a_failed_fit_names_its_cause_and_keeps_the_earlier_one(arguments, message):
    uniform = Uniformizer(width=16).fit(crowded()[0])
    before = copy.deepcopy(uniform)
    with pytest.raises((ValueError, TypeError), match=message):
        uniform.fit(*arguments)
    assert_same_state(uniform, before)


def test_misuse_is_named():
    with pytest.raises(ValueError, match="width must be a positive integer"):
        Uniformizer(width=0.5)
    with pytest.raises(RuntimeError, match="has not been fitted"):
        Uniformizer()(torch.rand(3, 48))
    uniform = Uniformizer().fit(crowded()[0])
    with pytest.raises(ValueError, match="width 48, but these have width 47"):
        uniform(torch.rand(3, 47))
    for value in (torch.nan, torch.inf):
        with pytest.raises(ValueError, match="Sample 2 of features holds NaN"):
            uniform(torch.rand(3, 48).index_put((torch.tensor(2), torch.tensor(9)), torch.tensor(value)))


def test_a_class_at_the_mean_of_few_dimensions_is_not_scattered():
    labels = torch.arange(300) % 3
    features = 4 + 0.25 * torch.randn(300, 12) / 12**0.5
    features[:, 0] += labels
    spread = Uniformizer().fit(features)(features)
    assert few_shot(spread, labels, ways=3, baseline=normalize(features))["gain"] > -0.005
    centred = normalize(normalize(features) - normalize(features).mean(0))
    assert few_shot(centred, labels, ways=3, baseline=normalize(features))["gain"] < -0.05


def test_copies_of_one_row_and_rows_of_zeros_do_not_count():
    features = (crowded()[0] - 4).relu()
    alone = Uniformizer().fit(features)
    for extra in (features[:1].expand(3000, -1), torch.zeros(100_000, 48)):
        beside = Uniformizer().fit(torch.cat([features, extra]))
        torch.testing.assert_close(beside(features), alone(features), atol=0.03, rtol=0)


def test_a_loader_leaves_the_global_generator_alone():
    loader, before = DataLoader(crowded()[0], 64, shuffle=True), torch.get_rng_state()
    Uniformizer().fit(loader)
    assert_identical(torch.get_rng_state(), before)
