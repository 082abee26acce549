"""The harness end to end, inside the test process."""

import dataclasses
import getpass
import json
import socket
from pathlib import Path

import pytest
import torch

import toy_benchmark
from common.harness import Cell, main
from toy_benchmark import BENCHMARK

FILE = "toy_benchmark.cpu.jsonl"


@pytest.fixture(autouse=True)
def _no_plots(monkeypatch):
    monkeypatch.setattr("common.harness.plots.plot", lambda results: None)


def launch(out, *flags, **changes):
    """Return the results, and the (decay, seed) of each run that was really computed."""
    computed, run = [], changes.pop("run", BENCHMARK.run)

    def counted(current):
        computed.append((current.settings.decay, current.seed))
        return run(current)

    benchmark = dataclasses.replace(BENCHMARK, run=counted, **changes)
    return main(benchmark, ["--out", str(out), "--device", "cpu", "--workers", "1", "--seeds", "1", *flags]), computed


def outcome(results):
    return [(r["id"], r["metrics"]["error"], r["stages"]) for r in results.records]


def test_a_record_says_what_was_run_and_nothing_about_the_machine(tmp_path):
    launch(tmp_path, "--only", "fast: decay", "--steps", "5", "--data", str(tmp_path))
    text = (tmp_path / FILE).read_text()
    record = json.loads(text.splitlines()[-1])
    assert (record["format"], record["cell"], record["variant"], record["baseline"]) == (1, "fast", "decay", "plain")
    assert record["settings"] == {"steps": 5, "lr": 0.05, "decay": 0.5}
    assert record["data"] == [{"label": "a line", "fingerprint": "abc"}]
    assert record["versions"]["torch"] == torch.__version__
    assert record["hardware"]["device"] == "cpu"
    assert record["command"] == "python benchmarks/toy_benchmark.py --scale cpu --device cpu --steps 5"
    assert [step for step, _ in record["stages"]["first"]["curves"]["loss"]] == [1, 2, 3, 4, 5]
    for private in (str(tmp_path), str(Path.cwd()), f'"{socket.gethostname()}"', f'"{getpass.getuser()}"'):
        assert private not in text
    assert not list(tmp_path.glob("checkpoints/*"))


def test_a_path_in_a_scripts_own_flag_is_recorded_by_its_name_alone(tmp_path):
    def add_arguments(parser):
        toy_benchmark.add_arguments(parser)
        parser.add_argument("--domains", type=Path, nargs="+")

    results, _ = launch(tmp_path, "--domains", str(tmp_path / "my birds"), add_arguments=add_arguments)
    assert results.records[0]["command"].endswith("--domains 'my birds'")


def test_runs_go_seed_by_seed_and_finished_ones_are_reused(tmp_path):
    _, computed = launch(tmp_path, "--seeds", "2", "--only", "fast")
    assert computed == [(0, 0), (0.5, 0), (0, 1), (0.5, 1)]
    results, computed = launch(tmp_path, "--seeds", "3", "--only", "fast")
    assert computed == [(0, 2), (0.5, 2)]
    assert [len(row.records) for row in results.rows] == [3, 3]


@pytest.mark.parametrize(
    ("flags", "changes", "again"),
    [
        (["--steps", "7"], {}, 2),
        (["--fingerprint", "other"], {}, 2),
        (["--scale", "paper"], {}, 2),
        ([], {"revision": 2}, 2),
        (["--decay", "0.1"], {}, 1),
        (["--checkpoint-seconds", "0"], {}, 0),
    ],
)
def test_changed_settings_or_data_never_reuse_results(tmp_path, flags, changes, again):
    launch(tmp_path, "--only", "fast")
    results, computed = launch(tmp_path, "--only", "fast", *flags, **changes)
    assert len(computed) == again
    reported, computed = launch(tmp_path, "--report", **changes)
    assert not computed
    assert outcome(reported) == outcome(results)


