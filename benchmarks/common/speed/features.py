"""The calls that work on a trained model's features, each beside what a user would otherwise take."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.decomposition import PCA
from threadpoolctl import threadpool_limits
from torch import Tensor, nn

import uniform_prior
from common.data import DataMissing
from common.data.download import is_offline
from common.frozen.models import MINILM
from common.shift.network_baselines import ShotSettings, train_shot
from common.speed.timing import OURS, Bench, Row, Work
from uniform_prior import Uniformizer, adapt_head, evaluation

_WORDS = ["the", "card", "that", "you", "sent", "me", "last", "week", "has", "not", "arrived", "so", "what", "now"]


def embed(bench: Bench) -> Iterator[Row]:
    from sentence_transformers import SentenceTransformer, __version__  # slow to import, and only needed here

    try:
        model = SentenceTransformer(MINILM, device=bench.device.type, local_files_only=is_offline())
    except OSError as error:
        raise DataMissing(f"Cannot get {MINILM} from the Hugging Face Hub ({error}).") from error
    lengths = torch.empty(4 if bench.smoke else 1000).log_normal_(2.5, 1).ceil().clamp(max=250).long().tolist()
    texts = [" ".join(_WORDS[word] for word in torch.randint(len(_WORDS), (length,))) for length in lengths]
    works: dict[str, Work] = {
        OURS: partial(uniform_prior.embed, model, texts),
        "encode": partial(model.encode, texts, convert_to_tensor=True, show_progress_bar=False),
    }
    row = bench.time(f"embed, MiniLM, {len(texts):,} texts of {min(lengths)} to {max(lengths)} words", works)
    row.note = f"`encode` is that of sentence-transformers {__version__}."
    yield row


def retrieval(bench: Bench) -> Iterator[Row]:
    count = 20 if bench.smoke else 6000  # ten times this is Stanford Online Products' test set
    features = torch.randn(10 * count, 128, device=bench.device)
    labels = torch.arange(10 * count, device=bench.device) // 5
    base, grown = (partial(evaluation.retrieval, features[:size], labels[:size], k=1) for size in (count, 10 * count))
    title = f"Recall@1, width 128, growth from {count:,} images"
    yield bench.growth(title, base, {"10× the images": grown}, rounds=1)


def uniformizer(bench: Bench) -> Iterator[Row]:
    count, width = (500, 8) if bench.smoke else (200_000, 384)
    features = _correlated(count, width).to(bench.device)
    fit = Uniformizer().fit
    works = {
        OURS: partial(fit, features),
        "ours, a tenth of the rows": partial(fit, features[: count // 10]),
        "scikit-learn's PCA": partial(PCA(whiten=True).fit, features.cpu().numpy()),
    }
    with threadpool_limits(1):
        row = bench.time(f"Fitting a Uniformizer, {count:,}×{width}", works)
    row.note = "scikit-learn runs on one CPU core." * bench.cuda
    yield row

    matrix = torch.randn(width, width, device=bench.device)
    for rows in (features[: count // 10], features):  # the larger output gets fresh pages, which slows both alike
        works = {OURS: partial(fit(features), rows), "a matrix product": partial(torch.mm, rows, matrix)}
        yield bench.time(f"Applying a Uniformizer, {len(rows):,}×{width}", works)
    if not bench.cuda:  # these sources are in the CPU's memory or on disk
        yield _fitting_many_rows(bench, *((2000, 8) if bench.smoke else (1_000_000, 768)))


def _fitting_many_rows(bench: Bench, count: int, width: int) -> Row:
    features = _correlated(count, width)
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "features.npy"), features.numpy())
        mapped = np.load(Path(folder, "features.npy"), mmap_mode="r")
        works = {
            "a tensor": lambda: Uniformizer().fit(features),
            "a memory-mapped array": lambda: Uniformizer().fit(mapped),
            "a stream of batches": lambda: Uniformizer().fit(batch.clone() for batch in features.split(1024)),
        }
        return bench.time(f"Fitting a Uniformizer, {count:,}×{width}", works, rounds=1, memory=True)


def _correlated(count: int, width: int) -> Tensor:
    """Like a ResNet's features: correlated, and never negative."""
    return (torch.randn(count, width // 4) @ torch.randn(width // 4, width)).relu_()


def _shifted(bench: Bench, count: int, width: int, classes: int) -> tuple[nn.Linear, Tensor, Tensor]:
    """A head that finds the nearest mean, Gaussian classes after a ReLU, and a target that has moved."""
    centres = (0.5 * torch.randn(classes, width)).repeat(count // classes, 1)
    moves = (0, 0.5 * torch.randn(width))
    source, target = ((centres + torch.randn(count, width) + move).relu_().to(bench.device) for move in moves)
    means = source.view(-1, classes, width).mean(0)
    head = nn.Linear(width, classes, device=bench.device).requires_grad_(False)
    head.load_state_dict({"weight": means, "bias": -means.square().sum(1) / 2})
    return head, source, target


def _adapt(head: nn.Linear, source: Tensor, target: Tensor, labels: dict[int, int] | None = None) -> None:
    report = adapt_head(head, source, target, labels=labels).report
    if report.action != "adapted":
        raise ValueError(f"The timing needs a head that is adapted. {report}")


def many_classes(bench: Bench) -> Iterator[Row]:
    count, width, classes = (1000, 32, 4) if bench.smoke else (32_000, 512, 1000)
    head, source, target = _shifted(bench, count, width, classes)
    works: dict[str, Work] = {
        OURS: partial(_adapt, head, source, target),
        "ours, with 20 labels": partial(_adapt, head, source, target, {row: row % classes for row in range(20)}),
        "the old head": partial(head, target),
    }
    yield bench.time(f"adapt_head, {count:,}×{width}, {classes:,} classes", works, rounds=1, memory=True)


def adaptation(bench: Bench) -> Iterator[Row]:
    count, width, classes = (1000, 32, 4) if bench.smoke else (100_000, 512, 100)
    head, source, target = _shifted(bench, count, width, classes)

    def ours(size: int = count) -> None:
        _adapt(head, source[:size], target[:size])

    settings = ShotSettings(epochs=1) if bench.smoke else ShotSettings()
    shot = partial(train_shot, nn.Identity(), head, source, target, settings, seed=0)
    works: dict[str, Work] = {OURS: ours, "SHOT's loop": shot}
    size = f"{count:,}×{width} in each domain, {classes} classes"
    yield bench.time(f"adapt_head, {size}", works, rounds=1)
    yield bench.growth(f"adapt_head, growth to {size}", partial(ours, count // 10), {"10× the rows": ours})
