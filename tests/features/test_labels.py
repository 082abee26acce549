"""Every public call takes labels and features as people hold them."""

import io
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.torch
import torch

from uniform_prior import AdaptedHead, FewShotClassifier, NearestMean, Uniformizer, adapt_head, diagnose
from uniform_prior.evaluation import few_shot, retrieval

pytestmark = pytest.mark.filterwarnings("error")

NUMBERS = torch.arange(120) % 3
NAMES = [("007", 'a "cat"', "猫")[number] for number in NUMBERS]
CALLS = {
    "retrieval": retrieval,
    "gallery": lambda rows, labels: retrieval(rows.flip(1), labels, gallery=rows, gallery_labels=labels),
    "few_shot": lambda rows, labels: few_shot(rows, labels, ways=2, tasks=20),
    "diagnose": lambda rows, labels: diagnose(rows, labels).density,
    "NearestMean": lambda rows, labels: NearestMean().fit(rows, labels).means.tolist(),
    "Uniformizer": lambda rows, labels: Uniformizer().fit(rows, labels).matrix.round(decimals=2).tolist(),
}


def with_gaps(labels, gap):
    return [gap if row % 4 == 0 else label for row, label in enumerate(labels)]


FORMS = {
    "list": NAMES,
    "array": np.array(NAMES),
    "objects": np.array(NAMES, dtype=object),
    "bytes": np.char.encode(NAMES, "utf-8"),
    "column": pd.Series(NAMES, index=range(120, 0, -1)),
    "categories": pd.Categorical(NAMES, categories=["unused", *NAMES[2::-1]]),
    "frame": pd.DataFrame({"label": NAMES}),
    "arrow": pa.chunked_array([NAMES[:7], NAMES[7:]]),
    "floats": NUMBERS.double().numpy(),
}
GAPS = {
    "None": with_gaps(NAMES, None),
    "empty cells": with_gaps(NAMES, ""),
    "read_csv": pd.read_csv(io.StringIO(pd.Series(with_gaps(NUMBERS.tolist(), None)).to_csv()))["0"],
    "nullable": pd.array(with_gaps(NUMBERS.tolist(), None), dtype="Int64"),
    "strings": pd.Series(with_gaps(NAMES, None), dtype="string"),
    "categories": pd.Series(with_gaps(NAMES, None), dtype="category"),
    "masked": np.ma.array(NUMBERS.numpy(), mask=np.arange(120) % 4 == 0),
}


@pytest.fixture
def features():
    return 2 * torch.eye(6)[NUMBERS] + torch.randn(120, 6)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_labels_in_any_form_give_the_result_of_their_numbers(call, features):
    expected = call(features, NUMBERS)
    assert [name for name, labels in FORMS.items() if call(features, labels) != expected] == []


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_missing_label_may_be_written_in_any_way(call, features):
    expected = call(features, GAPS["None"])
    assert [name for name, labels in GAPS.items() if call(features, labels) != expected] == []


@pytest.mark.parametrize("name", ["few_shot", "diagnose", "NearestMean"])
def test_rows_without_a_label_are_left_out(name, features):
    kept = torch.arange(120) % 4 != 0
    assert CALLS[name](features, GAPS["None"]) == CALLS[name](features[kept], NUMBERS[kept])


def test_rows_without_a_label_match_nothing_but_stay_in_the_way(features):
    own_classes = [f"row {row}" if label is None else label for row, label in enumerate(GAPS["None"])]
    assert retrieval(features, GAPS["None"]) == retrieval(features, own_classes)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_minus_one_means_no_label_and_a_warning_says_so_where_it_could_be_a_class(call, features):
    with pytest.warns(UserWarning, match="-1 means 'no label'.*If -1 is a class") as caught:
        found = call(features, NUMBERS - 1)
    assert caught[0].filename == __file__
    assert found == call(features, [number or None for number in NUMBERS.tolist()])


def test_minus_one_among_names_means_no_label_too(features):
    expected = CALLS["Uniformizer"](features, GAPS["None"])
    for labels in (with_gaps(NAMES, -1), np.array(with_gaps(NAMES, -1))):
        assert CALLS["Uniformizer"](features, labels) == expected


def test_signs_as_classes_are_refused_with_the_reason(features):
    with pytest.raises(ValueError, match="-1 means 'no label'"):
        NearestMean().fit(features, features[:, 0].sign())


def test_a_stream_knows_a_name_again_in_a_later_batch(features):
    stream = ((features[row : row + 2], NAMES[row : row + 2]) for row in range(0, 120, 2))
    torch.testing.assert_close(Uniformizer().fit(stream).matrix, Uniformizer().fit(features, NUMBERS).matrix)


def test_a_gallery_may_name_other_classes_than_the_queries():
    found = retrieval(torch.eye(3), ["a", "c", "d"], gallery=torch.eye(3), gallery_labels=["b", "c", "a"], k=1)
    assert found["recall@1"] == 0.5


