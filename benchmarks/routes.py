"""From folders of images to a classifier: a frozen backbone, that backbone after `train_encoder`, or a new encoder."""

from dataclasses import asdict

import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import normalize

from common.data import class_members
from common.harness import Benchmark, Results, Run, main
from common.harness.summary import mean_change
from common.harness.tables import wide_table
from common.routes.cells import FROZEN, SCRATCH, TUNED, Settings, cells
from common.routes.features import features_of
from uniform_prior import FewShotClassifier

SHOTS = (5, 1)
CLASSIFIERS = {"FewShotClassifier": "", "logistic regression": ", logistic"}  # and the endings of their metrics


def run(run: Run[Settings]) -> dict[str, float]:
    found = run.cached(asdict(run.settings) | {"seed": run.seed % run.settings.encoders}, features_of)
    (pool, labels), (scored, truth) = found["pool"], found["scored"]
    generator = torch.Generator().manual_seed(run.seed)  # so every route gets the same labelled images
    members = [rows[torch.randperm(len(rows), generator=generator)] for rows in class_members(labels)]
    metrics = {"seconds": found["seconds"]}
    for shots in SHOTS:
        known, others = torch.cat([rows[:shots] for rows in members]), torch.cat([rows[shots:] for rows in members])
        ours = FewShotClassifier().fit(pool[known], labels[known], unlabelled=pool[others])
        plain = LogisticRegression(C=30, max_iter=1000).fit(normalize(pool[known]), labels[known])
        predictions = ours.predict(scored), torch.from_numpy(plain.predict(normalize(scored)))
        for ending, predicted in zip(CLASSIFIERS.values(), predictions, strict=True):
            metrics[f"{shots}-shot{ending}"] = 100 * float((predicted == truth).double().mean())
    return metrics


def tables(results: Results) -> list[str]:
    parts = []
    for name, ending in CLASSIFIERS.items():
        scores = {f"{shots}-shot{ending}": f"{shots}-shot accuracy (%)" for shots in SHOTS}
        columns = scores | ({} if ending else {"seconds": "Training and embedding (s)"})
        parts += [f"### With {name}", wide_table(results, results.rows, columns, compared=list(scores))]
    return parts


BENCHMARK = Benchmark(
    name="routes",
    title="Three routes from a folder to a classifier",
    cells=cells,
    run=run,
    metrics={"5-shot": "Accuracy with 5 labels per class (%)", "1-shot": "Accuracy with 1 label per class (%)"},
    seeds={"smoke": 1, "cpu": 10, "paper": 20},
    phrases={
        FROZEN: "the frozen backbone",
        TUNED: "tuning the backbone with train_encoder",
        SCRATCH: "an encoder trained from scratch",
    },
    tables=tables,
    summary=lambda results: mean_change(results, [TUNED, SCRATCH]),
)

if __name__ == "__main__":
    main(BENCHMARK)
