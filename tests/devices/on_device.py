"""The public API on the simulated device, or on TEST_DEVICE. test_devices.py runs this in a process of its own."""

import copy
import io
import os
from collections import Counter
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, Uniform
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

import uniform_prior
from own_divergence import Drifting
from support import Net, assert_identical, batch, regularizer, train
from task_support import classifier, images, labelled_batch
from uniform_prior import Adversarial, DivergentTaskSampler, Quantile, Reptile, SampleQuantile, evaluation, tasks
from uniform_prior.adapters import generic
from uniform_prior.adapters.adda import Adda
from uniform_prior.diagnostics import gradient_ratio

if REAL := os.environ.get("TEST_DEVICE"):
    NAME, DEVICE, Factories, traffic = REAL, torch.device(REAL, 0), nullcontext, Counter()
    torch.backends.cudnn.allow_tf32 = False  # which rounds more than the comparisons with the CPU allow
else:
    from devices.simulated_device import DEVICE, NAME, Factories, traffic

simulated_only = pytest.mark.skipif(bool(REAL), reason="reads the simulated device's counters or checks its rules")
CPU = torch.device("cpu")
ROWS, LABELS = torch.randn(40, 6, generator=torch.Generator().manual_seed(0)), torch.arange(40) % 4


@pytest.fixture(autouse=True)
def _factories():
    with Factories():
        yield


def assert_as_on_the_cpu(work, tolerance=1e-4):
    def result(device):
        torch.manual_seed(0)
        return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), work(device))

    expected, before = result(CPU), traffic["uploads"]
    torch.testing.assert_close(result(DEVICE), expected, rtol=tolerance, atol=tolerance)
    assert REAL or traffic["uploads"] > before


def on(device, tensor):
    """Checks where a result lies."""
    assert tensor.device == device
    return tensor


