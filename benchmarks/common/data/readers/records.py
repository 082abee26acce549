"""Meta-Dataset's converted form: `dataset_spec.json`, and one TFRecord file a class. TensorFlow is not needed."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import DataError, reading
from ..files import File, Files
from ..samples import Sample, evenly

_SPLITS = {"TRAIN": "train", "VALID": "val", "TEST": "test"}
_HEADER, _FOOTER = 12, 4  # a record's length and that length's checksum; the checksum of its content


def read_records(files: Files, per_class: int) -> list[Sample]:
    if not (found := files.named(r"dataset_spec\.json")):
        return []
    if len(found) > 1:
        raise DataError(f"{found[0]} and {found[1]} describe two collections. Give the folder of one of them.")
    with reading(found[0]):
        spec = json.loads(found[0].path.read_bytes())
        splits = [split for key, split in _SPLITS.items() for _ in range(_classes_in(spec, key))]
        names = [str(spec["class_names"][str(number)]) for number in range(len(splits))]
        paths = [spec["file_pattern"].format(number) for number in range(len(splits))]
    return [
        Sample(name, split, f"at byte {start} of {file}", partial(_image, file.path, start, length))
        for name, split, file in zip(names, splits, files.listed(paths, found[0]), strict=True)
        for start, length in evenly(_records(file), per_class)
    ]


def _classes_in(spec: dict[str, Any], split: str) -> int:
    """Classes are numbered through training, validation and test, and each kind of spec counts them its own way."""
    if "split_subgraphs" in spec:
        return sum(not node["children_ids"] for node in spec["split_subgraphs"][split])
    if "superclasses_per_split" in spec:
        counts = [spec["superclasses_per_split"][key] for key in _SPLITS]
        position = list(_SPLITS).index(split)
        first = sum(counts[:position])
        return sum(spec["classes_per_superclass"][str(first + offset)] for offset in range(counts[position]))
    return spec["classes_per_split"][split]


def _records(file: File) -> list[tuple[int, int]]:
    """The start and length of each record's content."""
    spans, position, end = [], 0, file.path.stat().st_size
    with reading(file), file.path.open("rb") as stream:
        while position < end:
            stream.seek(position)
            length = int.from_bytes(stream.read(8), "little")
            spans.append((position + _HEADER, length))
            position += _HEADER + length + _FOOTER
        if position != end or not spans:
            raise ValueError("it is cut short")
    return spans


def _image(path: Path, start: int, length: int) -> bytes:
    with path.open("rb") as stream:
        stream.seek(start)
        (features,) = _fields(stream.read(length))  # tf.train.Example
    (image,) = (feature for key, feature in map(_fields, _fields(features)) if key == b"image")
    (bytes_list,) = _fields(image)
    (content,) = _fields(bytes_list)
    return content


def _fields(message: bytes) -> Iterator[bytes]:
    """The fields of a protocol buffer in which each is a one-byte tag, a varint length and that many bytes."""
    position = 0
    while position < len(message):
        length = shift = 0
        position += 1
        while True:
            byte = message[position]
            length |= (byte & 0x7F) << shift
            position, shift = position + 1, shift + 7
            if byte < 0x80:
                break
        yield message[position : position + length]
        position += length
