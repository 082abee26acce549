"""What a script's `run` function is given: its settings and data, and a training loop that resumes."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from filelock import FileLock
from tqdm import tqdm

from common.harness.jobs import Job, plain
from common.harness.randomness import GlobalRandomState, seed_everything
from common.harness.results import artifact_path
from common.harness.storage import digest, load_checkpoint, save_checkpoint
from common.harness.training import LOSS_POINTS, Progress, evenly_spaced, restore, state_of

S = TypeVar("S")
T = TypeVar("T")


class Run(Generic[S]):
    """One variant of one cell with one seed. Python, NumPy and torch are already seeded with `seed`.

    After a kill the script's `run` function starts again from its top, and each `fit` continues from its checkpoint.
    """

    def __init__(self, job: Job, checkpoints: Path) -> None:
        self.settings: S = job.settings
        self.data: Sequence[Any] = job.cell.data
        self.seed = job.seed
        self.device: torch.device = job.options.device
        self.dry_run: bool = job.options.dry_run
        self.options = job.options
        self.stages: dict[str, dict[str, Any]] = {}
        self._job, self._checkpoints = job, checkpoints
        self._started = time.monotonic()

    @property
    def seconds(self) -> float:
        """Time spent on this run, including what its checkpoints saved of earlier attempts."""
        return time.monotonic() - self._started

    def fit(
        self,
        step: Callable[[int], torch.Tensor | float],
        *,
        steps: int,
        state: Mapping[str, Any],
        stage: str = "train",
        validate: Callable[[], float] | None = None,
        keep_best: torch.nn.Module | None = None,
        monitor: Callable[[], Mapping[str, float]] | None = None,
        evaluations: int = 10,
        judged: bool = True,
    ) -> None:
        """Call `step(0)` to `step(steps - 1)`, with checkpoints, a progress bar and a learning curve.

        Args:
            step: Takes one optimizer step and returns the task's loss, without any regularizer.
            steps: A dry run takes one at most.
            state: All that `step` changes, by name: objects with a `state_dict`, or `torch.Generator`s. `None` is
                skipped, and the global random state is always included.
            stage: Tells apart several calls in one run.
            validate: Scores validation data, never test data; higher is better. Convergence is judged on it if it is
                given, and on the loss otherwise. It must leave the model in the mode in which it found it.
            keep_best: A module that ends with the weights that validated best.
            monitor: Gives further curves. Nothing is judged or chosen on them, so they may use test data.
            evaluations: How often `validate` and `monitor` run, besides once before the first step.
            judged: False for a stage, such as an adversarial one, whose loss is not meant to fall.
        """
        if stage in self.stages:
            raise ValueError(f"This run already has a stage {stage!r}. Give each `fit` its own `stage`.")
        if keep_best is not None and validate is None:
            raise ValueError("`keep_best` needs `validate`.")
        steps = min(steps, 1) if self.dry_run else steps
        progress = Progress()
        parts = {f"script.{name}": part for name, part in state.items() if part is not None}
        parts |= {"progress": progress, "random": GlobalRandomState(self.device)}
        path = self._checkpoints / f"{digest(stage)}.pt"

        def evaluate() -> None:
            if validate is not None:
                progress.note_validation(float(validate()), keep_best)
            if monitor is not None:
                progress.note(monitor())

        if not self._resume(path, parts, stage) and not self.dry_run:
            evaluate()
        loss_steps, evaluation_steps = evenly_spaced(steps, LOSS_POINTS), evenly_spaced(steps, evaluations)
        saved_at = time.monotonic()
        with self._bar(stage, progress.step, steps) as bar:
            while progress.step < steps:
                progress.add_loss(step(progress.step))
                if progress.step in loss_steps:
                    bar.set_postfix(loss=progress.note_loss(), refresh=False)
                if progress.step in evaluation_steps:
                    evaluate()
                if progress.step == steps or time.monotonic() - saved_at >= self.options.checkpoint_seconds:
                    self._save(path, parts)
                    saved_at = time.monotonic()
                bar.update()
        if keep_best is not None and progress.best:
            keep_best.load_state_dict(progress.best["weights"])
        self.stages[stage] = progress.summary(judged=judged)

    def cached(self, key: Any, build: Callable[[Run[S]], T], *, data: Sequence[Any] | None = None) -> T:
        """Compute once what several runs share, such as a frozen backbone or its features.

        Args:
            key: Plain values that hold every setting on which the result depends. If they are a mapping with a
                `seed`, `build` is seeded with it; otherwise with 0.
            build: Gets a run of its own, on which it may call `fit`. Returns tensors, or containers of them, which
                come back on the CPU.
            data: The data that `build` reads, where that is not all of the cell's.
        """
        fingerprints = [item.fingerprint for item in (self.data if data is None else data)]
        name = digest([self._job.context, fingerprints, plain(key)])
        folder = self.options.out / "cache" / self._job.benchmark.name / name
        folder.mkdir(parents=True, exist_ok=True)
        random_state = GlobalRandomState(self.device)
        before = random_state.state_dict()
        with FileLock(folder / "lock"):
            if not (folder / "value.pt").exists():
                builder: Run[S] = Run(self._job, folder / "checkpoints")
                builder.seed = key.get("seed", 0) if isinstance(key, Mapping) else 0
                seed_everything(builder.seed)
                started = builder._started
                save_checkpoint(folder / "value.pt", {"value": build(builder), "stages": builder.stages})
                self._started -= started - builder._started  # the time of earlier attempts
                for checkpoint in folder.glob("checkpoints/*"):
                    checkpoint.unlink()
        seed_everything(self.seed)  # restores `torch.initial_seed()` too
        random_state.load_state_dict(before)
        saved = load_checkpoint(folder / "value.pt")
        assert saved is not None
        self.stages |= {f"{stage} (shared {name[:6]})": summary for stage, summary in saved["stages"].items()}
        return saved["value"]

    def artifact(self, name: str) -> Path:
        """Where to save something that the script's `figures` will read."""
        path = artifact_path(self.options.out, self._job.id, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _save(self, path: Path, parts: Mapping[str, Any]) -> None:
        if not self.dry_run:
            states = {name: state_of(part) for name, part in parts.items()}
            save_checkpoint(path, {"seconds": self.seconds, "parts": states})

    def _resume(self, path: Path, parts: Mapping[str, Any], stage: str) -> bool:
        saved = load_checkpoint(path)
        if saved is None:
            return False
        if missing := [name.removeprefix("script.") for name in parts if name not in saved["parts"]]:
            raise ValueError(f"The checkpoint {path} lacks {', '.join(missing)}. Delete it to start that stage again.")
        for name, part in parts.items():
            restore(part, saved["parts"][name])
        self._started = time.monotonic() - saved["seconds"]
        step = parts["progress"].step
        tqdm.write(f"Resuming {self._job.label}, seed {self.seed}, {stage}, from step {step}", file=sys.stderr)
        return True

    def _bar(self, stage: str, done: int, steps: int) -> tqdm:
        return tqdm(
            desc=f"{self._job.label}, seed {self.seed}, {stage}",
            initial=done,
            total=steps,
            leave=False,
            disable=True if self.options.rank else None,
        )
