import json
import re
from dataclasses import asdict

import pytest
import torch

import speed
from adapters.sentence_models import sentence_model
from common.data import DataMissing
from common.speed import features, page, results, search
from common.speed.timing import Bench, Row, Timing

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def smoke(folder, *only, device="cpu"):
    speed.main(["--scale", "smoke", "--device", device, "--out", str(folder), *["--only"] * bool(only), *only])
    return results.read(folder / f"speed.smoke.{device}.json")


def relative(row, what="seconds"):
    first = next(iter(row["timings"].values()))
    return {name: timing[what] / first[what] for name, timing in row["timings"].items()}


@DEVICES
def test_peak_memory_counts_what_is_alive_at_once(device):
    def work():
        torch.empty(1024, device=device)
        return torch.empty(512, device=device), torch.empty(768, device=device)

    assert Bench(torch.device(device)).peak_bytes(work) == 4 * (512 + 768)


@DEVICES
def test_a_section_runs_alone_and_the_files_others_stay(device, tmp_path):
    first = smoke(tmp_path, "calls", "growth", "retrieval", "uniformizer", "adaptation", device=device)
    second = smoke(tmp_path, "steps", "retrieval", device=device)
    assert [name for name in second if first.get(name) != second[name]] == ["retrieval", "steps"]
    assert str(tmp_path) not in json.dumps(second)

    assert "with SampleQuantile" in page.for_terminal(second)


def test_embed_is_timed_beside_encode(tmp_path, monkeypatch):
    sentence_model(tmp_path).save(str(tmp_path / "model"))
    monkeypatch.setattr(features, "MINILM", str(tmp_path / "model"))
    (row,) = smoke(tmp_path, "embed")["embed"]["rows"]
    assert list(row["timings"]) == ["ours", "encode"]


def test_a_section_without_its_model_is_left_out_unless_it_was_asked_for(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(features, "MINILM", str(tmp_path / "absent"))
    monkeypatch.setattr(speed, "SECTIONS", dict.fromkeys(["embed", "retrieval"], "features"))
    assert list(smoke(tmp_path)) == ["retrieval"]
    assert "Leaving out embed" in capsys.readouterr().out
    with pytest.raises(DataMissing, match="absent"):
        smoke(tmp_path, "embed")


def test_a_searchs_memory_does_not_grow_with_the_dataset_or_the_evaluation_tasks():
    rows = search.search(Bench(torch.device("cpu"), smoke=True))
    _, searching, nearest_mean, fine_tuning = (relative(asdict(next(rows)), "peak_bytes") for _ in range(4))
    assert searching["10× the dataset"] == pytest.approx(1, abs=0.1)
    assert searching["10× the meta-batch"] < 2
    assert nearest_mean["10× the tasks"] < 2
    assert fine_tuning["10× the tasks"] == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_two_ranks_are_timed_beside_one(tmp_path):
    row = smoke(tmp_path, "search")["search"]["rows"][-1]
    assert list(row["timings"]) == ["one rank", "two independent processes", "two ranks"]


@pytest.mark.cuda
def test_a_gpu_is_timed_on_meta_batches(tmp_path):
    row = smoke(tmp_path, "search", device="cuda")["search"]["rows"][0]
    assert row["timings"]["20 at once"]["peak_bytes"] > row["timings"]["1 at once"]["peak_bytes"]


def test_the_page_shows_a_gpu_beside_the_cpu_and_what_a_regularizer_adds_to_a_whole_step(tmp_path):
    for device, seconds in {
        "cpu": {"the step alone": 0.2, "its head alone": 0.001, "with default": 0.004},
        "cuda": {"the step alone": 0.01, "with default": 0.0102},
    }.items():
        row = Row("A step", {name: Timing(value, (value, value), None) for name, value in seconds.items()})
        section = {"rows": [asdict(row)], "command": "", "hardware": f"a {device} chip", "versions": {}}
        results.store(tmp_path / f"speed.{device}.json", {"steps": section})
    on_cpu, on_gpu = page.page(tmp_path).split("a cuda chip")[:2]
    assert re.search(r"with default +\| 203 +\| \+1.5%", on_cpu)
    assert re.search(r"with default +\| 10.2 +\| \+2.0%", on_gpu)


@pytest.mark.parametrize("text", ["notes", "[]", json.dumps({"format": 2, "sections": {}})])
def test_a_file_that_is_no_result_is_left_alone(text, tmp_path):
    (tmp_path / "speed.cpu.json").write_text(text)
    with pytest.raises(ValueError, match="not a speed result in format 1"):
        speed.main(["--out", str(tmp_path)])
    assert (tmp_path / "speed.cpu.json").read_text() == text