def test_a_report_never_pairs_runs_of_different_settings(tmp_path):
    launch(tmp_path, "--only", "fast")
    launch(tmp_path, "--only", "fast: plain", "--steps", "7")
    results, _ = launch(tmp_path, "--report")
    assert [(r["variant"], r["settings"]["steps"]) for r in results.records] == [("plain", 7)]


def interrupted_at(stage, index):
    def run(current):
        fit = current.fit

        def interruptible(step, **options):
            def maybe_interrupt(position):
                if (options["stage"], position) == (stage, index):
                    raise KeyboardInterrupt
                return step(position)

            fit(maybe_interrupt, **options)

        current.fit = interruptible
        return BENCHMARK.run(current)

    return run


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("stage", "index"), [("first", 0), ("first", 43), ("second", 0), ("second", 45)])
def test_an_interrupted_run_continues_bit_for_bit(tmp_path, stage, index, device):
    flags = ["--only", "fast: plain", "--steps", "50", "--device", device]
    expected, _ = launch(tmp_path / "whole", *flags)
    with pytest.raises(SystemExit, match="130"):
        launch(tmp_path, *flags, "--checkpoint-seconds", "0", run=interrupted_at(stage, index))
    # Were the steps before the checkpoint taken again, this would be interrupted too.
    resumed, _ = launch(tmp_path, *flags, run=interrupted_at("first", 42 if index or stage == "second" else -1))
    assert outcome(resumed) == outcome(expected)


def test_a_checkpoint_is_not_reused_after_a_change(tmp_path):
    expected, _ = launch(tmp_path / "whole", "--only", "fast: plain", "--fingerprint", "new")
    with pytest.raises(SystemExit):
        launch(tmp_path, "--only", "fast", "--checkpoint-seconds", "0", "--steps", "9", run=interrupted_at("first", 5))
    assert outcome(launch(tmp_path, "--only", "fast: plain", "--fingerprint", "new")[0]) == outcome(expected)


def test_a_torn_last_line_is_run_again_and_counted_once(tmp_path):
    expected, _ = launch(tmp_path)
    (tmp_path / FILE).write_bytes((tmp_path / FILE).read_bytes()[:-40])
    with pytest.warns(UserWarning, match="Line 4 .* cut short"):
        results, computed = launch(tmp_path)
    assert len(computed) == 1
    assert outcome(results) == outcome(expected)


def test_a_failing_configuration_spares_the_others_and_fails_the_command(tmp_path, capsys):
    def run(current):
        return 1 / 0 if current.settings.decay else BENCHMARK.run(current)

    with pytest.raises(SystemExit, match="slow: decay\n  fast: decay"):
        launch(tmp_path, "--seeds", "2", run=run)
    assert capsys.readouterr().err.count("ZeroDivisionError") == 2
    assert launch(tmp_path, "--seeds", "2")[1] == [(0.5, 0), (0.5, 0), (0.5, 1), (0.5, 1)]


def test_a_diverged_run_is_valid_json_and_is_not_left_out(tmp_path, capsys):
    launch(tmp_path, "--seeds", "3", run=lambda run: {"error": float("nan") if run.seed == 1 else 1.0})
    assert "NaN" not in (tmp_path / FILE).read_text()
    assert "a run diverged" in capsys.readouterr().out
    assert "inconclusive: a run diverged" in (tmp_path / FILE).with_suffix(".md").read_text(encoding="utf-8")


def test_a_dry_run_takes_one_step_of_everything_and_keeps_nothing(tmp_path):
    results, computed = launch(tmp_path / "out", "--dry-run", "--seeds", "4")
    assert len(computed) == 4
    assert {stage["steps"] for record in results.records for stage in record["stages"].values()} == {1}
    assert not (tmp_path / "out").exists()


def test_the_default_scale_is_announced(tmp_path, capsys):
    _, computed = launch(tmp_path, "--list", "--only", "SLOW: decay")
    out, err = capsys.readouterr()
    assert "scale cpu, the default on this device" in err
    assert out == "slow: plain\nslow: decay\n"
    assert not computed


