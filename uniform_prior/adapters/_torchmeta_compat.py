"""Run-time repairs that let torchmeta 1.8.0, written for torch 1.9, work on current torch. No file is edited."""

import functools
import importlib
import importlib.util
import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_REQUIRED = ("torchmeta", "h5py", "ordered_set", "requests", "torchvision", "tqdm")
_REMOVED_FROM_TORCHVISION = ("_get_confirm_token", "_save_response_content")
_GOOGLE_DRIVE_USERS = ("utils", "cub", "doublemnist", "miniimagenet", "tieredimagenet", "triplemnist")


@functools.cache
def load() -> ModuleType:
    """Imports torchmeta 1.8.0, patched so that it runs on current torch, and returns it.

    Call it before any import from torchmeta. Afterwards `import torchmeta` works here and in every process that this
    one starts through `multiprocessing`, such as a loader's workers. No file is edited. Calling it again does nothing.

    Examples:
        >>> from uniform_prior.adapters.torchmeta import load
        >>> torchmeta = load()
        >>> from torchmeta.toy import Sinusoid
        >>> tasks = torchmeta.transforms.ClassSplitter(Sinusoid(10, 100), num_train_per_class=5, num_test_per_class=5)
        >>> inputs, targets = next(iter(torchmeta.utils.data.BatchMetaDataLoader(tasks, batch_size=4)))["train"]
        >>> inputs.shape
        torch.Size([4, 5, 1])
    """
    _require_installed()
    torchmeta = _import_without_removed_names()
    data = torchmeta.utils.data
    data.SubsetTask.__getitems__ = _get_items
    data.CombinationMetaDataset.__iter__ = _iterate_tasks
    data.ClassDataset.__getstate__ = _state_without_open_files
    for name in _GOOGLE_DRIVE_USERS:
        vars(sys.modules[f"torchmeta.datasets.{name}"])["download_file_from_google_drive"] = _require_downloaded
    _load_in_child_processes()
    return torchmeta


def _require_installed() -> None:
    missing = [name for name in _REQUIRED if importlib.util.find_spec(name) is None]
    if missing:
        raise ModuleNotFoundError(
            f"This adapter needs {', '.join(missing)}, not installed here. torchmeta caps torch below 1.10, so "
            "install it apart from its dependencies. Run: "
            "pip install 'uniform-prior[torchmeta]' && pip install --no-deps torchmeta==1.8.0",
            name=missing[0],
        )


def _import_without_removed_names() -> ModuleType:
    """Only torchmeta's Google Drive download uses these names, so torchvision holds them just for the import."""
    namespace = vars(importlib.import_module("torchvision.datasets.utils"))
    removed = [name for name in _REMOVED_FROM_TORCHVISION if name not in namespace]
    namespace.update(dict.fromkeys(removed))
    try:
        # A failed plain import leaves submodules behind, which a second import would not bind to their new parents.
        if "torchmeta" not in sys.modules:
            for name in [name for name in sys.modules if name.startswith("torchmeta.")]:
                del sys.modules[name]
        return importlib.import_module("torchmeta")
    finally:
        for name in removed:
            del namespace[name]


def _get_items(task: Any, indices: list[int]) -> list[Any]:
    """torch refuses a `Subset` that overrides `__getitem__` alone."""
    return [task[index] for index in indices]


def _iterate_tasks(dataset: Any) -> Iterator[Any]:
    for classes in itertools.combinations(range(len(dataset.dataset)), dataset.num_classes_per_task):
        yield dataset[classes]


def _state_without_open_files(dataset: Any) -> dict[str, Any]:
    """HDF5 handles cannot be pickled; torchmeta's datasets reopen theirs when they find `None`."""
    import h5py

    return {
        name: None if name in ("_data", "_data_file") and isinstance(value, h5py.HLObject) else value
        for name, value in vars(dataset).items()
    }


def _require_downloaded(file_id: str, root: str, filename: str | None = None, md5: str | None = None) -> None:
    """Stands in for torchmeta's Google Drive download, which fails even when the archive is already in place."""
    from torchvision.datasets.utils import check_integrity

    path = Path(root).expanduser() / (filename or file_id)
    if not check_integrity(path, md5):
        problem = f"does not have the MD5 sum {md5}" if path.is_file() else "is missing"
        raise RuntimeError(
            f"{path} {problem}, and torchmeta can no longer download from Google Drive. Save "
            f"https://drive.google.com/file/d/{file_id} under that name, and download=True will unpack it."
        )


class _LoadOnArrival:
    """Calls `load` in the process that unpickles it."""

    def __reduce__(self) -> tuple[Callable[[], "_LoadOnArrival"], tuple[()]]:
        return _arrive, ()


def _arrive() -> _LoadOnArrival:
    load()
    return _LoadOnArrival()


def _load_in_child_processes() -> None:
    """A spawned process unpickles the settings that it inherits before its arguments, which may need torchmeta.

    Changing how torchmeta's own classes pickle would miss those that users derive, and alter their saved files.
    """
    vars(multiprocessing.current_process())["_config"][__name__] = _LoadOnArrival()