def saved_and_loaded(state):
    torch.save(tree_map_only(torch.Tensor, torch.Tensor.cpu, state), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def prior_on(device, kind=Normal):
    return kind(torch.tensor(0.0, device=device), torch.tensor(2.0, device=device))


@simulated_only
def test_the_device_is_strict():
    here = torch.ones(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="both the CPU and the device"):
        here + torch.ones(3)
    with pytest.raises(RuntimeError, match="both the CPU and the device"):
        torch.ones(3)[here.long()]
    with pytest.raises(TypeError, match="no float64"):
        here.double()
    with pytest.raises(RuntimeError, match="border"):
        F.grid_sample(here.view(1, 1, 1, 3), here[:2].view(1, 1, 1, 2), padding_mode="border", align_corners=False)
    weights = nn.Parameter(here.clone())
    adam = torch.optim.Adam([weights], fused=True)
    weights.grad, adam.found_inf = here / 0, here[0]
    adam.step()
    assert weights.isnan().all()


DIVERGENCES = [
    Adversarial(hidden=(16,), lr=1e-2),
    Adversarial(hidden=(8, 8), activation="leaky_relu", chunk=4, tanh=True, update_every=2),
    SampleQuantile(),
    Quantile(),
    uniform_prior.FeatureL2(),
    Drifting(),
    uniform_prior.EntropyFloor(share=0.9),
]


@pytest.mark.parametrize("divergence", DIVERGENCES)
@pytest.mark.parametrize("prior", [lambda _: None, lambda _: Normal(0.0, 1.0), prior_on])
def test_training_with_the_regularizer_and_resuming(divergence, prior):
    def work(device):
        model = Net().to(device)
        first, second = (regularizer(model.body, divergence=divergence, prior=prior(device)) for _ in range(2))
        with second.paused():
            train(model, lambda *_: on(device, first()), range(2), device=device)
        first.remove()
        second.load_state_dict(saved_and_loaded(first.state_dict()))
        train(model, lambda *_: second(), range(2, 4), device=device)
        return model.state_dict(), second.state_dict(), second.stats(), copy.deepcopy(second).state_dict()

    assert_as_on_the_cpu(work)


@pytest.mark.parametrize("divergence", DIVERGENCES)
def test_a_prior_on_the_device_serves_features_on_the_cpu(divergence):
    features = torch.randn(6, 8, requires_grad=True)
    assert_as_on_the_cpu(lambda device: regularizer(divergence=divergence, prior=prior_on(device, Uniform))(features))


@pytest.mark.parametrize("mask_is_on_device", [False, True])
@pytest.mark.parametrize("pool", ["auto", "cls"])
def test_padded_tokens(mask_is_on_device, pool):
    def work(device):
        tokens, mask = torch.randn(4, 5, 8).to(device).requires_grad_(), torch.ones(4, 5).tril()
        loss = regularizer(pool=pool)(tokens, mask=mask.to(device) if mask_is_on_device else mask)
        return loss, torch.autograd.grad(loss, tokens)

    assert_as_on_the_cpu(work)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_bad_batch_leaves_the_discriminator_alone(bad):
    reg, features = regularizer(), ROWS.to(DEVICE).requires_grad_()
    reg(features)
    before = reg.state_dict()
    reg(features * bad)
    assert_identical(reg.state_dict(), before | {"steps": torch.tensor(2)})
    assert reg(features).isfinite()


@pytest.mark.parametrize(("divergence", "uploads"), list(zip(DIVERGENCES, [1, 1, 0, 0, 0, 2, 0], strict=True)))
@simulated_only
def test_a_call_of_the_regularizer_reads_nothing_from_the_device(divergence, uploads):
    model, inputs = Net().to(DEVICE), batch(0, device=DEVICE)[0]
    reg = regularizer(model.body, divergence=divergence)
    for _ in range(3):
        traffic.clear()
        (model(inputs).sum() + reg()).backward()
    assert (traffic["waits"], traffic["uploads"]) == (0, uploads)


@simulated_only
def test_watching_the_features_never_waits(recwarn):
    reg, rows = regularizer(divergence=uniform_prior.FeatureL2()), torch.rand(50, 4)
    alive, dying = (part.to(DEVICE).requires_grad_() for part in (rows, rows * torch.tensor([0, 0, 1, 1])))
    traffic.clear()
    for call in range(200):
        reg(alive if call < 100 else dying)
    assert (traffic["waits"], traffic["uploads"], len(recwarn)) == (0, 0, 0)
    assert reg.stats()["dead_units"] == 0.5


def test_the_default_on_a_large_batch():
    features = torch.randn(2, 32).repeat(100, 1) + 0.1 * torch.randn(200, 32)

    def work(device):
        rows = features.to(device).requires_grad_()
        before = traffic["waits"], traffic["uploads"]
        found = torch.autograd.grad(uniform_prior.UniformityRegularizer()(rows), rows)
        assert (traffic["waits"], traffic["uploads"]) == before
        return found

    assert_as_on_the_cpu(work)


def test_the_gradient_ratio():
    def work(device):
        model = Net().to(device)
        reg, (images, labels) = regularizer(model.body), batch(0, device=device)
        task_loss = F.cross_entropy(model(images), labels)
        return gradient_ratio(reg(), task_loss, model)

    assert_as_on_the_cpu(work)


STRATEGIES = [
    tasks.DivergentSearch(steps=2, robustness_lr=0.05),
    tasks.DivergentSearch(steps=0, quality=False),
    tasks.AugmentedViews(),
    tasks.AugmentedViews(confusers=1, pseudo_labels=0.5),
    tasks.Umtra(tasks.Augmentation.for_strokes()),
    tasks.RandomLabels(),
    tasks.FixedRandomLabels(),
]


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("data_is_on_device", [False, True])
def test_the_sampler_and_resuming(strategy, data_is_on_device):
    def work(device):
        data = images().to(device) if data_is_on_device else images().double()
        model = classifier().to(device)
        first, second = (
            DivergentTaskSampler(data, model, ways=3, test_shots=2, num_tasks=2, strategy=strategy) for _ in range(2)
        )
        episodes = next(iter(DataLoader(first, batch_size=2, collate_fn=first.collate)))
        second.load_state_dict(saved_and_loaded(first.state_dict()))
        for part in episodes["train"]:
            on(data.device, part)
        return episodes, second.collate([second[0]])

    assert_as_on_the_cpu(work)


def test_a_transform_that_draws_on_the_device_is_seeded_and_its_generator_restored():
    def noisy(originals):
        return originals + torch.randn_like(originals)

    sampler = DivergentTaskSampler(images().to(DEVICE), None, strategy=tasks.Umtra(noisy))
    backend, episodes = torch.get_device_module(NAME), []
    for seed in range(2):
        torch.manual_seed(seed)
        before = backend.get_rng_state()
        episodes.append(sampler[0]["test"][:][0].cpu())
        assert_identical(backend.get_rng_state(), before)
    assert_identical(*episodes)


@pytest.mark.parametrize(
    ("augment", "channels"), [(tasks.Augmentation.for_strokes(), 1), (tasks.Augmentation.for_photos(), 3)]
)
def test_augmentation_makes_one_copy_and_never_waits(augment, channels):
    pictures = torch.rand(16, channels, 9, 12)
    assert_as_on_the_cpu(lambda device: on(device, augment(pictures.to(device))))
    pictures = pictures.to(DEVICE)
    traffic.clear()
    augment(pictures)
    assert REAL or (traffic["waits"], traffic["uploads"]) == (0, 1)


@pytest.mark.parametrize("form", [lambda x, _: x.double(), lambda x, device: x.to(device)], ids=["float64", "there"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_reptile_and_resuming(form, dtype):
    def work(device):
        model = classifier().to(device, dtype)
        inputs, targets = labelled_batch(2)["train"]
        episodes = {"train": (form(inputs, device), targets), "value": form(torch.tensor([0.2, 0.7]), device)}
        reg = regularizer(model[3])
        first, second = (Reptile(model, inner_steps=2, regularizer=reg) for _ in range(2))
        loss = on(device, first.step(episodes))
        second.load_state_dict(saved_and_loaded(first.state_dict()))
        second.step(episodes)
        with second.adapted(form(inputs[0], device), targets[0], steps=2) as tuned:
            return loss, copy.deepcopy(tuned.state_dict())

    assert_as_on_the_cpu(work)


def test_adda_and_resuming():
    def work(device):
        encoder = nn.Sequential(nn.Linear(6, 8), nn.Tanh()).to(device)
        first, second = (Adda(encoder, regularizer=regularizer(), hidden=(8,), seed=0) for _ in range(2))
        source, target = ROWS.to(device).chunk(2)
        first.step(source, target + 1)
        second.load_state_dict(saved_and_loaded(first.state_dict()))
        return second.step(source, target + 1), encoder.state_dict()

    assert_as_on_the_cpu(work)


def test_the_generic_adapter():
    def work(device):
        model = Net().to(device)
        reg = generic.attach(model, seed=0, weight=2.0, divergence=Adversarial())
        train(model, lambda *_: reg(), range(2), device=device)
        return model.state_dict()

    assert_as_on_the_cpu(work)


@pytest.mark.parametrize("features_are_on_device", [False, True])
@pytest.mark.parametrize("kind", [Normal, Uniform])
def test_diagnose_with_a_prior_on_the_device(features_are_on_device, kind):
    def work(device):
        features, labels = (part.to(device if features_are_on_device else CPU) for part in (ROWS, LABELS))
        return uniform_prior.diagnose(features, labels, prior=prior_on(device, kind)).metrics()

    assert_as_on_the_cpu(work)


def test_the_figure():
    assert len(uniform_prior.plot_diagnostics({"maps": torch.randn(9, 4, 3, 3).to(DEVICE)}).axes) == 7


def test_compare_seeds_the_devices_generator_and_restores_it():
    def draw(offset, seed):
        return torch.rand((), device=DEVICE) + offset

    backend = torch.get_device_module(NAME)
    torch.rand(5, device=DEVICE)
    before = backend.get_rng_state()
    scores = uniform_prior.compare(draw, {"a": 0, "b": 1}, seeds=2, progress=False).scores
    assert scores["b"] == pytest.approx({seed: score + 1 for seed, score in scores["a"].items()})
    assert scores["a"][0] != scores["a"][1]
    assert_identical(backend.get_rng_state(), before)


@pytest.mark.parametrize("data_is_on_device", [False, True])
def test_embed(data_is_on_device):
    def work(device):
        model, home = Net().to(device), device if data_is_on_device else CPU
        features, labels = uniform_prior.embed(model, [batch(i, device=home) for i in range(2)], layer=model.body)
        return on(home, features), on(home, labels)

    assert_as_on_the_cpu(work)


@pytest.mark.parametrize("labels_are_on_device", [False, True])
def test_scores_and_nearest_mean(labels_are_on_device):
    def work(device):
        features, labels = ROWS.to(device), LABELS.to(device if labels_are_on_device else CPU)
        fitted, loaded = uniform_prior.NearestMean().fit(features, labels), uniform_prior.NearestMean()
        loaded.load_state_dict(saved_and_loaded(fitted.state_dict()))
        return (
            on(device, fitted.predict(features)),
            loaded.to(device)(features),
            evaluation.retrieval(features, labels),
            evaluation.few_shot(features, labels, ways=3, queries=2, tasks=20),
        )

    assert_as_on_the_cpu(work)


@pytest.mark.parametrize("count", [6, len(ROWS)])
def test_the_few_shot_classifier(count):
    def work(device):
        features, loaded = ROWS[:count].to(device), uniform_prior.FewShotClassifier()
        with torch.device(device) if device == DEVICE else nullcontext():
            fitted = uniform_prior.FewShotClassifier().fit(features[:5], [0, 0, 1, 1, 2], features[5:])
        loaded.load_state_dict(saved_and_loaded(fitted.state_dict()))
        return on(device, fitted.predict(features)), on(device, loaded.to(device)(features))

    assert_as_on_the_cpu(work, tolerance=1e-2)


def test_named_labels_and_tied_rows():
    def work(device):
        features, names = ROWS.sign().to(device), [f"class {label}" for label in LABELS.tolist()]
        predicted = uniform_prior.NearestMean().fit(features, names).predict(features)
        return [name == found for name, found in zip(names, predicted, strict=True)], evaluation.retrieval(
            features, names
        )

    assert_as_on_the_cpu(work)


def test_the_uniformizers_of_two_encoders():
    meaning = torch.randn(200, 8)

    def work(device):
        queries, gallery = (meaning + 2).to(device), (meaning - 2).to(device)
        first, second = uniform_prior.Uniformizer.for_pairs(queries, gallery)
        return on(device, first(queries) @ second(gallery).T)

    assert_as_on_the_cpu(work)


@pytest.mark.parametrize("labels", [None, LABELS], ids=["unlabelled", "labelled"])
@pytest.mark.parametrize("width", [None, 3])
def test_the_uniformizer(labels, width):
    def work(device):
        features = ROWS.to(device, copy=True).requires_grad_()
        fitted = uniform_prior.Uniformizer(width=width).fit(features, None if labels is None else labels.to(device))
        loaded = uniform_prior.Uniformizer()
        loaded.load_state_dict(saved_and_loaded(fitted.state_dict()))
        spread = on(device, fitted(features))
        in_batches = uniform_prior.Uniformizer(width=width).fit(features.detach().split(16))
        gradient = torch.autograd.grad(spread[:, 0].sum(), features)
        return spread, gradient, on(device, loaded(features)), loaded.to(device)(features), in_batches(features)

    assert_as_on_the_cpu(work)


@pytest.mark.parametrize("shares", [None, "source", torch.tensor([3, 1, 1, 1])])
@pytest.mark.parametrize(("move", "kept"), [(2, 4), (0, 2)], ids=["shifted", "new mix"])
@pytest.mark.filterwarnings("ignore:adapt_head")
def test_adapt_head(shares, move, kept):
    labels = torch.arange(400) % 4
    source, target = (4 * torch.eye(16)[labels % count] + torch.randn(400, 16) for count in (4, kept))

    def work(device):
        old, rows = uniform_prior.NearestMean().fit(source, labels).to(device), (target + move).to(device)
        with torch.device(device) if device == DEVICE else nullcontext():
            new = uniform_prior.adapt_head(old, source, rows, class_shares=shares)
        assert new.report.action == ("adapted" if move else "reweighted")
        loaded = uniform_prior.AdaptedHead()
        loaded.load_state_dict(saved_and_loaded(new.state_dict()))
        return on(device, new(rows)), on(device, new.predict(rows)), on(device, loaded(rows))

    assert_as_on_the_cpu(work)


def test_adapt_head_with_labels():
    labels = torch.arange(400) % 4
    source, target = (4 * torch.eye(16)[labels] + torch.randn(400, 16) + move for move in (0, 2))

    def work(device):
        old, rows = uniform_prior.NearestMean().fit(source, labels).to(device), target.to(device)
        with torch.device(device) if device == DEVICE else nullcontext():
            asked = uniform_prior.rows_to_label(rows, 12)
            new = uniform_prior.adapt_head(old, source, rows, labels={row: row % 4 for row in asked})
        assert new.report.new_accuracy.estimate > 0.8
        return on(device, new(rows))

    assert_as_on_the_cpu(work)


@pytest.mark.filterwarnings("ignore:The plain layer")
def test_reading_a_packaged_head_and_making_it_plain():
    head, source = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 3)), torch.randn(300, 8)

    def work(device):
        rows = source.to(device)
        new = uniform_prior.adapt_head(copy.deepcopy(head).to(device), rows, rows)
        return on(device, new(rows)), on(device, new.to_linear(rows)(rows).detach())

    assert_as_on_the_cpu(work)


def test_packed_texts():
    class Tokens(nn.Embedding):
        def forward(self, input_ids, position_ids):
            return super().forward(input_ids)

    def work(device):
        texts = {"input_ids": torch.arange(5)[None], "position_ids": torch.tensor([[0, 1, 0, 1, 2]])}
        features, _ = uniform_prior.embed(Tokens(5, 4).to(device), [texts])
        assert len(features) == 2
        return features

    assert_as_on_the_cpu(work)


@pytest.mark.parametrize("strategy", STRATEGIES[::3])
def test_the_device_as_torchs_default(strategy):
    def work(device):
        model, data = classifier().to(device), images().to(device)
        with torch.device(device) if device == DEVICE else nullcontext():
            sampler = DivergentTaskSampler(data, model, ways=3, test_shots=2, strategy=strategy)
            loss = Reptile(model, inner_steps=1, regularizer=regularizer(model[3])).step(sampler.collate([sampler[0]]))
            features, _ = uniform_prior.embed(model, data[:40].split(20))
            scores = (
                evaluation.retrieval(features, LABELS),
                evaluation.few_shot(features, LABELS, ways=3, queries=2, tasks=9),
            )
            fitted = [kind().fit(features, LABELS) for kind in (uniform_prior.NearestMean, uniform_prior.Uniformizer)]
            outputs = [module(features) for module in fitted]
            return loss, uniform_prior.diagnose(features, LABELS).metrics(), scores, outputs

    assert_as_on_the_cpu(work)


@pytest.mark.parametrize("own", [False, True])
def test_train_encoder(own, tmp_path):
    def work(device):
        encoder = classifier().to(device) if own else None
        options = {"batch_size": 8, "lr": 1e-5, "device": device, "checkpoint": tmp_path / f"{device.type}.pt"}
        first = uniform_prior.train_encoder(images(40), encoder, 2, regularizer=regularizer(), **options)
        again = uniform_prior.train_encoder(images(40), encoder, 2, regularizer=regularizer(), **options)
        return [on(device, module.eval()(images(4).to(device))) for module in (first, again)]

    assert_as_on_the_cpu(work, tolerance=1e-2)


def test_the_encoder_resizes():
    assert_as_on_the_cpu(lambda device: tasks.ConvEncoder().eval().to(device)(torch.rand(2, 3, 60, 60).to(device)))
