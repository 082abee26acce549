import os
import re
import sys

from common.demo_digits import PLAIN, load, train
from gaussian_world import accuracy
from support import run
from uniform_prior import adapt_head


def test_the_demo_learns_prints_its_table_and_draws(tmp_path):
    flags = "--steps", 200, "--seeds", 2, "--out", tmp_path / "new"
    output = run(
        sys.executable, "benchmarks/demo.py", *flags, env=os.environ | {"PYTHONWARNINGS": "error::UserWarning"}
    )
    cells = [line.strip("|").split("|") for line in output.splitlines() if line.startswith("|")][2:]
    rows = {name.strip(): [float(re.match(r" *([\d.]*)", cell)[1] or "nan") for cell in rest] for name, *rest in cells}
    held_out, unseen, shifted = rows["plain"]
    assert held_out > 70
    assert rows["plain"] != rows["regularized"] != rows["label smoothing (control)"]
    assert rows["regularized"][1] > unseen + 2
    assert rows["uniformized"][1] > unseen + 2
    assert rows["adapted, class mix known"][2] > shifted + 5
    assert rows["adapted"][0] > held_out - 0.5
    assert (tmp_path / "new" / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_classes_that_lie_far_apart_in_the_source_do_not_overrule_the_target():
    source, _, shifted = load()
    encoder, head = train(PLAIN, source, seed=0, steps=1500)
    target = encoder(shifted.images)
    adapted = adapt_head(head, encoder(source.images), target)
    assert accuracy(adapted, target, shifted.labels) > accuracy(head, target, shifted.labels) + 0.05
