"""Does a step after training make frozen features better on new classes? The Uniformizer beside the baselines."""

from functools import partial

from torch import Tensor
from torch.nn.functional import normalize

from common.harness import Benchmark, Run, main
from common.transfer import features, summary
from common.transfer.ablations import UNCHANGED
from common.transfer.cases import OUR_ENCODER
from common.transfer.cells import Settings, add_arguments, cells
from common.transfer.methods import METHODS, NOTHING, OURS
from common.transfer.scores import ONE_SHOT, RECALL, key, scores, search_scores, spread


def frozen_features(run: Run[Settings], *, tuning: bool) -> Tensor:
    settings, inputs = run.settings, run.data[0]
    if settings.model == OUR_ENCODER:
        name, fitted = [settings.model, settings.steps, tuning], inputs.in_first_half ^ tuning
        return run.cached(name, lambda _: features.own_features(inputs, fitted, settings.steps, run.device))
    return run.cached(
        [settings.model, settings.size],
        lambda _: features.pretrained_features(run.data[1], inputs, settings.size, run.device),
    )


def scores_by_setting(run: Run[Settings], *, tuning: bool) -> tuple[dict[str, dict[str, float]], Tensor]:
    """Also returns the scored rows under the last setting."""
    rows, labels, method = frozen_features(run, tuning=tuning), run.data[0].labels, METHODS[run.settings.method]
    fitted, scored = run.data[0].fitted_and_scored(tuning=tuning, among_fitted=method.among_fitted)
    score = search_scores if method.among_fitted else partial(scores, tasks=run.settings.tasks, seed=run.seed)
    found = {}
    for setting, output in method.outputs(rows[fitted], labels[fitted], rows[scored]):
        found[setting] = score(normalize(output), labels[scored])
    return found, normalize(output)


def by_name(found: dict[str, dict[str, float]], *, tuning: bool) -> dict[str, float]:
    return {key(score, at, tuning=tuning): value for at, both in found.items() for score, value in both.items()}


def run(run: Run[Settings]) -> dict[str, float]:
    if METHODS[run.settings.method].ablates:
        found = scores_by_setting(run, tuning=True)[0]
        return found[UNCHANGED] | by_name(found, tuning=True)
    found, output = scores_by_setting(run, tuning=False)
    metrics = dict(max(found.values(), key=lambda both: sum(both.values())))
    if len(found) > 1:
        metrics |= by_name(found, tuning=False)
        if run.settings.tunes:
            metrics |= by_name(scores_by_setting(run, tuning=True)[0], tuning=True)
    if run.settings.method in (NOTHING, OURS):
        metrics |= spread(output)
    return metrics


BENCHMARK = Benchmark(
    name="transfer",
    title="Frozen features on new classes",
    cells=cells,
    run=run,
    metrics={RECALL: "Recall@1 at the best setting (%)", ONE_SHOT: "5-way 1-shot at the best setting (%)"},
    seeds={"smoke": 1, "cpu": 1, "paper": 1},  # the features are fixed, so intervals are over the cases
    add_arguments=add_arguments,
    captions={"": "Bar charts of each method's mean gain in Recall@1 and 1-shot accuracy, with a dot for every case"},
    tables=summary.tables,
    plot=summary.plot,
    summary=summary.summary,
)

if __name__ == "__main__":
    main(BENCHMARK)