@pytest.mark.parametrize(
    "labels", [NAMES, (NUMBERS == 1).tolist(), (NUMBERS + 2**60).tolist()], ids=["str", "bool", "int"]
)
@pytest.mark.parametrize("adapted", [False, True])
def test_predict_returns_the_users_labels_also_after_saving(labels, adapted):
    features = 20 * torch.eye(6)[NUMBERS] + torch.randn(120, 6)
    fitted = NearestMean().fit(features, pd.Series(labels))
    fitted = adapt_head(fitted, features, features + 2) if adapted else fitted
    torch.save(fitted.state_dict(), file := io.BytesIO())
    file.seek(0)
    modules = [fitted, pickle.loads(pickle.dumps(fitted)).half()]
    for state in (
        torch.load(file, weights_only=True),
        safetensors.torch.load(safetensors.torch.save(fitted.state_dict())),
    ):
        modules.append(AdaptedHead() if adapted else NearestMean().fit(features, ["x", "y"] * 60))
        modules[-1].load_state_dict(state)
    for module in modules:
        assert repr(module.predict(features).tolist()) == repr(labels)
        assert module.classes[module(features).argmax(1)].tolist() == labels


def test_class_shares_are_read_by_label(features):
    head, target = NearestMean().fit(features, NAMES), features + 2
    counts = pd.Series(NAMES[2:3] * 5 + NAMES[:1]).value_counts()
    expected = adapt_head(head, features, target, class_shares=[1, 0, 5])(target)
    for shares in (counts, counts.to_dict()):
        assert torch.equal(adapt_head(head, features, target, class_shares=shares)(target), expected)
    with pytest.raises(ValueError, match="'dog', which is no class"):
        adapt_head(head, features, target, class_shares={"dog": 1})


def test_a_classifier_with_names_is_exported(features):
    classifier = NearestMean().fit(features, NAMES)
    torch.testing.assert_close(torch.export.export(classifier, (features,)).module()(features), classifier(features))


@pytest.mark.parametrize("names", [b'["a", "b"]', b'["a", "b", "c'])
def test_damaged_names_are_refused(names, features):
    state = NearestMean().fit(features, NAMES).state_dict()
    with pytest.raises(ValueError, match="class_names"):
        NearestMean().load_state_dict(state | {"class_names": torch.tensor(list(names), dtype=torch.uint8)})


def test_features_may_be_a_data_frame_or_a_column_of_vectors(features):
    features[:, 0] = features[:, 0] > 0
    frame, expected = pd.DataFrame(features.numpy()), NearestMean().fit(features, NAMES).predict(features).tolist()
    for given in (frame, frame.astype({0: bool}), frame.convert_dtypes(), pd.Series(list(features.numpy()))):
        assert NearestMean().fit(given, NAMES).predict(given).tolist() == expected
        assert retrieval(given, NAMES) == pytest.approx(retrieval(features, NAMES))
        assert diagnose(given).metrics() == pytest.approx(diagnose(features).metrics())
        assert Uniformizer().fit(given)(given).shape == (120, 6)


@pytest.mark.parametrize(
    "fit",
    [
        lambda rows: NearestMean().fit(rows, NAMES),
        lambda rows: FewShotClassifier().fit(rows, NAMES),
        lambda rows: Uniformizer().fit(rows),
        lambda rows: Uniformizer.for_pairs(np.asarray(rows) + 9, rows)[1],
        lambda rows: adapt_head(NearestMean().fit(rows, NAMES), rows, rows),
    ],
    ids=["NearestMean", "FewShotClassifier", "Uniformizer", "for_pairs", "adapt_head"],
)
def test_a_fitted_module_refuses_reordered_columns_even_after_loading(fit, features):
    frame = pd.DataFrame(features.numpy(), columns=list("abcdef"))
    fitted, reordered = fit(frame), frame[list("bacdef")]
    loaded = type(fitted)()
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(fitted.state_dict())))
    for module in (fitted, loaded):
        with pytest.raises(ValueError, match="columns of features are in another order"):
            module(reordered)
        for same in (frame, frame.add_prefix("renamed ")):
            torch.testing.assert_close(module(same), fitted(features))
    loaded.load_state_dict(fit(features).state_dict())
    torch.testing.assert_close(loaded(reordered), loaded(reordered.to_numpy()))


def test_two_data_frames_in_one_call_need_the_same_order(features):
    frame = pd.DataFrame(features.numpy(), columns=list("abcdef"))
    reordered, head = frame[list("bacdef")], NearestMean().fit(frame, NAMES)
    for name, call in {
        "unlabelled": lambda: FewShotClassifier().fit(frame, NAMES, reordered),
        "gallery": lambda: retrieval(frame, NAMES, gallery=reordered, gallery_labels=NAMES),
        "a batch": lambda: Uniformizer().fit([frame, reordered]),
        "target_features": lambda: adapt_head(head, frame, reordered),
        "source_features": lambda: adapt_head(head, reordered, reordered),
    }.items():
        with pytest.raises(ValueError, match=f"columns of {name} are in another order"):
            call()


@pytest.mark.parametrize(
    ("rows", "labels", "message"),
    [
        (torch.eye(2), [1, "1"], "mix strings and numbers"),
        (torch.eye(2), [1, 2**64], "fit int64"),
        (torch.eye(2), "ab", "but are a str"),
        (torch.eye(2), {0: "a", 1: "b"}, "but are a dict"),
        (torch.eye(2), pd.cut([1, 9], 2), "to strings"),
        (pd.Series(["a", "b"]), torch.eye(2), "look like labels"),
        (pd.DataFrame({"x": [1.0, 2.0], "label": ["a", "b"]}), [0, 1], "Leave out columns of labels"),
    ],
)
def test_bad_input_is_named(rows, labels, message):
    with pytest.raises((TypeError, ValueError), match=message):
        NearestMean().fit(rows, labels)
