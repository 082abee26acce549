import json
import math
import random
import sys
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

from full_disk import room_for
from support import ROOT, run_page
from uniform_prior import compare
from uniform_prior.comparison.runs import describe

SETTINGS = {"none": 0.0, "ours": 1.0}


class Training:
    """Scores from the global generators, and fails on the call that it is told to."""

    def __init__(self, fail_at=None, error=RuntimeError):
        self.calls, self.fail_at, self.error = [], fail_at, error

    def __call__(self, setting, seed):
        self.calls.append((setting, seed))
        if len(self.calls) == self.fail_at:
            raise self.error("out of memory")
        return random.random() + np.random.rand() + setting * (1 + torch.rand(()).item() / 10)


def draws(device="cpu"):
    return random.random(), np.random.rand(), torch.rand((), device=device).item(), torch.initial_seed()


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("fails", [False, True])
def test_each_call_is_seeded_and_the_callers_generators_go_on_untouched(fails, device):
    expected, seen = {}, []
    for seed in (7, 3, 99):
        seed_all(seed)
        expected[seed] = draws(device)
    following = draws(device)

    def train(setting, seed):
        seen.append(draws(device))
        return 1 / (seed - 3 * fails) + setting

    seed_all(99)
    draws(device)
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        compare(train, SETTINGS, seeds=np.array([7, 3]))
    assert seen == [expected[7], expected[7], expected[3], expected[3]][: 4 - fails]
    assert draws(device) == following


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("with_file", [False, True])
def test_nothing_is_lost_when_run_nine_of_ten_fails(error, with_file, tmp_path, capsys):
    path, whole = tmp_path / "new folder" / "runs.jsonl", compare(Training(), SETTINGS)
    with pytest.raises(error, match="out of memory") as caught:
        compare(Training(9, error), SETTINGS, results_file=path if with_file else None, progress=False)
    part = caught.value.comparison
    assert part.scores == {name: {seed: whole.scores[name][seed] for seed in range(4)} for name in SETTINGS}
    assert "unfinished: 8 of 10 runs" in str(part)
    assert str(part) in capsys.readouterr().err
    part.save(path)

    rest = Training()
    assert compare(rest, SETTINGS, results_file=path).differences == whole.differences
    assert rest.calls == [(0.0, 4), (1.0, 4)]
    assert len(path.read_text().splitlines()) == 10


def test_a_file_takes_more_seeds_and_settings_and_keeps_those_not_asked_for(tmp_path):
    path, more = tmp_path / "runs.jsonl", Training()
    compare(Training(), SETTINGS, seeds=2, results_file=path)
    result = compare(more, {"none": 0.0, "double": 2.0}, seeds=3, results_file=path)
    assert more.calls == [(2.0, 0), (2.0, 1), (0.0, 2), (2.0, 2)]
    assert list(result.scores) == ["none", "double"]
    assert compare(Training(1), SETTINGS, seeds=2, results_file=path).differences["ours"].pairs == 2


@pytest.mark.parametrize("cut", [1, 30, -5, -1])
def test_a_line_that_a_kill_cut_short_costs_one_run_at_most(cut, tmp_path):
    path, again = tmp_path / "runs.jsonl", Training()
    whole = compare(Training(), SETTINGS, results_file=path)
    *lines, last = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines) + last[:cut])
    for train in (again, Training(1)):
        with nullcontext() if cut == -1 else pytest.warns(UserWarning, match="Line 10 .* cut short"):
            assert compare(train, SETTINGS, results_file=path).scores == whole.scores
    assert len(again.calls) == (cut != -1)


def test_a_file_saved_by_an_editor_reads_the_same(tmp_path):
    path, settings = tmp_path / "runs.jsonl", {"keine": 0.0, 'γ = "1"\n': 1.0}
    compare(Training(), settings, seeds=2, results_file=path)
    path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    for train in (Training(3), Training(1)):
        assert compare(train, settings, seeds=3, results_file=path) == compare(Training(), settings, seeds=3)
    path.write_text(path.read_text("utf-8-sig"), "utf-16")
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        compare(Training(1), settings, results_file=path)


