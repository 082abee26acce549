import json
import subprocess
import sys

import pytest

from uniform_prior._support.extras import import_extra

WITHOUT_HOSTS = """
import json, sys
import torch

# None in sys.modules is how Python marks a module as absent.
hosts = ["timm", "pytorch_metric_learning", "lightning", "pytorch_lightning", "transformers", "accelerate", "sklearn"]
sys.modules.update(dict.fromkeys(hosts))
from uniform_prior.adapters import generic, lightning, metric_learning, timm, transformers

model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
reg = generic.attach(model)
uses = {
    "timm": lambda: timm.attach(model),
    "metric-learning": lambda: metric_learning.RegularizedLoss(None, reg),
    "lightning": lambda: lightning.UniformityMonitor,
    "transformers": lambda: transformers.UniformityTrainer,
    "sklearn": lambda: __import__("uniform_prior.adapters.sklearn"),
}
errors = dict.fromkeys(uses, "no error")
for extra, use in uses.items():
    try:
        use()
    except ImportError as error:
        errors[extra] = str(error)
print(json.dumps(errors))
"""


def test_adapters_import_without_their_hosts_and_name_the_extra_on_use():
    result = subprocess.run([sys.executable, "-c", WITHOUT_HOSTS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for extra, error in json.loads(result.stdout).items():
        assert f"pip install 'uniform-prior[{extra}]'" in error


def test_a_host_that_lacks_a_dependency_keeps_its_own_error(tmp_path, monkeypatch):
    (tmp_path / "broken_host.py").write_text("import absent_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ModuleNotFoundError, match="absent_dependency"):
        import_extra("broken_host", extra="timm")
