"""Train a small network on MNIST, and test it on digits that it has never seen, and on digits from another source.

Both sets come with packages, so nothing is downloaded. Every method has its default settings.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from joblib import Parallel, delayed
from matplotlib.figure import Figure
from sklearn.metrics import confusion_matrix
from torch import Tensor
from torch.nn.functional import normalize
from tqdm import tqdm

from common.demo_digits import PLAIN, REGULARIZED, TRAININGS, Digits, load, train
from common.harness.intervals import Estimate
from common.harness.tables import table
from uniform_prior import Uniformizer, adapt_head

UNIFORMIZED, ADAPTED = "uniformized", "adapted"
CLASS_SHARES: dict[str, Literal["source"] | None] = {ADAPTED: None, "adapted, class mix known": "source"}
SEEN, UNSEEN, SHIFTED = TESTS = ("Held-out MNIST", "Unseen digits 5 to 9", "Digits from another source")


@dataclass(frozen=True)
class Answers:
    labels: Tensor
    given: Tensor

    @property
    def percent_right(self) -> float:
        return 100 * (self.given == self.labels).float().mean().item()


Found = dict[tuple[str, str], Answers]  # by method and test


def on_unseen_digits(training: str, source: Digits, seed: int, steps: int) -> Found:
    """A network learns 0 to 4. Each image of 5 to 9 then answers with the class of its nearest neighbour."""
    seen, unseen = source[source.labels < 5], source[source.labels >= 5]
    encoder = train(training, seen, seed, max(steps // 2, 1))[0]  # half the images, and as many epochs
    features = {training: encoder(unseen.images)}
    if training == PLAIN:
        features[UNIFORMIZED] = Uniformizer().fit(encoder(seen.images))(features[PLAIN])
    nearest = {
        name: (normalize(rows) @ normalize(rows).T).fill_diagonal_(-2).argmax(1) for name, rows in features.items()
    }
    return {(name, UNSEEN): Answers(unseen.labels, unseen.labels[rows]) for name, rows in nearest.items()}


def on_another_source(training: str, source: Digits, tests: dict[str, Digits], seed: int, steps: int) -> Found:
    encoder, head = train(training, source, seed, steps)
    found = {}
    for test, digits in tests.items():
        features = encoder(digits.images)
        found[training, test] = Answers(digits.labels, head(features).argmax(1))
        for method, shares in CLASS_SHARES.items() if training == PLAIN else ():
            adapted = adapt_head(head, encoder(source.images), features, class_shares=shares)
            found[method, test] = Answers(digits.labels, adapted.predict(features))
    return found


def print_table(found: dict[tuple[str, str], list[Answers]]) -> None:
    scores = {key: np.array([answers.percent_right for answers in seeds]) for key, seeds in found.items()}

    def cell(method: str, test: str) -> str:
        if (method, test) not in scores:
            return ""
        gain = Estimate.of((scores[method, test] - scores[PLAIN, test]).tolist())
        difference = "" if method == PLAIN else f" ({gain:+.1f})"
        return f"{scores[method, test].mean():.1f}{difference}"

    print("\nAccuracy in percent, and Recall@1 for the unseen digits (gain over plain [95% interval]):\n")
    methods = (*TRAININGS, UNIFORMIZED, *CLASS_SHARES)
    print(table(["Model", *TESTS], [[method, *(cell(method, test) for test in TESTS)] for method in methods]))


def draw(found: dict[tuple[str, str], list[Answers]], path: Path) -> None:
    figure = Figure(figsize=(14, 7.5), layout="constrained")
    rows = {
        UNSEEN: ((*TRAININGS, UNIFORMIZED), "nearest neighbour's digit"),
        SHIFTED: ((PLAIN, REGULARIZED, *CLASS_SHARES), "predicted digit"),
    }
    for panels, (test, (methods, answer)) in zip(figure.subplots(2, 4), rows.items(), strict=True):
        for axes, method in zip(panels, methods, strict=True):
            seeds = found[method, test]
            pooled = Answers(torch.cat([each.labels for each in seeds]), torch.cat([each.given for each in seeds]))
            shares = 100 * confusion_matrix(pooled.labels, pooled.given, normalize="true")
            np.fill_diagonal(shares, np.nan)
            image = axes.imshow(shares, cmap="Reds", vmin=0, vmax=12 if test == UNSEEN else 30)
            digits = pooled.labels.unique().tolist()
            axes.set_xticks(range(len(digits)), digits)
            axes.set_yticks(range(len(digits)), digits)
            axes.set(title=f"{method}: {pooled.percent_right:.1f}% right", xlabel=answer)
        panels[0].set_ylabel(f"{test}\n\ntrue digit")
        figure.colorbar(image, ax=panels, label="% of the true digit's images", extend="max")
    figure.suptitle("The mistakes of each model, over all seeds. Paler is better.")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help="training steps a run (default: %(default)s)")
    parser.add_argument("--seeds", type=int, default=5, help="paired seeds (default: %(default)s)")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the picture's folder (default: %(default)s)")
    options = parser.parse_args()
    if options.steps < 1 or options.seeds < 2:
        parser.error("--steps must be at least 1, and an interval needs --seeds of at least 2")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder that can be written: {error}")

    source, held_out, shifted = load()
    print(f"Training on {len(source.labels):,} MNIST images: {options.steps:,} steps, {options.seeds} paired seeds.")
    pairs = [(training, seed) for seed in range(options.seeds) for training in TRAININGS]
    tests = {SEEN: held_out, SHIFTED: shifted}
    runs = [delayed(on_another_source)(training, source, tests, seed, options.steps) for training, seed in pairs]
    runs += [delayed(on_unseen_digits)(training, source, seed, options.steps) for training, seed in pairs]
    found: dict[tuple[str, str], list[Answers]] = {}
    for result in tqdm(Parallel(n_jobs=2, return_as="generator")(runs), total=len(runs), unit="run", disable=None):
        for key, answers in result.items():
            found.setdefault(key, []).append(answers)
    print_table(found)
    draw(found, options.out / "demo.png")
    print(f"\nThe mistakes of each model: {options.out / 'demo.png'}")


if __name__ == "__main__":
    main()