def test_failed_runs_are_stored_as_strict_json_and_not_repeated(tmp_path):
    returns = [math.nan, {"accuracy": math.inf, "loss": math.nan}, {"accuracy": 1, "loss": 2}, {"accuracy": 3}]
    path = tmp_path / "runs.jsonl"
    first = compare(lambda *_: returns.pop(0), SETTINGS, seeds=2, results_file=path)
    for line in path.read_text().splitlines():
        assert json.loads(line, parse_constant=pytest.fail)["version"] == 1
    second = compare(Training(1), SETTINGS, seeds=2, results_file=path)
    assert str(second.scores) == "{'none': {0: nan, 1: 1.0}, 'ours': {0: inf, 1: 3.0}}"
    assert str(second) == str(first)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: "name,score", "Line 1 .* not a result"),
        (lambda text: '{\n "lr": 0.1\n}', "Line 2 .* not a result"),
        (lambda text: '{"format": 1, "id": "a"}', "not written by compare"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2"),
        (lambda text: text.replace('"seed": 1', '"seed": "1"'), "Line 3 .* needs a name"),
        (lambda text: text.replace('"setting": "1.0"', '"setting": "0.5"'), "'ours' as 0.5, but .* now 1.0"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_left_alone(edit, message, tmp_path):
    path = tmp_path / "runs.jsonl"
    result = compare(Training(), SETTINGS, seeds=2, results_file=path)
    path.write_text(text := edit(path.read_text()))
    for attempt in (lambda: compare(Training(1), SETTINGS, results_file=path), lambda: result.save(path)):
        with pytest.raises(ValueError, match=message):
            attempt()
    assert path.read_text() == text


def test_saving_refuses_to_mix_two_studies(tmp_path):
    compare(Training(), SETTINGS).save(tmp_path / "runs.jsonl")
    with pytest.raises(ValueError, match="other scores for 'none', seed 0"):
        compare(lambda setting, seed: setting + seed, SETTINGS).save(tmp_path / "runs.jsonl")


def test_the_file_stays_where_it_was_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compare(lambda setting, seed: monkeypatch.chdir("..") or setting + seed, SETTINGS, seeds=2, results_file="runs")
    assert len((tmp_path / "runs").read_text().splitlines()) == 4


def test_a_description_follows_the_settings_content_not_its_address():
    def make(weight, order=1):
        return dict([("loss", partial(lambda x, weight: x, weight=weight)), ("tags", {"a", "b"})][::order])

    first, second = make(0.1), make(0.1, -1)
    assert describe(first) == describe(second) != describe(make(0.2))
    assert describe([*range(500), 1]) != describe([*range(500), 2])


def test_metrics_may_be_tensors_and_each_can_be_judged():
    def train(setting, seed):
        loss = torch.tensor([2.0 - setting + seed], requires_grad=True)
        return {"checkpoint": "last.pt", "accuracy": np.float32(seed - setting), "loss": loss, "curve": torch.ones(3)}

    result = compare(train, SETTINGS)
    assert (result.metric, result.differences["ours"].verdict) == ("accuracy", "hurts")
    by_loss = compare(train, SETTINGS, metric="loss", higher_is_better=False)
    assert by_loss == result.by("loss", higher_is_better=False)
    assert (by_loss.differences["ours"].mean, by_loss.differences["ours"].verdict) == (-1, "helps")
    with pytest.raises(ValueError, match=r"only for \['accuracy', 'loss'\]"):
        result.by("curve", higher_is_better=True)


def test_a_misspelt_metric_stops_after_one_run_and_keeps_it(tmp_path):
    path = tmp_path / "runs.jsonl"
    for train in (lambda *_: {"accuracy": 0.5}, Training(1)):
        with pytest.raises(ValueError, match="no number for the metric 'acc'"):
            compare(train, SETTINGS, metric="acc", results_file=path)
    assert json.loads(path.read_text())["metrics"] == {"accuracy": 0.5}


@pytest.mark.parametrize("returned", [None, "0.9", (0.9, 0.1), {}, torch.ones(2)])
def test_a_return_that_is_no_score_is_named(returned):
    with pytest.raises(TypeError, match="must return a number or a dict of numbers"):
        compare(lambda *_: returned, SETTINGS)


@pytest.mark.parametrize(
    ("train", "message", "run"),
    [
        (lambda setting, seed: seed, "uses its setting", 4),
        (lambda setting, seed: setting["weight"], "uses its seed", 4),
        (lambda setting, seed: setting.pop("weight", 0) + seed, "changed this setting", 2),
    ],
)
def test_faults_in_train_are_warned_of_early_and_once(train, message, run, recwarn):
    heard = []

    def listening(setting, seed):
        heard.append(sum(message in str(each.message) and "'ours'" in str(each.message) for each in recwarn))
        return train(setting, seed)

    compare(listening, {"none": {"weight": 0}, "ours": {"weight": 1}})
    assert heard == [0] * run + [1] * (10 - run)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train": 0.9}, "not callable"),
        ({"train": lambda seed: 0}, "takes 1 positional argument"),
        ({"settings": [0, 1]}, "dict of at least two"),
        ({"settings": {"only": 0}}, "dict of at least two"),
        ({"settings": {0: 0, 1: 1}}, "must be a string"),
        *(({"seeds": seeds}, "seeds must be") for seeds in (1, 2.5, True, "12", [1, 1], [0, -1], [0, 2**32], None)),
        ({"metric": ["a", "b"]}, "one metric"),
        ({"higher_is_better": "lower"}, "True or False"),
        ({"confidence": 95}, "between 0 and 1"),
        ({"results_file": ROOT}, "directory"),
        ({"results_file": ROOT / "README.md" / "runs.jsonl"}, "README"),
    ],
)
def test_bad_arguments_are_refused_before_any_training(options, message):
    with pytest.raises((TypeError, ValueError, OSError), match=message):
        compare(**{"train": Training(1), "settings": SETTINGS} | options)


