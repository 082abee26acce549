"""Small data sets in torchmeta's own layouts. Every pixel of an image holds `10 * class + index`."""

import io
import json

import h5py
import numpy as np
from PIL import Image

CLASSES, IMAGES = 8, 10


def _images(label, *shape):
    return np.stack([np.full(shape, 10 * label + index, np.uint8) for index in range(IMAGES)])


def _png(image):
    file = io.BytesIO()
    Image.fromarray(image).save(file, "png")
    return np.frombuffer(file.getvalue(), np.uint8)


def _write(folder, data_name, labels_name, labels, arrays):
    (folder / labels_name).parent.mkdir(parents=True)
    (folder / labels_name).write_text(json.dumps(labels))
    with h5py.File(folder / data_name, "w") as file:
        for name, array in arrays.items():
            if isinstance(array, list):
                dataset = file.create_dataset(name, (len(array),), dtype=h5py.vlen_dtype(np.uint8))
                for index, encoded in enumerate(array):
                    dataset[index] = encoded
            else:
                file[name] = array


def write_torchmeta_folders(root):
    """Write the training split of Omniglot, mini-ImageNet, CIFAR-FS and Double MNIST."""
    names = [f"{label:02}" for label in range(CLASSES)]
    _write(
        root / "omniglot",
        "data.hdf5",
        "vinyals_train_labels.json",
        [["images_background", "Latin", name] for name in names],
        {f"images_background/Latin/{name}": _images(int(name), 105, 105) for name in names},
    )
    _write(
        root / "miniimagenet",
        "train_data.hdf5",
        "train_labels.json",
        names,
        {f"datasets/{name}": _images(int(name), 84, 84, 3) for name in names},
    )
    _write(
        root / "cifar100",
        "data.hdf5",
        "cifar-fs/train_labels.json",
        [["fish", name] for name in names],
        {f"fish/{name}": _images(int(name), 32, 32, 3) for name in names},
    )
    (root / "cifar100" / "fine_names.json").write_text(json.dumps(names))
    _write(
        root / "doublemnist",
        "train_data.hdf5",
        "train_labels.json",
        names,
        {f"datasets/{name}": [_png(image) for image in _images(int(name), 64, 64)] for name in names},
    )
    return root


def identities(inputs):
    """Which image each of `(..., C, H, W)` is: its class is this `// 10`."""
    return (inputs[..., 0, inputs.shape[-2] // 2, inputs.shape[-1] // 2] * 255).round().long()
