import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from adapters.text_models import Collator, sentences, text_model
from support import Net, batch, regularizer
from uniform_prior import embed
from uniform_prior._support import progress as _progress

IMAGES, LABELS = batch(0, size=10)
PAIRS = list(zip(IMAGES, LABELS.tolist(), strict=True))
ROWS = [{"index": index, "image": image, "label": label} for index, (image, label) in enumerate(PAIRS)]


@pytest.mark.parametrize(
    ("batches", "labelled"),
    [
        (IMAGES.split(4), False),
        ([IMAGES.double().numpy(), IMAGES[:0]], False),
        (DataLoader(TensorDataset(IMAGES), 4), False),
        (DataLoader(TensorDataset(IMAGES, LABELS), 3), True),
        (TensorDataset(IMAGES, LABELS), True),
        ([(IMAGES, LABELS.tolist())], True),
        ([{"images": IMAGES, "labels": LABELS, "weights": torch.ones(10)}], True),
        ([{"pixels": IMAGES, "label": LABELS, "path": ["a.png"] * 10}], True),
        ([{"image": IMAGES, "label": LABELS, "index": torch.arange(10)}], True),
        ([(IMAGES, None)], False),
        (IMAGES, False),
        (IMAGES.numpy(), False),
        (list(IMAGES), False),
        ((image for image in IMAGES), False),
        (PAIRS, True),
        (ROWS, True),
        (DataLoader(ROWS, 3), True),
        (DataLoader(PAIRS, 2, collate_fn=list), True),
        (DataLoader(PAIRS, None), True),
    ],
)
def test_every_form_of_batch_gives_the_layers_own_output(batches, labelled):
    model = Net()
    features, labels = embed(model, batches, layer=model.body)
    torch.testing.assert_close(features, model.features(IMAGES))  # before the in-place ReLU
    assert not features.requires_grad
    assert labels.tolist() == LABELS.tolist() if labelled else labels is None


@pytest.mark.parametrize("model", [nn.Flatten(), nn.Sequential(nn.Flatten(), nn.Linear(IMAGES[0].numel(), 4))])
def test_a_list_of_images_gives_one_row_an_image_whatever_the_model(model):
    torch.testing.assert_close(embed(model, list(IMAGES[:5]))[0], model(IMAGES[:5]))


@pytest.mark.parametrize("model", [nn.Linear(5, 4), nn.Conv1d(7, 4, 1)])
@pytest.mark.parametrize("size", [1, 3])
def test_small_batches_of_sequences_are_not_taken_for_images(model, size):
    sequences = torch.randn(6, 7, 5)
    torch.testing.assert_close(embed(model, list(sequences.split(size)))[0], embed(model, [sequences])[0])


def test_rows_of_a_table_and_images_of_any_size():
    model, table = nn.Linear(5, 4), torch.randn(70, 5)
    for rows in (list(table), table.tolist(), TensorDataset(table), pd.DataFrame(table.numpy()).assign(label=1)):
        torch.testing.assert_close(embed(model, rows)[0], model(table))
    images = [IMAGES[0], IMAGES[1, :, 1:], IMAGES[2]]
    torch.testing.assert_close(embed(nn.ReLU(), images)[0], torch.stack([x.relu().mean((1, 2)) for x in images]))


def test_labels_may_be_names_or_missing():
    names = ["cat", "dog"] * 5
    pairs = list(zip(IMAGES, names, strict=True))
    for batches in (pairs, DataLoader(pairs, 4), [(IMAGES, pd.Series(names, dtype="category"))]):
        assert embed(Net(), batches)[1].tolist() == names
    assert embed(Net(), [(IMAGES[0], None)] * 40 + pairs)[1].tolist() == [None] * 40 + names


class Audio(nn.Module):
    """It declares the widths 2, 3, 4, 6 and 8, and so any of these lengths leaves its layout in doubt."""

    def __init__(self, ending):
        super().__init__()
        self.ending, self.relu, self.convolution = ending, nn.ReLU(), nn.Conv1d(3, 8, 1)
        self.gate, self.linear, self.unused = (
            nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8)),
            nn.Linear(8, 6),
            nn.Linear(6, 4),
        )

    def forward(self, waves):
        maps = self.relu(self.convolution(waves))
        return maps * self.gate(maps.mean(2))[..., None] if self.ending == "maps" else self.linear(maps.mT)


@pytest.mark.parametrize("length", range(1, 10))
@pytest.mark.parametrize(("ending", "axis"), [("maps", 2), ("tokens", 1)])
def test_a_length_that_equals_a_width_changes_nothing(ending, axis, length):
    model, waves = Audio(ending), torch.randn(5, 3, length)
    expected, maps = model(waves).mean(axis), model.convolution(waves)
    torch.testing.assert_close(embed(model, [waves])[0], expected)
    torch.testing.assert_close(embed(model, [waves], layer=model.convolution)[0], maps.mean(2))
    torch.testing.assert_close(embed(model, [waves], layer=model.relu)[0], maps.relu().mean(2))
    reg = regularizer(model)
    model(waves)
    torch.testing.assert_close(reg(), regularizer()(expected))