@pytest.mark.cuda
def test_a_gpu_defaults_to_the_paper_scale(tmp_path):
    results = main(BENCHMARK, ["--out", str(tmp_path), "--seeds", "1"])
    assert (results.scale, results.records[0]["hardware"]["device"]) == ("paper", "cuda")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seeds", "0"], "at least 1"),
        (["--workers", "two"], "at least 1"),
        (["--device", "cuda:99"], "This machine has: cpu"),
        (["--only", "nothing"], "fast: decay"),
        (["--workers", "2"], "Pass --workers 1"),
        (["--only", "fast", "typo"], "typo matches nothing"),
        (["--checkpoint-seconds", "nan"], "at least 0"),
        (["--report"], "holds no results"),
    ],
)
def test_bad_flags_name_the_remedy(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit) as error:
        launch(tmp_path, *flags)
    assert message in f"{error.value}{capsys.readouterr().err}"


def test_settings_must_be_plain_values(tmp_path):
    cell = Cell(name="a", data=[], settings=toy_benchmark.Settings(tmp_path), variants={"plain": {}})
    with pytest.raises(TypeError, match="fingerprint"):
        launch(tmp_path, cells=lambda options: [cell])


def test_keep_best_ends_with_the_weights_that_validated_best(tmp_path):
    def run(current):
        model = torch.nn.Linear(1, 1)

        def step(index):
            return model.bias.data.fill_(index + 1).sum()

        model.bias.data.zero_()
        current.fit(
            step,
            steps=10,
            state={"model": model},
            validate=lambda: -abs(model.bias.item() - 4),
            monitor=lambda: {"test": model.bias.item()},
            keep_best=model,
        )
        return {"error": model.bias.item()}

    record = launch(tmp_path, run=run)[0].records[0]
    assert record["metrics"]["error"] == record["stages"]["train"]["best_step"] == 4
    assert record["stages"]["train"]["judged_on"] == "validation"
    assert record["stages"]["train"]["curves"]["test"][-1] == [10, 10]


def test_shared_work_is_done_once_a_key_and_leaves_runs_as_they_would_be(tmp_path):
    built = []

    def build(builder):
        built.append(builder.seed)
        builder.fit(lambda index: 10.0 - index, steps=10, state={})
        return torch.rand(())

    def run(current):
        return {"error": current.cached({"seed": current.seed}, build), "after": torch.rand(())}

    results, _ = launch(tmp_path, "--seeds", "2", run=run)
    assert built == [0, 1]
    for metric in ("error", "after"):
        assert all(row.values(metric) == results.rows[0].values(metric) for row in results.rows)
    assert not any(record["converged"] for record in results.records), "the shared stage's loss was still falling"
    launch(tmp_path, "--fingerprint", "new", run=run)
    assert built == [0, 1, 0]


def test_figures_get_what_the_runs_saved(tmp_path):
    def run(current):
        current.artifact("seed.txt").write_text(str(current.seed))
        return {"error": 0}

    def figures(results):
        seen.extend(results.artifact(record, "seed.txt").read_text() for record in results.records)

    seen = []
    launch(tmp_path, "--seeds", "2", "--only", "fast", run=run, figures=figures)
    assert seen == ["0", "1", "0", "1"]


def test_a_checkpoint_that_lacks_a_part_is_refused(tmp_path, capsys):
    def run(current):
        current.fit(lambda index: 1.0, steps=6, state={"teacher": torch.Generator()}, stage="first")

    with pytest.raises(SystemExit, match="130"):
        launch(tmp_path, "--only", "fast: plain", run=interrupted_at("second", 3))
    with pytest.raises(SystemExit, match="These failed"):
        launch(tmp_path, "--only", "fast: plain", run=run)
    assert "lacks teacher. Delete it" in capsys.readouterr().err
