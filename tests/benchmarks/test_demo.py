import re
import sys

from support import run


def test_the_demo_learns_prints_its_table_and_draws(tmp_path):
    output = run(sys.executable, "benchmarks/demo.py", "--steps", 100, "--seeds", 2, "--out", tmp_path / "new")
    rows = re.findall(r"^(?:no regularizer|uniformity|feature L2 \(control\)) +(\S+) +(\S+)", output, re.MULTILINE)
    assert len(set(rows)) == 3
    assert all(float(held_out) > 70 and float(shifted) > 30 for held_out, shifted in rows)
    assert (tmp_path / "new" / "demo.png").read_bytes().startswith(b"\x89PNG")
