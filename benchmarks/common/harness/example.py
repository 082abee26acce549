"""A small benchmark to start from. Copy it to benchmarks/linear_mnist.py, and run it there."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from common import data
from common.harness import Batches, Benchmark, Cell, Options, Run, main


@dataclass(frozen=True)
class Settings:  # everything that changes a result
    steps: int
    weight_decay: float = 0.0


def cells(options: Options) -> Iterator[Cell]:
    yield Cell(
        name="MNIST",
        data=[data.load("mnist", options.data)],
        settings=Settings(steps={"smoke": 20, "cpu": 2000, "paper": 20_000}[options.scale]),
        variants={"none": {}, "decay": {"weight_decay": 1e-3}},  # the first is the baseline
    )


def run(run: Run[Settings]) -> dict[str, float]:
    train, test = run.data[0]["train"], run.data[0]["test"]
    images, labels = train.images.to(run.device).flatten(1), train.labels.to(run.device)
    batches = Batches(len(train), 64, seed=run.seed, device=run.device)
    model = torch.nn.Linear(784, 10).to(run.device)
    optimizer = torch.optim.Adam(model.parameters(), weight_decay=run.settings.weight_decay)

    def step(index: int) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(model(images[batches[index]] / 255), labels[batches[index]])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    # To resume exactly, `step` may change only what `state` lists and the global random generators.
    run.fit(step, steps=run.settings.steps, state={"model": model, "optimizer": optimizer})
    predicted = model(test.images.to(run.device).flatten(1) / 255).argmax(1).cpu()
    return {"accuracy": 100 * (predicted == test.labels).float().mean().item()}


BENCHMARK = Benchmark(
    name="linear_mnist", title="Weight decay on MNIST", cells=cells, run=run, metrics={"accuracy": "Accuracy (%)"}
)

if __name__ == "__main__":
    main(BENCHMARK)
