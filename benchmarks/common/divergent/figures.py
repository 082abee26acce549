"""Accuracy against the number of tasks, and the t-SNE plots of Figure 4."""

from collections.abc import Container
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.offsetbox import AnnotationBbox, OffsetImage
from torch import Tensor

from common.divergent.classes import labelled_tasks
from common.divergent.evaluation import query_logits
from common.divergent.settings import META_BATCH, WAYS, Settings
from common.harness import Results, Row
from common.harness.plots import draw_curve, drawing, plot
from common.harness.randomness import generator_from
from uniform_prior.tasks import Reptile

EXAMPLE_TASKS, SHOTS, QUERIES = 2, 5, 10
SHOWN = ("supervised", "UMTRA, low augmentation", "search")
_CAUSES = {
    "5-shot": "5-shot accuracy (%)",
    "stability": "Stability under a shift",
    "rank": "Effective rank of the features",
    "likeness": "Likeness of successive tasks",
    "rejected": "Fraction of tasks rejected",
}


def save_examples(reptile: Reptile, classes: Tensor, settings: Settings, path: Path) -> None:
    """The same test tasks for every method, with the logits of their queries."""
    tasks = labelled_tasks(classes, EXAMPLE_TASKS, SHOTS + QUERIES, generator_from("examples"))
    logits = query_logits(reptile, tasks, settings, shots=SHOTS).flatten(1, 2)
    images = (255 * tasks[:, SHOTS:].flatten(1, 2)).round().byte().movedim(2, -1)
    np.savez_compressed(path, logits=logits.numpy(), images=images.numpy())


def draw_figures(results: Results) -> None:
    for dataset in dict.fromkeys(row.stands_for for row in results.rows):
        rows = [row for row in results.rows if row.stands_for == dataset]
        rows = [row for row in rows if row.cell == rows[-1].cell]
        _draw_curves(results, rows, dataset)
        _draw_tsne(results, rows, dataset)


def plot_long_curves(results: Results) -> Path:
    """Accuracy against tasks, in a panel for each experiment that has test scores."""
    rows = [row for row in results.rows if row.curves("5-shot") and not _is_ablation(row)]
    if not (cells := list(dict.fromkeys(row.cell for row in rows))):
        return plot(results)
    with drawing(results, (7, 3.2 * len(cells)), title="Validation classes: mean and range over seeds") as figure:
        for axes, cell in zip(figure.subplots(len(cells), squeeze=False)[:, 0], cells, strict=True):
            for row in (row for row in rows if row.cell == cell):
                draw_curve(axes, *_curve(row, "5-shot"), row.variant)
            axes.set(title=cell, xlabel="Pre-training tasks", ylabel="5-shot accuracy (%)")
            axes.legend(frameon=False, fontsize=8)
    return results.figure()


def draw_causes(results: Results, *, variants: Container[str]) -> None:
    if not (rows := [row for row in results.rows if _is_ablation(row) and row.variant in variants]):
        return
    with drawing(results, (6, 12), "causes", title="Omniglot's validation classes") as figure:
        for axes, (curve, label) in zip(figure.subplots(len(_CAUSES)), _CAUSES.items(), strict=True):
            for row in (row for row in rows if row.curves(curve)):
                draw_curve(axes, *_curve(row, curve), row.variant)
            axes.set(xlabel="Pre-training tasks", ylabel=label)
        figure.axes[0].legend(frameon=False, fontsize=8)


def _is_ablation(row: Row) -> bool:
    return bool(row.records[0]["settings"]["splits"] == "validate")


def _curve(row: Row, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of tasks, and each seed's values there."""
    steps, values = np.array(list(row.curves(name).values())).transpose(2, 0, 1)
    return steps[0] * META_BATCH, values


def _draw_curves(results: Results, rows: list[Row], dataset: str) -> None:
    curves = [(row, classes) for row in rows for classes in ("validation", "test") if row.curves(classes)]
    if not curves:
        return
    title = f"{rows[0].cell}: mean and range over seeds"
    with drawing(results, (9, 4.5), f"{dataset.lower()}-curve", title=title) as figure:
        axes = figure.subplots()
        for row, classes in curves:
            draw_curve(axes, *_curve(row, classes), row.variant)
            axes.set(xlabel="Pre-training tasks", ylabel=f"5-way 5-shot accuracy on {classes} classes (%)")
        figure.legend(loc="outside right center", frameon=False)


def _draw_tsne(results: Results, rows: list[Row], dataset: str) -> None:
    paths = {row.variant: results.artifact(row.records[0], "examples.npz") for row in rows if row.variant in SHOWN}
    paths = {variant: path for variant, path in paths.items() if path.exists()}
    if not paths:
        return
    title = f"{rows[0].cell}: t-SNE of the logits of two test tasks; green is correct"
    with drawing(results, (12, 4 * EXAMPLE_TASKS), f"{dataset.lower()}-tsne", title=title) as figure:
        columns = figure.subplots(EXAMPLE_TASKS, len(paths), squeeze=False).T
        for column, (variant, path) in zip(columns, paths.items(), strict=True):
            column[0].set_title(variant)
            with np.load(path, allow_pickle=False) as examples:
                for axes, logits, images in zip(column, examples["logits"], examples["images"], strict=True):
                    _scatter_thumbnails(axes, logits, images)


def _scatter_thumbnails(axes: Axes, logits: np.ndarray, images: np.ndarray) -> None:
    from sklearn.manifold import TSNE  # slow to import, and workers never draw

    points = TSNE(perplexity=10, method="exact", max_iter=500, random_state=0).fit_transform(logits)
    correct = logits.argmax(1) == np.arange(len(logits)) % WAYS
    for point, image, right in zip(points, images, correct, strict=True):
        thumbnail = OffsetImage(image.squeeze(), zoom=20 / len(image), cmap="gray")
        border = {"edgecolor": "tab:green" if right else "tab:red", "linewidth": 1.5}
        axes.add_artist(AnnotationBbox(thumbnail, point, pad=0.05, bboxprops=border))
    axes.scatter(points[:, 0], points[:, 1], s=0)
    axes.margins(0.08)
    axes.set(xticks=[], yticks=[])