def test_missing_scipy_is_named_before_any_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    with pytest.raises(ModuleNotFoundError, match=r"scipy .* pip install 'uniform-prior\[analysis\]'"):
        compare(Training(1), SETTINGS)


def test_the_table_gives_the_verdicts_the_notes_and_the_other_means():
    scores = {
        "none": [70.0, 74.0, 68.0, 77.0, 71.0],
        "uniformity": [73.1, 76.2, 71.3, 79.4, 74.6],
        "feature L2": [71.5, 73.6, 69.9, 77.2, 72.4],
    }
    result = compare(lambda row, seed: {"accuracy": row[seed], "epochs": 30}, scores)
    assert str(result).splitlines() == [
        "accuracy, higher is better, over 5 paired seeds",
        "",
        "Setting     Seeds   Mean  Difference    95% interval  Verdict",
        "none            5  72.00                              baseline",
        "uniformity      5  74.92       +2.92  [+1.99, +3.85]  helps",
        "feature L2      5  72.92       +0.92  [-0.60, +2.44]  no clear difference",
        "",
        "feature L2: If the difference is as large as it looks, about 14 seeds might settle it.",
        "The intervals are widened so that they all hold at once.",
        "",
        "Other means  none  uniformity  feature L2",
        "epochs         30          30          30",
    ]


def test_the_table_lines_up_whatever_the_names_and_the_scale():
    settings = {"基线": 0, "{a}\n%s": 1}
    lines = str(compare(lambda setting, seed: 1e-12 * (seed + setting), settings)).splitlines()
    assert lines[3].split() == ["基线", "5", "2.000e-12", "baseline"]
    assert lines[4].startswith(r"'{a}\n%s'")
    assert lines[2].index("Verdict") == lines[3].index("baseline") + 2 == lines[4].index("helps")


def test_the_manuals_program_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("docs/does-it-help.md")
    assert [difference.pairs for difference in names["result"].differences.values()] == [3, 3]
    assert all(difference.verdict != "no verdict" for difference in names["result"].differences.values())
    assert (tmp_path / "features.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("name", "higher_is_better", "expected"),
    [("loss", True, 1), ("val/Error_rate", True, 1), ("loss", False, 0), ("glossary", True, 0)],
)
def test_a_cost_that_is_judged_as_a_score_warns_once(name, higher_is_better, expected, recwarn):
    compare(lambda setting, seed: {name: (1 + setting) * (1 + seed)}, SETTINGS, higher_is_better=higher_is_better)
    assert sum("higher_is_better=False" in str(warning.message) for warning in recwarn) == expected


def test_a_mistyped_metric_gets_the_known_names_and_no_table(capsys):
    with pytest.raises(ValueError, match=r"only for \['loss', 'accuracy'\]") as caught:
        compare(lambda *_: {"loss": 1.0, "accuracy": 0.5}, SETTINGS, metric="acuracy")
    assert "Verdict" not in capsys.readouterr().err
    assert caught.value.comparison.by("accuracy", higher_is_better=True).scores["none"] == {0: 0.5}


@pytest.mark.filterwarnings("ignore:.*cut short")
def test_a_full_disk_is_named_and_loses_no_run(tmp_path, capsys):
    path, expected = tmp_path / "runs.jsonl", compare(Training(), SETTINGS)
    with pytest.raises(OSError, match=r"runs\.jsonl.*disk is full") as caught, room_for(350):
        compare(Training(), SETTINGS, results_file=path)
    assert sum(map(len, caught.value.comparison.scores.values())) == 3
    with path.open("a") as file:
        file.write("\n" + str(caught.value).splitlines()[-1])
    train = Training()
    assert compare(train, SETTINGS, results_file=path).scores == expected.scores
    assert len(train.calls) == 7
