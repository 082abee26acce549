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
from common.few_labels import methods as few_methods
from common.few_labels import summary as few_labels
from common.few_labels.tasks import SHOTS
from common.harness import Results
from common.harness.intervals import Estimate
from common.harness.tables import unbroken
from common.shift import methods as shift_methods
from common.shift import scores as shift_scores
from common.shift import summary as shift
from common.suite import summary as suite
from common.suite.methods import CANDIDATES
from common.suite.tasks import HELD_OUT, SPENT, TUNED
from common.transfer import methods as transfer_methods
from common.transfer import summary as transfer
from common.transfer.scores import RECALL


@dataclass(frozen=True)
class Headline:
    """Points gained in each case. `baselines` holds the other methods' gains, on the same cases."""

    method: str
    script: str
    score: str
    tuned: Sequence[float]
    held_out: Sequence[float]
    baselines: Mapping[str, Sequence[float]]

    @property
    def gains(self) -> list[float]:
        return [*self.tuned, *self.held_out]


def headlines(published: Mapping[str, Results]) -> list[Headline]:
    return [
        _default(published["collapse"]),
        *_new_domain(published["domain_shift"]),
        _few_labels(published["few_labels"]),
        _new_classes(published["transfer"]),
        _without_labels(published["augmented_fewshot"]),
        _papers(published["regularizers"]),
    ]


def headline_table(lines: Sequence[Headline]) -> str:
    def row(line: Headline) -> str:
        others = {name: fmean(gains) for name, gains in line.baselines.items() if len(gains) == len(line.gains)}
        best = max(others, key=others.__getitem__)
        return (
            f"| [{line.method}](docs/results/{line.script}.md)<br>{line.score} | {Estimate.of(line.gains):+.1f} "
            f"| {fmean(line.held_out):+.1f} | {others[best]:+.1f}<br>{best.partition(',')[0]} |"
        )

    header = "| Method | Points gained | Held out | Best baseline |"
    return unbroken("\n".join([header, "|---|---|---|---|", *map(row, lines)]))


def draw(lines: Sequence[Headline], path: Path) -> None:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for y, line in enumerate(lines):
        axes.barh(y, fmean(line.gains), color="tab:blue", alpha=0.35, label="Mean")
        axes.plot(line.tuned, [y - 0.15] * len(line.tuned), ".", color="0.3", label="A tuning case")
        axes.plot(line.held_out, [y + 0.15] * len(line.held_out), "x", color="tab:red", label="A held-out case")
    axes.axvline(0, color="0.4", linewidth=0.8)
    axes.set_yticks(range(len(lines)), [line.method.replace("`", "") for line in lines])
    axes.set(xlabel="Points gained in short CPU runs", ylim=(len(lines) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    handles, labels = axes.get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=130)


def _new_domain(results: Results) -> Iterator[Headline]:
    for ours, name in ((shift_methods.OURS, "`adapt_head`"), (shift_methods.OURS_CHOSEN, "`adapt_head`, 20 labels")):
        gains = shift.with_rivals(results, ours)
        own = gains.pop(ours)
        tuned, held_out = (shift_scores.means(shift_scores.only(own, held_out=held)) for held in (False, True))
        baselines = {method: shift_scores.means(scores) for method, scores in gains.items()}
        yield Headline(name, "domain_shift", "New-domain accuracy", tuned, held_out, baselines)


def _few_labels(results: Results) -> Headline:
    scores = few_labels.Scores(results)
    found = {method: scores.by_case(method, SHOTS, over=few_methods.LOGISTIC) for method in scores.methods}
    own = found[few_methods.OURS]
    tuned, held_out = ([own[case] for case in own if (case in scores.held_out) == held] for held in (False, True))
    baselines = {method: list(gains.values()) for method, gains in found.items() if few_methods.OURS not in method}
    score = "With unlabelled data, over logistic regression"
    return Headline("`FewShotClassifier`", "few_labels", score, tuned, held_out, baselines)


def _without_labels(results: Results) -> Headline:
    def by_set(variant: str, *roles: str) -> list[float]:
        rows = [row for row in results.rows if row.variant == variant and row.cell.endswith(roles)]
        return [gain.mean for row in rows if (gain := results.difference(row, "5-shot"))]

    roles = augmented.TUNING, augmented.HELD_OUT
    tuned, held_out = (by_set(augmented.OURS, role) for role in roles)
    baselines = {control: by_set(control, *roles) for control in augmented.CONTROLS}
    return Headline("`train_encoder`", "augmented_fewshot", "5-shot, over raw pixels", tuned, held_out, baselines)


def _new_classes(results: Results) -> Headline:
    found, ours = transfer.gains(results), transfer_methods.OURS
    tunes = {row.cell: row.records[0]["settings"]["tunes"] for row in results.rows}
    tuned, held_out = ([g for case, g in found[ours].tuned[RECALL].items() if tunes[case] == t] for t in (True, False))
    rivals = (method for method in found if transfer_methods.METHODS[method].rival == ours)
    baselines = {method: list(found[method].tuned[RECALL].values()) for method in rivals}
    return Headline("`Uniformizer`", "transfer", "New-class Recall@1", tuned, held_out, baselines)


def _default(results: Results) -> Headline:
    def by_case(variant: str, cases: Container[str]) -> list[float]:
        rows = [row for row in results.rows if row.cell in cases]
        return [fmean(seeds.values()) for seeds in collapse.gains_after_few_classes(rows, "recall@1")[variant].values()]

    controls = {row.variant for row in results.rows if row.cell in CASES}
    controls -= {collapse.PLAIN, collapse.DEFAULT, collapse.FROZEN}
    baselines = {control: by_case(control, CASES) for control in controls}
    tuned, held_out = (by_case(collapse.DEFAULT, cases) for cases in (TUNING_CASES, HELD_OUT_CASES))
    score = f"New-class Recall@1, ≤{FEW_CLASSES} training classes"
    return Headline("`UniformityRegularizer`", "collapse", score, tuned, held_out, baselines)


def _papers(results: Results) -> Headline:
    found = {role: suite.gains(results, role=role) for role in (TUNED, SPENT, HELD_OUT)}
    # A method's name is followed by its weight, and by more where it is combined with another.
    alone = {name.partition(" at ")[0]: name for name in found[TUNED] if name.count(" at ") == 1 and "then" not in name}

    def by_task(method: str, *roles: str) -> list[float]:
        return [fmean(seeds.values()) for role in roles for seeds in found[role].get(alone[method], {}).values()]

    paper = "the paper's"
    baselines = {method: by_task(method, *found) for method in alone if method not in {paper, *CANDIDATES}}
    name, tuned, held_out = "The paper's regularizer", by_task(paper, TUNED), by_task(paper, SPENT, HELD_OUT)
    score = f"Accuracy or Recall@1, weight {alone[paper].partition(' at ')[2]}"
    return Headline(name, "regularizers", score, tuned, held_out, baselines)
