"""A comparison as plain text."""

import math
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from uniform_prior.comparison.verdicts import MOST_SEEDS, Difference, average

Scores = Mapping[str, Mapping[int, float]]
_WIDTH = 100


def render(
    metrics: Mapping[str, Scores],
    differences: Mapping[str, Difference],
    *,
    seeds: int,
    higher_is_better: bool,
    confidence: float,
) -> str:
    """The first metric is the one that was judged."""
    (metric, scores), *others = metrics.items()
    title = f"{_shown(metric)}, {'higher' if higher_is_better else 'lower'} is better, over {seeds} paired seeds"
    finished, planned = sum(map(len, scores.values())), seeds * len(scores)
    if finished < planned:
        title += f" (unfinished: {finished} of {planned} runs)"
    parts = [title, _judged(scores, differences, confidence)]
    notes = [f"{_shown(name)}: {note}" for name, difference in differences.items() for note in _notes(difference)]
    if len(differences) > 1:
        notes.append("The intervals are widened so that they all hold at once.")
    if notes:
        parts.append("\n".join(textwrap.fill(note, _WIDTH, subsequent_indent="  ") for note in notes))
    if others:
        rows = [[name, *(f"{_mean(runs):.5g}" for runs in other.values())] for name, other in others]
        parts.append(_aligned([["Other means", *scores], *rows]))
    return "\n\n".join(parts)


def render_choices(tried: Mapping[str, Sequence[str]], metric: str, seeds: int) -> str:
    """`tried` holds each winner's name, with those of all its method's candidates."""
    lines = [f"Chosen by {_shown(metric)} on {seeds} seeds, which do not count below"]
    for winner, names in tried.items():
        if len(names) > 1:
            at_an_end = len(names) > 2 and winner in (names[0], names[-1])
            lines.append(f"  {_shown(winner)}{' (at an end of its list: a better one may lie beyond)' * at_an_end}")
    return "\n".join(lines)


def _judged(scores: Scores, differences: Mapping[str, Difference], confidence: float) -> str:
    style = _number_style(scores, differences)

    def number(value: float, sign: str = "") -> str:
        return f"{value:{sign}{style}}" if math.isfinite(value) else "-"

    rows = [["Setting", "Seeds", "Mean", "Difference", f"{100 * confidence:g}% interval", "Verdict"]]
    for name, runs in scores.items():
        row = [name, str(len(_finite(runs.values()))), number(_mean(runs))]
        if difference := differences.get(name):
            low, high = difference.interval
            interval = f"[{number(low, '+')}, {number(high, '+')}]" if math.isfinite(low) else "-"
            rows.append([*row, number(difference.mean, "+"), interval, difference.verdict])
        else:
            rows.append([*row, "", "", "baseline"])
    return _aligned(rows, text_last=True)


def _number_style(scores: Scores, differences: Mapping[str, Difference]) -> str:
    """One format for the whole table, with two digits of the narrowest interval."""
    largest = max(map(abs, _finite(map(_mean, scores.values()))), default=0.0) or 1.0
    halves = _finite((difference.interval[1] - difference.interval[0]) / 2 for difference in differences.values())
    finest = max(min(halves, default=largest / 100), largest / 1e6)
    decimals = max(1 - math.floor(math.log10(finest)), 0)
    return f".{decimals}f" if decimals <= 8 and largest < 1e9 else ".3e"


def _notes(difference: Difference) -> tuple[str, ...]:
    if difference.verdict != "no clear difference":
        return difference.notes
    if difference.seeds_needed is None:
        return *difference.notes, f"A difference this small would take over {MOST_SEEDS:,} seeds to settle."
    return (
        *difference.notes,
        f"If the difference is as large as it looks, about {difference.seeds_needed} seeds might settle it.",
    )


def _finite(values: Iterable[float]) -> list[float]:
    return [value for value in values if math.isfinite(value)]


def _mean(runs: Mapping[int, float]) -> float:
    return average(_finite(runs.values()))


def _shown(text: str) -> str:
    return text if text.isprintable() else repr(text)


def _columns_taken(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text if not unicodedata.combining(char))


def _aligned(rows: Sequence[Sequence[str]], *, text_last: bool = False) -> str:
    """Text to the left and numbers to the right."""
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        cells = [_shown(cell) for cell in column]
        width = max(map(_columns_taken, cells))
        left = index == 0 or (text_last and index == len(rows[0]) - 1)
        gaps = [" " * (width - _columns_taken(cell)) for cell in cells]
        columns.append([cell + gap if left else gap + cell for cell, gap in zip(cells, gaps, strict=True)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
