"""How well can frozen features be classified from 1 to 16 labels per class? The FewShotClassifier and its baselines."""

from functools import partial
from statistics import fmean

import torch

from common.few_labels import summary
from common.few_labels.cells import Settings, cells, rows_and_labels
from common.few_labels.choosing import CHOOSERS, CHOSEN, RANDOM, scores_by_budget
from common.few_labels.methods import METHODS, OURS, OURS_ALONE
from common.few_labels.scores import ACCURACY, key, scores
from common.few_labels.tasks import AWKWARD, draw_tasks
from common.harness import Benchmark, Run, main
from common.transfer.cells import add_arguments


def run(run: Run[Settings]) -> dict[str, float]:
    rows, labels = rows_and_labels(run)
    tasks = draw_tasks(labels, run.seed)
    if run.settings.method in CHOOSERS:
        metrics = scores_by_budget(run.settings.method, rows, labels, tasks[1])
        return {ACCURACY: fmean(metrics.values()), **metrics}
    method, metrics, best, done = METHODS[run.settings.method], {}, [], {}
    for name, task in tasks.items():
        if name in AWKWARD and not method.on_awkward_tasks:
            continue
        unlabelled = task.unlabelled if method.takes_unlabelled else task.unlabelled[:0]
        if (seen := (tuple(task.labelled.tolist()), tuple(unlabelled.tolist()))) not in done:
            truth = torch.searchsorted(labels[task.labelled].unique(), labels[task.scored])
            found = method.logits(rows[task.labelled], labels[task.labelled], rows[unlabelled], rows[task.scored])
            done[seen] = {setting: scores(logits, truth) for setting, logits in found}
        for setting, each in done[seen].items():
            kept = each if run.settings.method in (OURS, OURS_ALONE) else {ACCURACY: each[ACCURACY]}
            metrics |= {key(score, name, setting): value for score, value in kept.items()}
        best += [max(each[ACCURACY] for each in done[seen].values())] * (name not in AWKWARD)
    return {ACCURACY: fmean(best), **metrics}


BENCHMARK = Benchmark(
    name="few_labels",
    title="Classifying frozen features from a few labels",
    cells=partial(
        cells,
        variants={method: {"method": method} for method in (*METHODS, *CHOOSERS)},
        baselines={CHOSEN: RANDOM, RANDOM: RANDOM},
    ),
    run=run,
    metrics={ACCURACY: "Mean accuracy over the numbers of labels, at each task's best setting (%)"},
    seeds={"smoke": 1, "cpu": 1, "paper": 10},
    add_arguments=add_arguments,
    captions={"": "Bar charts of each method's mean gain over logistic regression, with a dot for every case"},
    tables=summary.tables,
    plot=summary.plot,
    summary=summary.summary,
)

if __name__ == "__main__":
    main(BENCHMARK)
