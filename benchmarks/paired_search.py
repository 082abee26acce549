"""Two small encoders learn to match the halves of an image or a question. What improves the search between them?"""

import argparse
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mean

import torch
from sklearn.feature_extraction.text import CountVectorizer
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from common import data
from common.frozen.sets import banking77
from uniform_prior import Uniformizer
from uniform_prior.evaluation import mean_interval, retrieval

TRAINING, NEW, SCORED = 4000, 2000, 1000  # pairs
STEPS, BATCH, TEMPERATURE = 300, 128, 0.03


def halves(name: str, root: Path | None) -> list[Tensor]:
    if name == "banking77":
        texts = [text.split() for text in banking77(root).texts]
        parts = [" ".join(part) for words in texts for part in (words[: len(words) // 2], words[len(words) // 2 :])]
        counts = torch.tensor(CountVectorizer(max_features=500).fit_transform(parts).toarray()).float()
        return [counts[0::2], counts[1::2]]
    return [half.flatten(1) / 255 for half in data.load(name, root)["train"].sample(10_000).images.chunk(2, dim=2)]


def recalls(sides: list[Tensor], seed: int) -> dict[str, float]:
    torch.manual_seed(seed)
    order = torch.randperm(len(sides[0]))[: TRAINING + NEW + SCORED]
    towers = {side[order]: nn.Sequential(nn.LazyLinear(128), nn.ReLU(), nn.Linear(128, 64)) for side in sides}
    optimizer = torch.optim.Adam(nn.ModuleList(towers.values()).parameters())
    for _ in range(STEPS):
        rows, matches = torch.randperm(TRAINING)[:BATCH], torch.arange(BATCH)
        first, second = (normalize(tower(side[rows])) for side, tower in towers.items())
        logits = first @ second.T / TEMPERATURE
        optimizer.zero_grad()
        (cross_entropy(logits, matches) + cross_entropy(logits.T, matches)).backward()
        optimizer.step()

    features = torch.stack([tower(side).detach() for side, tower in towers.items()])
    seen, new, (queries, gallery) = features.split([TRAINING, NEW, SCORED], 1)
    maps: dict[str, Sequence[Callable[[Tensor], Tensor]]] = {
        "plain": 2 * [normalize],
        "fit on the gallery": 2 * [Uniformizer().fit(gallery)],
        "200 new pairs": Uniformizer.for_pairs(*new[:, :200]),
        f"{NEW} new pairs": Uniformizer.for_pairs(*new),
        "the training pairs": Uniformizer.for_pairs(*seen),
    }
    ids = range(SCORED)
    return {
        name: 100 * retrieval(left(queries), ids, gallery=right(gallery), gallery_labels=ids, k=1)["recall@1"]
        for name, (left, right) in maps.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("UNIFORM_PRIOR_DATA"), help="the datasets' folder")
    parser.add_argument("--sets", nargs="+", default=["mnist", "cifar10", "banking77"], help="the cases to run")
    parser.add_argument("--seeds", type=int, default=8, help="the runs of each case")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "No map clearly improved")  # it shows as a gain of zero
    for name in options.sets:
        sides = halves(name, options.data)
        runs = [recalls(sides, seed) for seed in range(options.seeds)]
        print(f"{name}: Recall@1 {mean(run['plain'] for run in runs):.1f}")
        for method in list(runs[0])[1:]:
            gains = [run[method] - run["plain"] for run in runs]
            low, high = mean_interval(gains)
            print(f"  {method:20}{mean(gains):+.1f} [{low:+.1f}, {high:+.1f}], worst seed {min(gains):+.1f}")


if __name__ == "__main__":
    main()
