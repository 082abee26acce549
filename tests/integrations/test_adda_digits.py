import runpy
from pathlib import Path

PROGRAM = Path(__file__).parents[2] / "integrations" / "adda_digits.py"


def test_adaptation_recovers_accuracy_on_the_target():
    names = runpy.run_path(str(PROGRAM), run_name="__main__")
    assert names["after"] > names["before"] + 0.25
    assert names["reg"].state_dict()["steps"] == 700
