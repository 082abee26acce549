"""The timings as the manual's page, and for a terminal."""

from pathlib import Path
from typing import Any

from common.harness.tables import as_text, table
from common.speed.results import Sections, read
from common.speed.timing import HEAD, STEP

_INTRODUCTION = """\
# Speed

Each time is a median after a warm-up, on one CPU thread or one GPU, and the alternatives take turns so that a drift
reaches them all. "Relative" divides a time by the first one in its table. Memory is the most that one call adds to
torch's allocator, without its input. Weights and inputs are random, except for MiniLM and the search's images.

To time your own machine, run `python benchmarks/speed.py`, which takes about a quarter of an hour."""

# Each heading of the page, with its sections of a result file and their method.
_SUBJECTS = {
    "The regularizer in a training step": (
        ["steps"],
        """\
This is an SGD step of a timm ResNet with a regularizer on its last stage, where "default" is
`UniformityRegularizer(layer)`. Whole steps on a CPU vary by more than a regularizer costs, so there the cost is
measured on the head alone and added to the step. That keeps the caches warm, and may understate it a little.

After its first call, `reg()` synchronizes with a GPU only when it is given a mask that is on the GPU, or gathers
features across processes. Reading its statistics or its state also waits for the GPU.""",
    ),
    "The regularizer alone": (
        ["calls", "growth"],
        """\
A call includes the backward pass and any update of a discriminator. "Plain" is
[the paper's method in ordinary PyTorch](../../benchmarks/common/speed/plain.py). lightly's SIGReg has its default
1,024 directions, and its VICReg is the variance and covariance terms of one view.""",
    ),
    "The Uniformizer": (["uniformizer"], "The features are correlated and non-negative, like a ResNet's."),
    "adapt_head": (
        ["adaptation", "many_classes"],
        """\
The features are Gaussian classes after a ReLU, with a shifted target. SHOT's loop trains a linear layer and a batch
norm on the same features for 15 epochs.""",
    ),
    "embed": (["embed"], "Both calls get the same model and texts, and use their default batch size."),
    "Retrieval": (["retrieval"], "Ten times the images make a hundred times the pairs, which are compared in blocks."),
    "Divergent search": (
        ["search"],
        """\
This is the paper's search as the Omniglot benchmark runs it, and one row times the default instead. "Plain" is
[the same search in ordinary PyTorch](../../benchmarks/common/speed/search_plain.py). A GPU searches a whole meta-batch
at once, whereas a CPU is faster with one task at a time.""",
    ),
}


def page(folder: Path) -> str:
    """Of the folder's result files, for each device that has one."""
    devices = [read(folder / f"speed.{device}.json") for device in ("cpu", "cuda")]
    parts = [_INTRODUCTION]
    origins: list[str] = []
    for heading, (names, method) in _SUBJECTS.items():
        if sections := [device[name] for name in names for device in devices if name in device]:
            parts += [f"## {heading}", method, *map(_tables, sections)]
            origins += map(_origin, sections)
    parts += ["## How it was run", "\n".join(dict.fromkeys(origins)) or "No timings are published."]
    return "\n\n".join(parts) + "\n"


def for_terminal(sections: Sections) -> str:
    return "\n\n".join(map(_tables, sections.values())) or "Nothing was timed."


def _origin(section: dict[str, Any]) -> str:
    named = [f"{name} {v}" for name, v in section["versions"].items() if name in ("torch", "uniform-prior")]
    return f"- `{section['command']}` ran on {_hardware(section)}, with {' and '.join(named)}."


def _hardware(section: dict[str, Any]) -> str:
    return as_text(section["hardware"].replace("(R)", "").replace(" Processor", ""))


def _tables(section: dict[str, Any]) -> str:
    parts = []
    for row in section["rows"]:
        parts += [f"{as_text(row['work'])} ({_hardware(section)}):", _table(row["timings"]), row["note"]]
    return "\n\n".join(filter(None, parts))


def _table(timings: dict[str, dict[str, Any]]) -> str:
    seconds = {name: timing["seconds"] for name, timing in timings.items()}
    if head := seconds.pop(HEAD, None):  # the regularizers were timed on the head alone
        seconds |= {name: seconds[STEP] + taken - head for name, taken in seconds.items() if name != STEP}
    first = next(iter(seconds.values()))
    lines: list[list[str]] = []
    for name, taken in seconds.items():
        relative = f"{taken / first - 1:+.1%}" if STEP in seconds else f"{_figure(taken / first)}×"
        peak = "" if (held := timings[name]["peak_bytes"]) is None else _figure(held / 2**20)
        lines.append([name, _figure(1000 * taken), relative if lines else "", peak])
    return table(["Call", "Time (ms)", "Relative", "Memory (MiB)"], lines)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
