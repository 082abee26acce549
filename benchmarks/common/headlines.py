"""The README's table and picture: one line for each method, from the published results."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure

from common.augmented import cells as augmented
from common.collapse import summary as collapse
from common.collapse.cases import CASES, FEW_CLASSES
from common.collapse.cases import HELD_OUT as HELD_OUT_CASES
from common.collapse.cases import TUNING as TUNING_CASES
from common.harness import Results
from common.harness.intervals import Estimate
from common.shift import methods as shift_methods
from common.shift import scores as shift_scores
from common.shift import summary as shift
from common.suite import summary as suite
from common.suite.methods import BEST, CANDIDATES
from common.suite.tasks import HELD_OUT, SPENT, TUNED
from common.transfer import methods as transfer_methods
from common.transfer import summary as transfer
from common.transfer.scores import RECALL


@dataclass(frozen=True)
class Headline:
    """Points gained in each case. `peers` holds the other methods' gains, on the same cases."""

    method: str
    page: str
    score: str
    tuned: Sequence[float]
    held_out: Sequence[float]
    peers: Mapping[str, Sequence[float]]

    @property
    def gains(self) -> list[float]:
        return [*self.tuned, *self.held_out]


def headlines(published: Mapping[str, Results]) -> list[Headline]:
    return [
        *_new_domain(published["domain_shift"]),
        _without_labels(published["augmented_fewshot"]),
        _new_classes(published["transfer"]),
        _default(published["collapse"]),
        *_regularizers(published["regularizers"]),
    ]


def headline_table(lines: Sequence[Headline]) -> str:
    def cells(line: Headline) -> list[str]:
        estimate = Estimate.of(line.gains)
        peers = {peer: fmean(gains) for peer, gains in line.peers.items() if len(gains) == len(line.gains)}
        best = max(peers, key=peers.__getitem__)
        return [
            f"[{line.method}]({line.page})",
            f"{line.score} ({len(line.gains)})",
            "{:+.1f} [{:+.1f}, {:+.1f}]".format(estimate.mean, *estimate.interval),
            f"{fmean(line.held_out):+.1f} ({len(line.held_out)})",
            f"{best}: {peers[best]:+.1f}",
        ]

    header = ["Method", "Score (cases)", "Points gained", "Held out (cases)", "Best peer"]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *map(cells, lines)))


def draw(lines: Sequence[Headline], path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    axes = figure.subplots()
    for y, line in enumerate(lines):
        axes.barh(y, fmean(line.gains), color="tab:blue", alpha=0.35, label="Mean")
        axes.plot(line.tuned, [y - 0.15] * len(line.tuned), ".", color="0.3", label="A case that tuning saw")
        axes.plot(line.held_out, [y + 0.15] * len(line.held_out), "x", color="tab:red", label="A held-out case")
    axes.axvline(0, color="0.4", linewidth=0.8)
    axes.set_yticks(range(len(lines)), [line.method.replace("`", "") for line in lines])
    axes.set(xlabel="Points gained in short CPU runs", ylim=(len(lines) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    axes.legend(legend.values(), legend.keys(), loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)


def _new_domain(results: Results) -> Iterator[Headline]:
    for ours, name in ((shift_methods.OURS, "`adapt_head`"), (shift_methods.OURS_CHOSEN, "`adapt_head`, 20 labels")):
        gains = shift.with_rivals(results, ours)
        own = gains.pop(ours)
        tuned, held_out = (shift_scores.means(shift_scores.only(own, held_out=held)) for held in (False, True))
        peers = {method: shift_scores.means(scores) for method, scores in gains.items()}
        yield Headline(name, "docs/shift-benchmark.md", "Accuracy on a new domain", tuned, held_out, peers)


def _without_labels(results: Results) -> Headline:
    def by_set(variant: str, *roles: str) -> list[float]:
        rows = [row for row in results.rows if row.variant == variant and row.cell.endswith(roles)]
        return [gain.mean for row in rows if (gain := results.difference(row, "5-shot"))]

    roles = augmented.TUNING, augmented.HELD_OUT
    tuned, held_out = (by_set(augmented.OURS, role) for role in roles)
    peers = {control: by_set(control, *roles) for control in augmented.CONTROLS}
    page = "docs/train-encoder.md#what-to-expect"
    return Headline("`train_encoder`", page, "5-shot accuracy, over raw pixels", tuned, held_out, peers)


def _new_classes(results: Results) -> Headline:
    found, ours = transfer.gains(results), transfer_methods.OURS
    tunes = {row.cell: row.records[0]["settings"]["tunes"] for row in results.rows}
    tuned, held_out = ([g for case, g in found[ours].tuned[RECALL].items() if tunes[case] == t] for t in (True, False))
    rivals = (method for method in found if transfer_methods.METHODS[method].rival == ours)
    peers = {method: list(found[method].tuned[RECALL].values()) for method in rivals}
    return Headline("`Uniformizer`", "docs/transfer-benchmark.md", "Recall@1 on new classes", tuned, held_out, peers)


def _default(results: Results) -> Headline:
    def by_case(variant: str, cases: Container[str]) -> list[float]:
        rows = [row for row in results.rows if row.cell in cases]
        return [fmean(seeds.values()) for seeds in collapse.gains_after_few_classes(rows, "recall@1")[variant].values()]

    controls = {row.variant for row in results.rows if row.cell in CASES} - {collapse.PLAIN, collapse.DEFAULT}
    peers = {control: by_case(control, CASES) for control in controls}
    tuned, held_out = (by_case(collapse.DEFAULT, cases) for cases in (TUNING_CASES, HELD_OUT_CASES))
    score = f"Recall@1 on new classes, after training on at most {FEW_CLASSES}"
    return Headline("`UniformityRegularizer(layer)`", "docs/default-benchmark.md", score, tuned, held_out, peers)


def _regularizers(results: Results) -> Iterator[Headline]:
    found = {role: suite.gains(results, role=role) for role in (TUNED, SPENT, HELD_OUT)}
    # A method's name is followed by its weight, and by more where it is combined with another.
    alone = {name.partition(" at ")[0]: name for name in found[TUNED] if name.count(" at ") == 1 and "then" not in name}

    def by_task(method: str, *roles: str) -> list[float]:
        return [fmean(seeds.values()) for role in roles for seeds in found[role].get(alone[method], {}).values()]

    shown = {BEST: "`SampleQuantile`, U(0, 1)", "the paper's": "The paper's regularizer"}
    shown = {method: f"{name}, weight {alone[method].partition(' at ')[2]}" for method, name in shown.items()}
    peers = {method: by_task(method, *found) for method in alone if method not in {*shown, *CANDIDATES}}
    for method, name in shown.items():
        tuned, held_out = by_task(method, TUNED), by_task(method, SPENT, HELD_OUT)
        yield Headline(name, "docs/regularizer-suite.md", "Accuracy or Recall@1", tuned, held_out, peers)
