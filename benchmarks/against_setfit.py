"""The FewShotClassifier beside SetFit, on the same MiniLM and 8 labels of each Banking77 intent. It needs `setfit`."""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from sentence_transformers import SentenceTransformer

from common.frozen.models import MINILM
from uniform_prior import FewShotClassifier

SHOTS = 8

Predictor = Callable[[list[str]], Any]


def ours(labelled: pd.DataFrame, unlabelled: list[str] | None) -> Iterator[Predictor]:
    model = SentenceTransformer(MINILM, device="cpu")
    yield model.encode
    spare = None if unlabelled is None else model.encode(unlabelled)
    classifier = FewShotClassifier().fit(model.encode(list(labelled.text)), labelled.category, spare)
    yield lambda texts: classifier.predict(model.encode(texts))


def setfit(labelled: pd.DataFrame, iterations: int | None, seed: int) -> Iterator[Predictor]:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(MINILM, device="cpu")
    yield model.encode
    examples = Dataset.from_dict({"text": list(labelled.text), "label": list(labelled.category)})
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(folder, num_iterations=iterations, seed=seed, save_strategy="no", report_to="none")
        Trainer(model, settings, train_dataset=examples).train()
    yield model.predict


def report(name: str, stages: Iterator[Predictor], test: pd.DataFrame) -> None:
    """A method first loads its model, which is not timed, and then learns, which includes embedding."""
    next(stages)(["warm up"])
    started = time.process_time()
    predict = next(stages)
    seconds = time.process_time() - started
    accuracy = (test.category == list(predict(list(test.text)))).mean()
    print(f"{name}: {accuracy:.1%} after {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    data = os.environ.get("UNIFORM_PRIOR_DATA")
    add("--data", type=Path, default=data, required=not data, help="folder of banking77_train.csv and _test.csv")
    add("--iterations", type=int, help="SetFit's num_iterations (default: its own choice of pairs, for hours)")
    add("--only", choices=["ours", "setfit"])
    add("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    train, test = (pd.read_csv(options.data / f"banking77_{split}.csv") for split in ("train", "test"))
    few = train.groupby("category").sample(SHOTS, random_state=options.seed)
    if options.only != "setfit":
        report("FewShotClassifier", ours(few, None), test)
        report("FewShotClassifier with unlabelled questions", ours(few, list(train.drop(few.index).text)), test)
    if options.only != "ours":
        report("SetFit", setfit(few, options.iterations, options.seed), test)
