"""The forms in which users hold a linear head, and the ways in which an adapted one gets back into their model."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, Normalizer, StandardScaler
from sklearn.svm import SVC, LinearSVC
from torch import nn
from torch.nn.functional import normalize
from torch.nn.utils import parametrizations, prune

from support import assert_identical
from uniform_prior import AdaptedHead, NearestMean, adapt_head

pytestmark = pytest.mark.filterwarnings("ignore:adapt_head")  # an untrained head may predict one class only

WIDTH, CLASSES = 24, 3
COLUMNS = [f"x{number}" for number in range(WIDTH)]
LABELS = torch.arange(300) % CLASSES
ROWS = 9 + 3 * torch.eye(WIDTH)[LABELS] + torch.randn(300, WIDTH, generator=torch.Generator().manual_seed(0))


def layer():
    return nn.Linear(WIDTH, CLASSES)


def normed():
    head = nn.Sequential(nn.BatchNorm1d(WIDTH, momentum=1), nn.Dropout(), layer())
    head(ROWS)
    return head


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["0"], lora_dropout=0.5, init_lora_weights=False)
    return peft.inject_adapter_in_model(config, nn.Sequential(layer()))[0]


def hooked(change):
    head = layer()
    head.register_forward_hook(lambda module, inputs, logits: change(logits))
    return head


class Cosine(nn.Linear):
    def forward(self, rows):
        return super().forward(normalize(rows))


MODULES = {
    "plain": layer,
    "no bias": lambda: nn.Linear(WIDTH, CLASSES, bias=False),
    "batch norm": normed,
    "stacked": lambda: nn.Sequential(nn.Linear(WIDTH, 5), nn.Linear(5, CLASSES)),
    "LoRA": lora,
    "weight norm": lambda: parametrizations.weight_norm(layer()),
    "spectral norm": lambda: parametrizations.spectral_norm(layer()),
    "pruned": lambda: prune.l1_unstructured(layer(), "weight", 0.5),
    "hooked": lambda: hooked(lambda logits: logits.index_fill(1, torch.tensor(0), -1e4) / 2),
    "half": lambda: normed().half(),
    "bfloat16": lambda: normed().bfloat16(),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_keeps_its_logits_and_is_left_as_it_was(name):
    head = MODULES[name]()
    before, random = copy.deepcopy(head.state_dict()), torch.get_rng_state()
    new = adapt_head(head, ROWS, ROWS)
    assert_identical((head.state_dict(), torch.get_rng_state()), (before, random))
    assert all(module.training for module in head.modules())
    torch.testing.assert_close(new(ROWS + 1), head.eval().float()(ROWS + 1), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_plain_layer_keeps_every_bit(dtype):
    head = layer().to(dtype)
    head.bias.data *= 1000
    rows = ROWS.to(torch.promote_types(dtype, torch.float32))
    assert_identical(adapt_head(head, rows, rows)(rows), head.to(rows)(rows))


def test_a_log_softmax_keeps_its_probabilities():
    head = nn.Sequential(layer(), nn.LogSoftmax(1))
    torch.testing.assert_close(adapt_head(head, ROWS, ROWS)(ROWS).log_softmax(1), head(ROWS), atol=1e-4, rtol=1e-4)


def test_functions_and_methods():
    head, half, weight = normed(), layer().half(), np.random.default_rng(0).normal(size=WIDTH)
    read = adapt_head(head.forward, ROWS, ROWS)
    torch.testing.assert_close(read(ROWS), head.eval()(ROWS), atol=1e-4, rtol=1e-4)
    read = adapt_head(lambda rows: half(rows.half()), ROWS, ROWS)
    torch.testing.assert_close(read(ROWS), half.float()(ROWS), atol=0.02, rtol=0)
    read = adapt_head(lambda rows: rows.numpy() @ weight - 1, ROWS.double().numpy(), ROWS.double().numpy())
    np.testing.assert_allclose(read(ROWS.double())[:, 0], ROWS.numpy() @ weight - 1)


@pytest.mark.parametrize(
    "labels", [["dog", "cat", "ant"], [7, -1, 3], [1, -1, -1], [True, False, True], [2.0, 0.0, 2.0]], ids=str
)
@pytest.mark.parametrize(
    "estimator",
    [
        LogisticRegression(max_iter=500),
        LinearSVC(),
        RidgeClassifier(),
        LinearDiscriminantAnalysis(),
        MultinomialNB(),
        make_pipeline(StandardScaler(), PCA(8), LogisticRegression()),
        GridSearchCV(RidgeClassifier(), {"alpha": [1, 10]}, cv=2),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_an_estimator_keeps_its_answers_and_labels(estimator, labels):
    rows = ROWS.double().numpy()
    estimator.fit(rows, np.array(labels)[LABELS])
    new = adapt_head(estimator, rows, rows)
    assert new.classes.tolist() == estimator.classes_.tolist()
    assert new.predict(rows).tolist() == estimator.predict(rows).tolist()


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_pipeline_of_named_columns_is_adapted_to_frames_or_tensors():
    source, names = pd.DataFrame(ROWS.numpy(), columns=COLUMNS), np.array(["dog", "cat", "ant"])[LABELS]
    scalers = make_column_transformer((MinMaxScaler(), COLUMNS[5:]), (StandardScaler(), COLUMNS[:3]))
    old, target = make_pipeline(scalers, LogisticRegression()).fit(source, names), source + 3 * (np.arange(WIDTH) % 2)
    for given in ((source, target), (ROWS, torch.tensor(target.to_numpy()))):
        assert (adapt_head(old, *given).predict(target) == names).mean() > (old.predict(target) == names).mean() + 0.1
    with pytest.raises(ValueError, match="target_features have other columns"):
        adapt_head(old, source, target[COLUMNS[::-1]])


def fitted(estimator, classes=CLASSES):
    return estimator.fit(ROWS.numpy(), LABELS.numpy() % classes)


def diverged():
    head = layer()
    head.weight.data[0, 0] = torch.nan
    return head


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Linear(32, CLASSES)), "not a linear map: .*last"),
        (lambda: nn.Sequential(nn.LayerNorm(WIDTH), layer()), "normalise each sample"),
        (lambda: Cosine(WIDTH, CLASSES), "normalise each sample"),
        (lambda: nn.Sequential(layer(), nn.Softmax(1)), "final softmax"),
        (lambda: nn.Sequential(nn.Linear(WIDTH, 1), nn.Sigmoid()), "or sigmoid"),
        (lambda: hooked(lambda logits: logits.index_fill(1, torch.tensor(0), -torch.inf)), "mask a class"),
        (lambda: hooked(lambda logits: {"logits": logits}), "returns a dict"),
        (lambda: nn.Conv2d(WIDTH, CLASSES, 1), "wrap it in a function"),
        (lambda: fitted(LogisticRegression(max_iter=500)).predict, "returns torch.int64"),
        (lambda: fitted(make_pipeline(Normalizer(), LogisticRegression())), r"pipeline\[-1\]"),
        (lambda: fitted(SVC()), "not a linear map"),
        (lambda: fitted(SVC(kernel="linear", decision_function_shape="ovo")), "may vote"),
        (lambda: fitted(FixedThresholdClassifier(LinearSVC(), threshold=1), classes=2), "threshold of its own"),
        (lambda: fitted(LinearRegression()), "linear classifier"),
        (LogisticRegression, "has been fitted"),
        (NearestMean, "has not been fitted"),
        (nn.Identity, "last linear layer"),
        (lambda: layer().weight, "of the type Parameter"),
        (lambda: nn.LazyLinear(CLASSES), "no weights yet"),
        (diverged, "weights hold NaN"),
    ],
)
def test_what_is_no_linear_head_gets_its_cause_and_a_remedy(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        adapt_head(make(), ROWS, ROWS)


def test_a_function_of_a_module_in_training_is_refused_before_it_is_probed():
    head = normed()
    with pytest.raises(ValueError, match=r"Call eval\(\)"):
        adapt_head(lambda rows: head(rows), ROWS, ROWS)
    assert head[0].running_mean.abs().max() < 20


@pytest.mark.parametrize("name", [*MODULES, "nearest mean"])
def test_the_original_model_refuses_the_state_and_the_other_way_round(name, tmp_path):
    old = NearestMean().fit(ROWS, LABELS) if name == "nearest mean" else MODULES[name]()
    original, adapted = (nn.Sequential(nn.Identity(), head) for head in (old, adapt_head(old, ROWS, ROWS)))
    save_file(adapted.state_dict(), tmp_path / "model.safetensors")
    loaded = nn.Sequential(nn.Identity(), adapt_head(nn.Sequential(nn.Dropout(), nn.Dropout(), layer()), ROWS, ROWS))
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert_identical(loaded(ROWS), adapted(ROWS))
    before = copy.deepcopy(original.state_dict())
    for model in (adapted, loaded, pickle.loads(pickle.dumps(adapted))):
        with pytest.raises((RuntimeError, ValueError), match=r"size mismatch|another class"):
            original.load_state_dict(model.state_dict(), strict=False)
    assert_identical(original.state_dict(), before)
    with pytest.raises(ValueError, match=r"another head|is missing"):
        nn.Sequential(nn.Identity(), AdaptedHead()).load_state_dict(before, strict=False)


def test_a_plain_layer_refuses_the_state_of_an_adapted_estimator():
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer().load_state_dict(adapt_head(fitted(RidgeClassifier()), ROWS, ROWS).state_dict(), strict=False)


def test_a_backbone_alone_still_loads_beside_an_adapted_head_which_exports():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), adapt_head(normed(), ROWS, ROWS))
    backbone = nn.Sequential(nn.Linear(WIDTH, WIDTH))
    model.load_state_dict(backbone.state_dict(), strict=False)
    exported = torch.export.export(model, (ROWS,)).module()
    torch.testing.assert_close(exported(ROWS), model[1](backbone(ROWS)))
