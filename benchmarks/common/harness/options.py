"""The flags that every benchmark takes."""

import argparse
import os
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import torch

from common.harness.benchmark import Benchmark
from common.harness.definition import SCALES, Options

MAX_DEFAULT_WORKERS = 4
WORKER_VARIABLE = "UNIFORM_PRIOR_WORKER"
Number = TypeVar("Number", int, float)


def parse(benchmark: Benchmark, argv: Sequence[str]) -> Options:
    parser = _common_flags(benchmark)
    common = vars(parser.parse_args([]))
    if benchmark.add_arguments is not None:
        benchmark.add_arguments(parser)
    options = parser.parse_args(argv)

    options.rank = int(os.environ.get(WORKER_VARIABLE) or os.environ.get("RANK") or 0)
    options.under_torchrun = "LOCAL_RANK" in os.environ
    options.device = _device(parser, options.device, int(os.environ.get("LOCAL_RANK") or options.rank))
    options.scale_was_given = options.scale is not None
    options.scale = options.scale or ("paper" if options.device.type == "cuda" else "cpu")
    options.seeds = 1 if options.dry_run else options.seeds or benchmark.seeds[options.scale]
    options.workers = _workers(parser, options)

    flags = [f"python benchmarks/{benchmark.name}.py --scale {options.scale} --device {options.device.type}"]
    for action in parser._actions:
        if action.dest not in common and getattr(options, action.dest, action.default) != action.default:
            flags.append(_flag(action, getattr(options, action.dest)))
    options.command = " ".join(flags)
    return options


def _common_flags(benchmark: Benchmark) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"{benchmark.name}.py", description=benchmark.title)
    add = parser.add_argument
    data = os.environ.get("UNIFORM_PRIOR_DATA") or None
    count = checked(int, lambda value: value > 0, "a whole number of at least 1")
    seconds = checked(float, lambda value: value >= 0, "a number of at least 0")
    add("--data", type=_folder, default=data, help="the datasets (default: $UNIFORM_PRIOR_DATA, or a download)")
    add("--scale", choices=SCALES, help="smoke only shows that the code runs (default: paper on a GPU, else cpu)")
    add("--seeds", type=count, metavar="N", help="run seeds 0 to N-1 (default: set by the scale)")
    add("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add("--out", type=_folder, default="runs", help="folder of results and checkpoints (default: runs/)")
    add("--workers", type=count, metavar="N", help="processes of one thread each (default: 1 on a GPU, else up to 4)")
    only = "run only the lines of --list that contain a TEXT, and their baselines; case is ignored, and -> matches →"
    add("--only", nargs="+", default=[], metavar="TEXT", help=only)
    add("--checkpoint-seconds", type=seconds, default=60, metavar="S", help="time between checkpoints (default: 60)")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--list", action="store_true", help="list the experiments and variants, and run nothing")
    mode("--report", action="store_true", help="print and plot the results in --out, and run nothing")
    mode("--dry-run", action="store_true", help="take one step of every configuration, and keep nothing")
    return parser


def _folder(text: str) -> Path:
    return Path(text).expanduser()


def checked(kind: Callable[[str], Number], holds: Callable[[Number], bool], expected: str) -> Callable[[str], Number]:
    """The type of a numeric flag."""

    def convert(text: str) -> Number:
        with suppress(ValueError):
            if holds(value := kind(text)):
                return value
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return convert


def _device(parser: argparse.ArgumentParser, name: str | None, local_rank: int) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    name = name or ("cuda" if gpus else "cpu")
    if name == "cuda" and gpus:
        name = f"cuda:{local_rank % gpus}"
    available = ["cpu", *(f"cuda:{index}" for index in range(gpus))]
    if name not in available:
        parser.error(f"--device {name} is not available. This machine has: {', '.join(available)}")
    return torch.device(name)


def _workers(parser: argparse.ArgumentParser, options: Options) -> int:
    if options.under_torchrun:
        if options.workers not in (None, 1):
            parser.error("torchrun already starts the processes: drop --workers, and set --nproc-per-node")
        return int(os.environ.get("WORLD_SIZE", 1))
    if options.dry_run:
        return 1
    if options.workers:
        return options.workers
    if options.scale == "smoke" or options.device.type == "cuda":
        return 1
    return min(torch.get_num_threads(), MAX_DEFAULT_WORKERS)


def _flag(action: argparse.Action, value: object) -> str:
    """A script's own flag as a result shows it: a path says something about the machine, so only its name stays."""
    if action.nargs == 0:
        return action.option_strings[0 if value or not isinstance(action, argparse.BooleanOptionalAction) else -1]
    words = [str(item) for item in (value if isinstance(value, list | tuple) else [value])]
    return shlex.join([*action.option_strings[-1:], *(Path(w).name if os.path.isabs(w) else w for w in words)])
