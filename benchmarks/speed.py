"""Times our code beside plain PyTorch and other libraries. docs/results/speed.md has the method."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import torch

from common.data import DataMissing
from common.harness.environment import hardware, versions
from common.speed import page, results
from common.speed.timing import Bench

# Each is a function of that name in a module of common.speed, which is imported only when it runs.
SECTIONS = {
    **dict.fromkeys(["calls", "steps", "growth"], "regularizer"),
    **dict.fromkeys(["retrieval", "uniformizer", "adaptation", "many_classes", "embed"], "features"),
    "search": "search",
}


def main(argv: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(argv)
    if options.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and torch finds none. Use --device cpu.")
    if options.device == "cuda" and options.cpu_time:
        raise ValueError("--cpu-time does not measure a GPU. Leave out one of the two.")
    bench = Bench(torch.device(options.device), options.scale == "smoke", options.cpu_time)
    path = options.out / f"speed.{'smoke.' * bench.smoke}{options.device}.json"
    options.out.mkdir(parents=True, exist_ok=True)
    results.read(path)  # a file that cannot take the results is found before they are measured
    torch.set_num_threads(1)

    measured = {}
    origin = {"command": _command(options), "hardware": hardware(bench.device, 1)["name"]}
    for name in dict.fromkeys(options.only or SECTIONS):
        print(f"Timing {name}", file=sys.stderr, flush=True)
        torch.manual_seed(0)
        section = getattr(import_module(f"common.speed.{SECTIONS[name]}"), name)
        try:
            measured[name] = {"rows": [asdict(row) for row in section(bench)], **origin, "versions": versions()}
        except DataMissing as error:
            if options.only:
                raise
            print(f"Leaving out {name}. {error}")
        results.store(path, measured)
    print(page.for_terminal(measured))
    if bench.smoke:
        print("\nThe smoke scale only shows that the code runs. Its figures mean nothing.")
    print(f"\nWrote {path}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, help="these sections; the file's others stay")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--scale", choices=("smoke", "full"), default="full", help="smoke only shows that it runs")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for speed.DEVICE.json")
    parser.add_argument("--cpu-time", action="store_true", help="count this process's CPU time, on a busy machine")
    return parser


def _command(options: argparse.Namespace) -> str:
    flags = ["--device", options.device]
    flags += ["--scale", "smoke"] if options.scale == "smoke" else []
    flags += ["--cpu-time"] if options.cpu_time else []
    flags += ["--only", *options.only] if options.only else []
    return " ".join(["python benchmarks/speed.py", *flags])


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError) as error:
        raise SystemExit(f"speed: {error}") from error
