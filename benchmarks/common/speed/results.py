"""The result files of speed.py. A section holds its `Row`s as dicts, and how they came about."""

import json
from pathlib import Path
from typing import Any

from common.harness.storage import replacing

FORMAT = 1
Sections = dict[str, dict[str, Any]]


def read(path: Path) -> Sections:
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] == FORMAT:
            return stored["sections"]
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(f"{path} is not a speed result in format {FORMAT}. Move it away, or choose another --out.")


def store(path: Path, sections: Sections) -> None:
    """The file's other sections stay."""
    with replacing(path) as partial:
        text = json.dumps({"format": FORMAT, "sections": read(path) | sections}, indent=1, ensure_ascii=False)
        partial.write_text(text + "\n", encoding="utf-8")
