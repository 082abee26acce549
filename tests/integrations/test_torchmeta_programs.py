import ast
import runpy
from pathlib import Path

PROGRAMS = Path(__file__).parents[2] / "integrations"


def printed_by(program, capsys):
    """The number that ends each line, and the regularizer's figures from the last."""
    runpy.run_path(str(PROGRAMS / program), run_name="__main__")
    *lines, stats = capsys.readouterr().out.splitlines()
    return [float(line.split()[-1]) for line in lines], ast.literal_eval(stats)


def test_maml_learns_to_adapt_to_new_waves(capsys):
    (before, after), stats = printed_by("torchmeta_maml.py", capsys)
    assert after < 0.7 * before
    assert stats["entropy"] > 0


def test_a_prototypical_network_trains_on_divergent_tasks(capsys):
    accuracies, stats = printed_by("torchmeta_divergent_tasks.py", capsys)
    assert accuracies[-1] > accuracies[0] + 0.1
    assert stats["entropy"] > 0
