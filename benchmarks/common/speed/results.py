"""The result files of speed.py, and their tables."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from common.harness.storage import replacing
from common.harness.tables import as_text, table
from common.speed.rows import OURS, Row, Target, Timing

FORMAT = 1
START, END = "<!-- speed.py writes from here -->", "<!-- to here -->"


@dataclass(frozen=True)
class Section:
    """The rows of one subject, and how they came about."""

    rows: list[Row]
    command: str
    hardware: str
    versions: dict[str, str]


def read(path: Path) -> dict[str, Section]:
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] == FORMAT:
            return {name: _section(fields) for name, fields in stored["sections"].items()}
    except (ValueError, KeyError, TypeError):
        pass
    raise ValueError(f"{path} is not a speed result in format {FORMAT}. Move it away, or choose another --out.")


def store(path: Path, name: str, section: Section) -> None:
    """The file's other sections stay."""
    with replacing(path) as partial:
        sections = {name: asdict(section) for name, section in (read(path) | {name: section}).items()}
        text = json.dumps({"format": FORMAT, "sections": sections}, indent=1, ensure_ascii=False)
        partial.write_text(text + "\n", encoding="utf-8")


def describe(sections: dict[str, Section]) -> str:
    rows = [row for section in sections.values() for row in section.rows]
    parts = [_provenance(list(sections.values()))]
    if any(row.targets for row in rows):
        parts.append(_targets_table(rows))
    if any(row.timings for row in rows):
        parts.append(_timings_table(rows))
    if notes := [f"- {as_text(row.work)}: {row.note}" for row in rows if row.note]:
        parts.append("\n".join(notes))
    return "\n\n".join(parts)


def with_tables(page: str, folder: Path) -> str:
    """The page, with the tables of the folder's result files between its two markers."""
    parts = []
    for device, title in (("cpu", "One CPU core"), ("cuda", "One GPU")):
        sections = read(folder / f"speed.{device}.json")
        parts += [f"### {title}", describe(sections) if sections else "Not measured."]
    before, after = page[: page.index(START)], page[page.index(END) :]
    return before + "\n\n".join([START, *parts, after])


def _section(fields: dict[str, Any]) -> Section:
    return replace(Section(**fields), rows=[_row(row) for row in fields["rows"]])


def _row(fields: dict[str, Any]) -> Row:
    timings = {
        name: Timing(**timing | {"quartiles": tuple(timing["quartiles"])}) for name, timing in fields["timings"].items()
    }
    return replace(Row(**fields), timings=timings, targets=[Target(**target) for target in fields["targets"]])


def _provenance(sections: list[Section]) -> str:
    facts = {
        "Command": [f"`{section.command}`" for section in sections],
        "Hardware": [as_text(section.hardware) for section in sections],
        "Versions": [f"{name} {version}" for section in sections for name, version in section.versions.items()],
    }
    if rates := [row.matrix_rate / 1e9 for section in sections for row in section.rows if row.matrix_rate]:
        facts["Matrix rate in float32"] = [f"{min(rates):,.0f} to {max(rates):,.0f} GFLOP/s"]
    return "\n".join(f"- {name}: {', '.join(dict.fromkeys(values))}" for name, values in facts.items())


def _targets_table(rows: list[Row]) -> str:
    lines = [
        ["" if index else row.work, target.name, _measured(target), _bound(target), _verdict(target)]
        for row in rows
        for index, target in enumerate(row.targets)
    ]
    return table(["Work", "Figure", "Measured", "Target", "Verdict"], lines)


def _timings_table(rows: list[Row]) -> str:
    lines = [
        [
            "" if index else row.work,
            name,
            _milliseconds(timing.seconds),
            " to ".join(map(_milliseconds, timing.quartiles)) if len(set(timing.quartiles)) > 1 else "",
            _milliseconds(row.floor_seconds) if row.floor_seconds and name == OURS else "",
            "" if timing.peak_bytes is None else _figure(timing.peak_bytes / 2**20),
        ]
        for row in rows
        for index, (name, timing) in enumerate(row.timings.items())
    ]
    return table(["Work", "Code", "Median, ms", "Quartiles", "Floor, ms", "Peak, MiB"], lines)


def _measured(target: Target) -> str:
    """With more digits where a near miss would otherwise read as its bound."""
    text = _figure(target.value, target.unit)
    if target.met is False and _bound(target).endswith(f" {text}"):
        return _with_unit(f"{target.value:,.4f}", target.unit)
    return text


def _bound(target: Target) -> str:
    if target.at_most is not None:
        return f"at most {_figure(target.at_most, target.unit)}"
    return "" if target.at_least is None else f"at least {_figure(target.at_least, target.unit)}"


def _verdict(target: Target) -> str:
    return {True: "met", False: "missed", None: ""}[target.met]


def _milliseconds(seconds: float) -> str:
    return _figure(1000 * seconds)


def _figure(value: float, unit: str = "") -> str:
    return _with_unit(f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}", unit)


def _with_unit(number: str, unit: str) -> str:
    return number + (unit if unit in ("", "×", "%") else f" {unit}")
