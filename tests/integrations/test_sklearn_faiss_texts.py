import csv
import io
import runpy
import sys

import faiss
import joblib
import pytest
from sentence_transformers import SentenceTransformer, models
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

from support import ROOT

LABELS = {"card": "NA", "cash": "None", "fee": "007", "loan": "prêt, à vie"}
FILLERS = ["a", "my", "the", "why", "how", "help", "now", "please"]
TEXTS = [f"{filler}, {topic} {topic} {topic}" for filler in FILLERS for topic in LABELS]
TRUTH = len(FILLERS) * list(LABELS.values())
GIVEN = TRUTH[:12] + 20 * [""]


def table(header=("text", "label"), labels=GIVEN, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows([header, *zip(TEXTS, labels, strict=True)])
    return file.getvalue()


@pytest.fixture
def run_program(tmp_path, monkeypatch):
    tokenizer = Tokenizer(WordLevel({word: number for number, word in enumerate([",", *FILLERS, *LABELS])}, ","))
    tokenizer.pre_tokenizer = Whitespace()
    encoder = SentenceTransformer(modules=[models.StaticEmbedding(tokenizer, embedding_dim=32)], device="cpu")
    encoder.save(str(tmp_path / "model"), create_model_card=False)
    monkeypatch.chdir(tmp_path)

    def run(content, *flags, name="texts.csv"):
        (tmp_path / name).write_bytes(content)
        monkeypatch.setattr(sys, "argv", ["program", name, "--model", "model", "--out", ".", *flags])
        runpy.run_path(str(ROOT / "integrations" / "sklearn_faiss_texts.py"), run_name="__main__")
        with open("predictions.csv", encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return run


def test_its_files_classify_and_search_new_texts(run_program, capsys):
    run_program(table().encode(), "--ask", "fee fee fee")
    printed = capsys.readouterr().out
    assert "32 texts, of which 12 have one of 4 labels" in printed
    assert "3-fold cross-validation: 100.0%" in printed
    assert "fee fee fee -> 007" in printed
    pipelines, index = joblib.load("pipelines.joblib"), faiss.read_index("index.faiss")
    assert pipelines["classify"].predict(["card card", "cash cash"]).tolist() == ["NA", "None"]
    assert index.search(pipelines["to_vectors"].transform(TEXTS), 1)[1][:, 0].tolist() == list(range(len(TEXTS)))


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (table().encode(), ()),
        ((table(("Text ", " LABEL"), [f" {label} " for label in GIVEN]) + ",\r\n\r\n").encode("utf-8-sig"), ()),
        (table(delimiter=";").encode("cp1252"), ("--encoding", "cp1252")),
        (table(("text", "topic"), delimiter="\t").encode("utf-16"), ("--encoding", "utf-16", "--label", "topic")),
        (table(quoting=csv.QUOTE_ALL).encode(), ()),
    ],
    ids=["clean", "untidy", "semicolons", "tabs", "quoted"],
)
def test_labels_stay_text_however_the_file_was_saved(run_program, content, flags):
    rows = [(row["text"], row["label"], row["predicted"]) for row in run_program(content, *flags)]
    assert rows == list(zip(TEXTS, GIVEN, TRUTH, strict=True))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table(("text", "topic")).encode(), "name the column 'label' once"),
        (table().encode("cp1252"), "can't decode"),
        (table().replace('"', "").encode(), "line 2"),
        (table(labels=["na", *GIVEN[1:]]).encode(), "differ only in case"),
        (table(labels=["-1", *GIVEN[1:]]).encode(), "Rename the class"),
        (table(labels=32 * [""]).encode(), "at least 2 classes"),
        (b"text,label\n", "at least 10 different texts"),
        (b"", "header comes first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_safely_is_refused(run_program, capsys, content, message):
    with pytest.raises(SystemExit):
        run_program(content)
    assert message in capsys.readouterr().err


def test_it_does_not_overwrite_its_input(run_program, tmp_path):
    with pytest.raises(SystemExit):
        run_program(table().encode(), name="predictions.csv")
    assert (tmp_path / "predictions.csv").read_bytes() == table().encode()
