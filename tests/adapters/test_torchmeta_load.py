import hashlib
import importlib.util
import itertools
import pickle
import subprocess
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from torchmeta_support import CLASSES, identities, write_torchmeta_folders
from uniform_prior.adapters import _torchmeta_compat
from uniform_prior.adapters.torchmeta import load

SETS = {"omniglot": (1, 28, 28), "miniimagenet": (3, 84, 84), "cifar_fs": (3, 32, 32), "doublemnist": (3, 64, 64)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_torchmeta_folders(tmp_path_factory.mktemp("torchmeta"))


def meta_dataset(name, folder, **options):
    helper = getattr(load().datasets.helpers, name)
    return helper(str(folder), shots=2, ways=3, test_shots=4, meta_train=True, seed=0, **options)


def test_returns_the_real_module_and_leaves_torchvision_as_it_was():
    import torchvision.datasets.utils

    assert load() is load() is importlib.import_module("torchmeta")
    assert load().__version__ == "1.8.0"
    assert not hasattr(torchvision.datasets.utils, "_get_confirm_token")


@pytest.mark.parametrize("missing", ["torchmeta", "h5py"])
def test_a_missing_package_gives_the_install_command(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ModuleNotFoundError, match=rf"needs {missing},.*pip install --no-deps torchmeta==1\.8\.0"):
        load.__wrapped__()


@pytest.mark.parametrize("name", SETS)
def test_the_loader_gives_each_class_one_label_and_disjoint_sets(folder, name):
    batch = next(iter(load().utils.data.BatchMetaDataLoader(meta_dataset(name, folder), batch_size=2, shuffle=False)))
    (support, support_labels), (query, query_labels) = batch["train"], batch["test"]
    assert support.shape == (2, 6, *SETS[name])
    assert query.shape == (2, 12, *SETS[name])
    images = identities(torch.cat([support, query], 1))
    labels = torch.cat([support_labels, query_labels], 1)
    for task, classes in enumerate([{0, 1, 2}, {0, 1, 3}]):
        assert len(images[task].unique()) == 18
        assert set((images[task] // 10).tolist()) == classes
        assert torch.equal(labels[task, :, None] == labels[task], images[task, :, None] // 10 == images[task] // 10)


def test_rotated_classes_can_be_read(folder):
    task = meta_dataset("omniglot", folder)[(CLASSES + 1, 2 * CLASSES + 2, 3 * CLASSES + 3)]
    assert [int(identities(image)) // 10 for image, _ in task["train"]] == [1, 1, 2, 2, 3, 3]


def test_torchs_loader_batches_one_task(folder):
    support = meta_dataset("cifar_fs", folder)[(5, 6, 7)]["train"]
    inputs, _ = next(iter(DataLoader(support, batch_size=6)))
    assert torch.equal(inputs, torch.stack([support[index][0] for index in range(6)]))


def test_iterating_a_data_set_gives_every_combination_of_classes(folder):
    tasks = [task["train"].index for task in meta_dataset("cifar_fs", folder)]
    assert tasks == list(itertools.combinations(range(CLASSES), 3))


@pytest.mark.parametrize("name", SETS)
def test_a_data_set_with_an_open_file_can_be_pickled_and_both_still_read(folder, name):
    classes = meta_dataset(name, folder).dataset
    assert identities(classes[3][4][0]) == 34
    copy = pickle.loads(pickle.dumps(classes))
    assert identities(copy[5][1][0]) == identities(classes[5][1][0]) == 51


def test_google_drive_archives_are_asked_for_checked_and_accepted(tmp_path):
    fetch = load().datasets.miniimagenet.download_file_from_google_drive
    assert fetch is _torchmeta_compat._require_downloaded  # so nothing below can reach the network
    arguments = ("ID", str(tmp_path), "set.tar.gz", hashlib.md5(b"whole").hexdigest())
    with pytest.raises(RuntimeError, match=r"set\.tar\.gz is missing.*drive\.google\.com/file/d/ID"):
        fetch(*arguments)
    (tmp_path / "set.tar.gz").write_bytes(b"who")
    with pytest.raises(RuntimeError, match="does not have the MD5 sum"):
        fetch(*arguments)
    (tmp_path / "set.tar.gz").write_bytes(b"whole")
    fetch(*arguments)


LATE_LOAD = """
import contextlib, sys
if __name__ == "__main__":  # the worker runs none of this
    with contextlib.suppress(ImportError):
        import torchmeta
    import torch
    from uniform_prior.adapters.torchmeta import load

    torchmeta = load()
    torch.multiprocessing.set_start_method(sys.argv[2])
    tasks = torchmeta.datasets.helpers.miniimagenet(sys.argv[1], shots=2, ways=3, meta_train=True, shuffle=False)
    here, there = (
        next(iter(torchmeta.utils.data.BatchMetaDataLoader(tasks, batch_size=2, shuffle=False, num_workers=workers)))
        for workers in (0, 1)
    )
    print(torch.equal(here["test"][0], there["test"][0]), round(there["test"][0].max().item() * 255))
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_load_by_themselves_after_a_failed_import_and_an_opened_file(folder, tmp_path, method):
    program = tmp_path / "late_load.py"
    program.write_text(LATE_LOAD)
    result = subprocess.run([sys.executable, program, folder, method], capture_output=True, text=True)
    assert result.stdout.split() == ["True", "33"], result.stderr
