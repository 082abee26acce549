import json

import pytest

import meta_fewshot
import ood_cifar
import small_data
from benchmark_runs import smoke
from common.harness.jobs import plain
from common.harness.options import parse
from common.meta.fewshot import Settings
from common.meta.optimization import Schedule
from report import RESULTS, declared_benchmarks


def test_every_script_that_judges_the_regularizer_takes_it():
    wanted = {"zsda_digits", "ood_cifar", "meta_fewshot", "meta_urt", "dml_cub", "dml_cars", "regularizers"}
    weights = {
        each.name: parse(each, ["--weight", "2"]).weight for each in declared_benchmarks() if each.name in wanted
    }
    assert weights == dict.fromkeys(wanted, 2)


@pytest.mark.parametrize("text", ["0", "-1", "nan", "much"])
def test_it_must_be_a_positive_number(text, capsys):
    with pytest.raises(SystemExit):
        parse(ood_cifar.BENCHMARK, [f"--weight={text}"])
    assert "a number above 0" in capsys.readouterr().err


def test_it_changes_a_meta_learners_training_and_reuses_the_baseline(tmp_path):
    folder, only = small_data.write(tmp_path / "data", "omniglot", "mnist"), "Omniglot 1-shot, prototypical: UR"
    (plain_run, paper), (again, own) = (
        smoke(meta_fewshot.BENCHMARK, folder, tmp_path / "out", "--only", only, *flags).records
        for flags in ((), ("--weight", "50"))
    )
    assert again == plain_run
    assert (paper["variant"], own["variant"]) == ("UR", "UR, weight 50")
    assert own["stages"]["train"]["curves"]["loss"] != paper["stages"]["train"]["curves"]["loss"]


def test_results_from_before_the_flag_keep_their_settings():
    stored = json.loads((RESULTS / "meta_fewshot.cpu.jsonl").read_text(encoding="utf-8").splitlines()[0])["settings"]
    assert plain(Settings(**stored | {"schedule": Schedule(**stored["schedule"])})) == stored
