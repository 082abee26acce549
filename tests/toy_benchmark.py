"""A benchmark small enough for the harness's tests."""

import os
import random
import signal
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from common.harness import Batches, Benchmark, Cell, Claim, main


@dataclass(frozen=True)
class Settings:
    steps: int
    lr: float = 0.05
    decay: float = 0.0


def cells(options):
    data = SimpleNamespace(label="a line", fingerprint=options.fingerprint)
    for name, lr in {"slow": 0.02, "fast": 0.05}.items():
        variants = {"plain": {}, "decay": {"decay": options.decay}}
        yield Cell(name=name, data=[data], settings=Settings(options.steps, lr), variants=variants)


def meet(folder, processes):
    """Wait until several processes have each taken a run, however slowly they start."""
    (folder / f"{os.getpid()}.here").touch()
    while len(list(folder.glob("*.here"))) < processes:
        time.sleep(0.05)


def run(run):
    meet(run.options.out, run.options.meet)
    kill_at = os.environ.get("TOY_KILL_AT") if run.options.rank == int(os.environ.get("TOY_KILL_RANK", 0)) else None
    x = torch.randn(64, 4).to(run.device)
    y = x.sum(1, keepdim=True)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1)).to(run.device)
    optimizer = torch.optim.Adam(model.parameters(), run.settings.lr, weight_decay=run.settings.decay)
    batches = Batches(len(x), 16, seed=run.seed, device=run.device)
    generator = torch.Generator().manual_seed(run.seed)

    def step(index):
        if kill_at == f"{run.seed} {len(run.stages)} {index}":
            os.kill(os.getpid(), signal.SIGKILL)
        noise = random.random() + np.random.rand() + torch.rand((), generator=generator).item()
        loss = (model(x[batches[index]]) - y[batches[index]] + 0.01 * noise).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    def error():
        return (model(x) - y).square().mean().item()

    state = {"model": model, "optimizer": optimizer, "generator": generator, "absent": None}
    run.fit(step, steps=run.settings.steps, state=state, stage="first")
    run.fit(step, steps=run.settings.steps, state=state, stage="second", validate=lambda: -error(), keep_best=model)
    return {"error": error(), "process": os.getpid()}


def add_arguments(parser):
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--decay", type=float, default=0.5)
    parser.add_argument("--fingerprint", default="abc")
    parser.add_argument("--meet", type=int, default=1)


BENCHMARK = Benchmark(
    name="toy_benchmark",
    title="Weight decay on a line",
    cells=cells,
    run=run,
    metrics={"error": "Squared error"},
    paper={("fast", "plain"): 0.25, ("fast", "decay"): 0.5},
    claims=[Claim("Table 1", cell, "decay", "plain", question="Does decay matter?") for cell in ("fast", "absent")],
    add_arguments=add_arguments,
)

if __name__ == "__main__":
    main(BENCHMARK)
