"""Every method by its name, and a run: one method on all pairs and mixes of a cell."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from torch import Tensor, nn

import uniform_prior
from common import digits
from common.harness import Run
from common.shift import feature_peers, network_peers
from common.shift.cases import MIXES, draw
from common.shift.domains import targets_of, tuning_domains
from common.shift.settings import FINE_TUNED, FROZEN, PACS, Settings
from common.shift.task import Method, Source, Task

NONE, UNKNOWN_SHARES, SOURCE_SHARES = "none", "adapt_head", 'adapt_head, "source"'
ADAPTED, FRESH = PARTS = ("adapted", "fresh")
_NEED_NORMS = ("AdaBN", "TENT")


def _ours(head: nn.Linear, source: Tensor, adapted: Tensor, fresh: Tensor, *, shares: Any) -> Sequence[Tensor]:
    new_head = uniform_prior.adapt_head(head, source, adapted, class_shares=shares)
    return new_head(adapted), new_head(fresh)


def _on_features(method: Callable[..., Sequence[Tensor]]) -> Method:
    return lambda task: method(task.source.head, *task.features())


METHODS: dict[str, Method] = {
    NONE: _on_features(feature_peers.unchanged),
    UNKNOWN_SHARES: _on_features(partial(_ours, shares=None)),
    SOURCE_SHARES: _on_features(partial(_ours, shares="source")),
    "centring": _on_features(feature_peers.centring),
    "T3A": _on_features(feature_peers.t3a),
    "LAME": _on_features(feature_peers.lame),
    "LAME, RBF": _on_features(partial(feature_peers.lame, rbf=True)),
    "CORAL": _on_features(feature_peers.coral),
    "AdaBN": network_peers.adabn,
    "TENT": network_peers.tent,
    "SHOT": network_peers.shot,
    "ADDA": network_peers.adda,
}


def variants(settings: Settings, *, full: bool) -> dict[str, dict[str, Any]]:
    """Unless `full`, the methods that run a ResNet get 4 of PACS's 12 pairs a seed. LeNet has no batch norm."""
    if settings.features not in (FROZEN, FINE_TUNED):
        return {name: {"method": name} for name in (NONE, UNKNOWN_SHARES, SOURCE_SHARES)}
    costly = _run_the_network(settings)
    return {
        name: {"method": name, "all_pairs": full or settings.family != PACS or name not in costly}
        for name in METHODS
        if settings.backbone != digits.LENET or name not in _NEED_NORMS
    }


def _run_the_network(settings: Settings) -> tuple[str, ...]:
    return _NEED_NORMS if settings.features == FROZEN else (*_NEED_NORMS, "SHOT", "ADDA")


def run(run: Run[Settings]) -> dict[str, float]:
    """The accuracy of each `source→target/mix/part`, their mean, and the mean seconds of one adaptation."""
    settings, scores, seconds = run.settings, {}, []
    clock = time.process_time if run.device.type == "cpu" else time.perf_counter
    domains = tuning_domains(settings.family, *run.data)
    for source in (Source(run, domain, domains) for domain in domains if domain.training):
        if settings.method in _run_the_network(settings):
            _ = source.network  # built before the clock starts
        for target in targets_of(source.domain, domains, all_pairs=settings.all_pairs, seed=run.seed):
            pair, first = f"{source.domain.name}→{target.name}", target.training * (target is source.domain)
            for mix in MIXES:
                task = Task(source, target, draw(target.labels, mix, seed=run.seed, pair=pair, first=first))
                started = clock()
                predictions = [logits.argmax(1).cpu() for logits in METHODS[settings.method](task)]
                seconds.append(clock() - started)
                for part, predicted, labels in zip(PARTS, predictions, task.parts(target.labels), strict=True):
                    scores[f"{pair}/{mix}/{part}"] = round(100 * int((predicted == labels).sum()) / len(labels), 2)
    if settings.method != NONE:
        run.stages.clear()  # the source models' learning curves are stored once, with the baseline
    return {"accuracy": fmean(scores.values()), "seconds": round(fmean(seconds), 4), **scores}
