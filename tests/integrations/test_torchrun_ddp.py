import re

from support import ROOT, torchrun


def test_both_ranks_learn_and_share_one_discriminator():
    output = torchrun(ROOT / "integrations" / "torchrun_ddp.py")
    first, second = re.findall(r"accuracy (\S+), discriminator checksum (\S+)", output)
    assert first == second
    assert float(first[0]) > 0.8