def test_source_pool_and_the_models_own_output():
    model = Net()
    torch.testing.assert_close(embed(model, [IMAGES])[0], model(IMAGES))
    torch.testing.assert_close(model.head(embed(model, [IMAGES], layer=model.head, source="input")[0]), model(IMAGES))
    torch.testing.assert_close(
        embed(model, [IMAGES], layer=model.stem, pool="flatten")[0], model.stem(IMAGES).flatten(1)
    )


@pytest.mark.parametrize("kind", ["encoder", "language model"])
@pytest.mark.parametrize("pool", ["auto", "cls"])
def test_padding_is_left_out(kind, pool):
    model, texts = text_model(kind), sentences(7)
    features, labels = embed(
        model, DataLoader(texts, 4, collate_fn=Collator(kind, 3)), layer=model.base_model, pool=pool
    )
    alone = [model.base_model(text[None]).last_hidden_state[0] for text in texts]
    torch.testing.assert_close(features, torch.stack([row[0] if pool == "cls" else row.mean(0) for row in alone]))
    assert labels.tolist() == [text[0] % 2 for text in texts] if kind == "encoder" else labels is None


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_come_back_as_they_were(fails):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.BatchNorm2d(3).eval())
    before = torch.get_rng_state()
    if fails:
        with pytest.raises(RuntimeError):
            embed(model, [IMAGES, IMAGES[:, :2]], layer=model[1])
    else:
        torch.testing.assert_close(embed(model, DataLoader(IMAGES, 4), layer=model[1])[0], IMAGES.mean((2, 3)))
    assert [module.training for module in model.modules()] == [True, True, True, False]
    assert not model[1]._forward_hooks
    assert model[0].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), before)


def test_the_next_step_under_the_same_autocast_still_has_gradients():
    model = Net()
    with torch.autocast("cpu", torch.bfloat16):
        assert embed(model, [IMAGES])[0].dtype == torch.float32
        model(IMAGES).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_compiled_model_that_has_already_run():
    model = Net()
    compiled = torch.compile(model, backend="eager")
    with torch.no_grad():
        compiled.eval()(IMAGES)
    torch.testing.assert_close(embed(compiled, [IMAGES], layer=model.body)[0], model.features(IMAGES))


@pytest.mark.filterwarnings("ignore:.*jit.script")
def test_a_scripted_model():
    model = torch.jit.script(nn.Conv2d(3, 4, 1))
    torch.testing.assert_close(embed(model, [IMAGES])[0], model(IMAGES).mean((2, 3)))


def test_only_long_work_shows_progress(capsys, monkeypatch):
    embed(Net(), IMAGES.split(4))
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    embed(Net(), IMAGES.split(4), progress=False)
    assert capsys.readouterr().err == ""
    embed(Net(), IMAGES.split(4))
    assert "embed:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (IMAGES[0], {}, r"pass \[it\]"),
        ({"images": IMAGES}, {}, r"pass \[it\]"),
        ((IMAGES, LABELS), {}, r"pass \[it\]"),
        ("photos", {}, "ImageFiles"),
        ([["a", "good"], ["b", "good"]], {}, "a text and its label, or a batch"),
        ([{"left": IMAGES, "right": IMAGES}], {}, "Name the input 'input'"),
        (iter([]), {}, "empty"),
        ([["a text", "another"]], {}, "tokenize"),
        ([(IMAGES, LABELS[1:])], {}, "one label an input"),
        ([(IMAGES, LABELS), IMAGES], {}, "one label an input"),
        ([IMAGES, (IMAGES, LABELS)], {}, "one label an input"),
        ([IMAGES, IMAGES[..., 1:]], {"pool": "flatten"}, "width 90, and the first 108"),
        ([IMAGES], {"pool": lambda maps: maps.flatten(0, 1).flatten(1)}, "10 inputs, but gave 30 embeddings"),
        ([IMAGES], {"layer": nn.ReLU()}, "part of the model"),
        ([IMAGES], {"source": "input"}, "needs a layer"),
    ],
)
def test_bad_input_is_named(batches, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        embed(nn.Conv2d(3, 3, 1), batches, **options)


def test_a_layer_that_runs_twice_is_refused():
    relu = nn.ReLU()
    with pytest.raises(RuntimeError, match="ran 2 times"):
        embed(nn.Sequential(relu, relu), [IMAGES], layer=relu)


@pytest.mark.parametrize("given", [(IMAGES, torch.arange(10), LABELS), (IMAGES, IMAGES)], ids=["index", "views"])
def test_a_batch_whose_labels_cannot_be_told_is_refused(given):
    with pytest.raises(ValueError, match="not clear which are the inputs"):
        embed(Net(), [given])


def test_a_loader_may_reuse_its_buffers():
    images, labels = IMAGES[:5].clone(), LABELS[:5].clone()
    batches = ((images.copy_(x), labels.copy_(y)) for x, y in zip(IMAGES.split(5), LABELS.split(5), strict=True))
    assert torch.equal(embed(Net(), batches)[1], LABELS)
