import re
import runpy

import pandas as pd
import torch

from adapters.sentence_models import WORDS, sentence_model
from common.frozen import models
from support import ROOT


def test_our_side_of_the_comparison_learns_the_intents(tmp_path, monkeypatch, capsys):
    """SetFit's side needs setfit, on which nothing else depends."""
    sentence_model(tmp_path / "bert").save(str(tmp_path / "model"), create_model_card=False)
    for split, endings in {"train": WORDS, "test": WORDS[:4]}.items():
        rows = [(f"{5 * (intent + ' ')}{ending} {split}", intent) for intent in WORDS[:5] for ending in endings]
        pd.DataFrame(rows, columns=["text", "category"]).to_csv(tmp_path / f"banking77_{split}.csv")
    monkeypatch.setattr(models, "MINILM", str(tmp_path / "model"))
    monkeypatch.setattr("sys.argv", ["against_setfit.py", "--data", str(tmp_path), "--only", "ours"])
    threads = torch.get_num_threads()
    runpy.run_path(ROOT / "benchmarks" / "against_setfit.py", run_name="__main__")
    torch.set_num_threads(threads)
    alone, with_unlabelled = map(float, re.findall(r"([\d.]+)% after", capsys.readouterr().out))
    assert min(alone, with_unlabelled) > 80
