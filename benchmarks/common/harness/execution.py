"""Sharing runs among processes. A lock per run is all that they have in common, and a kill releases it."""

import os
import shutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import Timeout
from tqdm import tqdm

from common.harness import environment
from common.harness.benchmark import Benchmark
from common.harness.definition import Options
from common.harness.jobs import Job, plain
from common.harness.options import WORKER_VARIABLE
from common.harness.pages import wrapped
from common.harness.randomness import seed_everything
from common.harness.run import Run
from common.harness.storage import RESULT_FORMAT, Record, append_record, lock_of, read_records


def work(benchmark: Benchmark, jobs: Sequence[Job], file: Path, options: Options) -> None:
    """Do the runs that nobody else has taken. Rank 0 then waits for the rest, and takes over any that were dropped."""
    failed: set[str] = set()
    bar = tqdm(desc="Runs", total=len(jobs), leave=False, disable=True if options.rank else None)
    with bar, _reproducible(options.device):
        for timeout in (0,) if options.rank else (0, -1):
            for job in unfinished(jobs, file):
                if job.label in failed:
                    continue
                try:
                    lock = lock_of(options.out / job.id).acquire(timeout=timeout)
                except Timeout:
                    continue
                with lock:
                    remaining = unfinished(jobs, file)
                    bar.update(len(jobs) - len(remaining) - bar.n)
                    if any(other is job for other in remaining) and not _attempt(benchmark, job, file):
                        failed.add(job.label)


def unfinished(jobs: Sequence[Job], file: Path) -> list[Job]:
    with lock_of(file):  # or a line that is being written would look cut short
        finished = {record["id"] for record in read_records(file)}
    return [job for job in jobs if job.id not in finished]


def _attempt(benchmark: Benchmark, job: Job, file: Path) -> bool:
    """One configuration that fails must not cost the hours of all the others."""
    checkpoints = job.options.out / "checkpoints" / job.id
    try:
        seed_everything(job.seed)
        run: Run[object] = Run(job, checkpoints)
        metrics = {name: float(value) for name, value in benchmark.run(run).items()}
    except Exception:
        tqdm.write(f"{job.label}, seed {job.seed}, failed:\n{traceback.format_exc()}", file=sys.stderr)
        return False
    finally:
        torch.cuda.empty_cache()  # other workers share the GPU
    append_record(file, _record(job, run, metrics))
    shutil.rmtree(checkpoints, ignore_errors=True)
    shown = ", ".join(f"{name} {value:.4g}" for name, value in metrics.items() if name in benchmark.metrics)
    if job.options.scale != "smoke":
        tqdm.write(wrapped(f"{job.label}, seed {job.seed}: {shown} ({run.seconds:.0f} s)"), file=sys.stderr)
    return True


def _record(job: Job, run: Run[object], metrics: dict[str, float]) -> Record:
    return {
        "format": RESULT_FORMAT,
        "id": job.id,
        "setup": job.setup,
        "benchmark": job.benchmark.name,
        "revision": job.benchmark.revision,
        "scale": job.options.scale,
        "cell": job.cell.name,
        "variant": job.variant,
        "seed": job.seed,
        "metrics": metrics,
        "converged": all(stage.get("converged", True) for stage in run.stages.values()),
        "baseline": job.cell.baseline_of(job.variant),
        "position": job.position,
        "stands_for": job.cell.stands_for or job.cell.name,
        "departures": job.cell.departures,
        "settings": plain(run.settings),
        "data": job.data,
        "command": job.options.command,
        "versions": environment.versions(),
        "hardware": environment.hardware(run.device, job.options.workers),
        "seconds": round(run.seconds, 2),
        "stages": run.stages,
    }


@contextmanager
def _reproducible(device: torch.device) -> Iterator[None]:
    """Sums depend on the number of threads, so one thread a run makes results independent of `--workers`."""
    threads, deterministic = torch.get_num_threads(), torch.backends.cudnn.deterministic
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # weight decay drives unused weights into a range where CPUs crawl
    torch.backends.cudnn.deterministic = True
    if device.type == "cuda":
        torch.cuda.set_device(device)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        torch.set_flush_denormal(False)
        torch.backends.cudnn.deterministic = deterministic


@contextmanager
def other_workers(count: int, benchmark: Benchmark, argv: Sequence[str], options: Options) -> Iterator[None]:
    """Run the same command `count` more times for as long as the block lasts."""
    workers = [
        subprocess.Popen(
            [sys.executable, _script_of(benchmark), *argv, "--workers", str(options.workers)],
            stdin=subprocess.PIPE,
            env={**os.environ, WORKER_VARIABLE: str(rank), "OMP_NUM_THREADS": "1"},
        )
        for rank in range(1, count + 1)
    ]
    try:
        yield
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


def _script_of(benchmark: Benchmark) -> str:
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        if names.get("BENCHMARK") is benchmark and "__file__" in names:
            return names["__file__"]
    raise ValueError("Workers start from a script that keeps its benchmark in `BENCHMARK`. Pass --workers 1.")


def end_with_parent() -> None:
    """A worker's input is a pipe from its parent, which closes however the parent ends."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    if WORKER_VARIABLE in os.environ:
        threading.Thread(target=watch, daemon=True).start()
