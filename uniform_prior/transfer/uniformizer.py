"""Spreading a trained model's features over the unit sphere, so that distances serve new classes better."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from uniform_prior._support.argument_types import Features, LabelList
from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.checks import is_count, require
from uniform_prior._support.distributed import on_first_rank, world_size
from uniform_prior._support.randomness import generator_from, permutation
from uniform_prior.features.columns import column_keys
from uniform_prior.features.rows import as_rows, precise, require_finite, unit_length
from uniform_prior.transfer.fitted import FittedModule
from uniform_prior.transfer.neighbours import distinct_rows
from uniform_prior.transfer.pairs import fit_pair_maps
from uniform_prior.transfer.sample import Sample, draw_sample
from uniform_prior.transfer.spreading import compressed, spread, spread_on_cpu
from uniform_prior.transfer.whitening import dimensions_of, fit_whitening

SAMPLE_SIZE = 8192
MAX_WIDTH = 16_384  # the matrix then takes 1 GiB
MAX_PAIRED_WIDTH = 4096  # cross-validation decomposes two dozen square matrices
MIN_ROWS = 10
_LONG_TAIL, _COMPRESSION = 0.5, 2.0  # the columns' mean skewness, and the compression of an entry of average size
_COLLAPSED = 10  # dimensions. In fewer, a long tail is a class, which a root would draw towards the others


class Uniformizer(FittedModule):
    """Transforms a trained model's embeddings so that they work better for search and for new classes.

    It is a regularized whitening, which shrinks the directions in which similar samples differ. It needs no labels and
    has no trainable parameters. Once fitted, it maps each embedding to one of unit length, independently of the rest of
    its batch, and gradients pass through it.

    `fit` is for finding samples of the same kind and class. If queries differ in kind from the gallery, as in
    image-text search, use `for_pairs`.

    An embedding that contains NaN raises an error on a CPU without gradients. Elsewhere it comes back as NaN, which
    avoids waiting for a GPU and lets a `GradScaler` skip the step.

    Args:
        width: The width of the output, if you want it narrower than the input. To search only among the classes whose
            labels you give to `fit`, use one less than their number.

    Examples:
        >>> import torch
        >>> from uniform_prior import Uniformizer
        >>> from uniform_prior.evaluation import retrieval
        >>> labels = torch.arange(500) % 50
        >>> features = torch.randn(50, 32)[labels] + 0.3 * torch.randn(500, 32)
        >>> features[:, :4] += 10 * torch.randn(500, 4)  # a few noisy directions drown the classes
        >>> uniform = Uniformizer().fit(features)
        >>> retrieval(uniform(features), labels)["recall@1"] > retrieval(features, labels)["recall@1"] + 0.1
        True
    """

    FORMAT_VERSION = 1
    SHAPES: ClassVar = {"compression": (), "centre": ("width",), "matrix": ("width", "output")}
    compression: Tensor
    centre: Tensor
    matrix: Tensor

    def __init__(self, *, width: int | None = None) -> None:
        super().__init__()
        require(width is None or is_count(width), "width", width, "a positive integer, or None to keep the features'")
        self.width = width

    @property
    def in_features(self) -> int:
        """The width of the input, or 0 before fitting."""
        return self.matrix.shape[0]

    @property
    def out_features(self) -> int:
        """The width of the output, or 0 before fitting."""
        return self.matrix.shape[1]

    def fit(
        self,
        features: Features | Iterable[Features | tuple[Features, LabelList]],
        labels: LabelList | None = None,
        *,
        across_ranks: bool = True,
    ) -> "Uniformizer":
        """Fits the map to the features, and returns this module. It replaces any earlier fit, unless it fails.

        It needs at least 10 nonzero samples, and more distinct ones than `width`. From a large dataset it draws 8,192,
        in a way that depends only on their order. Near-duplicates count once, but can crowd out other samples in that
        draw, so remove them first if they make up most of your data.

        Args:
            features: A matrix of shape (samples, width), with a width of 2 to 16,384. If it does not fit in memory,
                pass a memory-mapped array, or an iterable of batches or of `(features, labels)` pairs.
            labels: An optional integer, boolean or string for each sample, where None, NaN or -1 marks a missing label.
                The classes need not be those that you will search. A few labels among many samples change little.
            across_ranks: Under `torchrun`, every process calls `fit` with its shard, and all get the same result. Pass
                False to fit in one process alone, which would otherwise wait for the others.
        """
        together = across_ranks and world_size() > 1
        # Merely starting a DataLoader draws from the global generator.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            sample = draw_sample(features, labels, SAMPLE_SIZE, across_ranks=together, check_width=self._check_width)
            with without_autocast(sample.rows.device):
                # Ranks on different hardware would round differently.
                fitted = on_first_rank(lambda: self._fit(sample)) if together else self._fit(sample)
        self._store(sample.rows.device, **fitted)
        self._store_columns(column_keys(features))
        return self

    @classmethod
    def for_pairs(cls, queries: Features, gallery: Features) -> tuple["Uniformizer", "Uniformizer"]:
        """Fits one Uniformizer for the queries and one for the gallery, where they differ in kind or in encoder.

        It is a regularized canonical correlation analysis, on at most 8,192 pairs. Unless five-fold cross-validation
        shows a gain of two standard errors, it warns, and both modules only scale embeddings to unit length. Save both
        modules, and fit both again if either encoder changes.

        Args:
            queries: A matrix of shape (pairs, width), such as the embeddings of captions, with a width of up to 4,096.
                It is best to give a few thousand pairs that the encoders were not trained on.
            gallery: The match of each query, in the same order and shape. If an image has several captions, repeat its
                embedding for each.

        Examples:
            >>> import torch
            >>> from uniform_prior import Uniformizer
            >>> meaning = torch.randn(500, 16)
            >>> texts, images = meaning + 2, meaning - 2  # each encoder keeps to a corner of its own
            >>> for_texts, for_images = Uniformizer.for_pairs(texts[:400], images[:400])
            >>> (for_texts(texts[400:403]) @ for_images(images).T).argmax(1)
            tensor([400, 401, 402])
        """
        sides = {"queries": as_rows(queries, "queries").detach(), "gallery": as_rows(gallery, "gallery").detach()}
        (count, width), device = sides["queries"].shape, sides["queries"].device
        if sides["gallery"].shape != (count, width) or count < MIN_ROWS or width > MAX_PAIRED_WIDTH:
            raise ValueError(
                f"for_pairs needs at least {MIN_ROWS} queries and a match for each, of one width up to "
                f"{MAX_PAIRED_WIDTH:,}, but got the shapes {(count, width)} and {tuple(sides['gallery'].shape)}. "
                "Pass the two encoders' outputs, and repeat an embedding that matches several."
            )
        for name, rows in sides.items():
            require_finite(rows, name)
        chosen = permutation(count, generator_from("pairs"))[:SAMPLE_SIZE]
        with without_autocast("cpu"):
            maps = fit_pair_maps(*(unit_length(precise(rows[chosen])).float().cpu() for rows in sides.values()))
        if maps is None:
            warnings.warn(
                f"No map clearly improved the search among these {count:,} pairs, so both Uniformizers only scale "
                "embeddings to unit length. Give more pairs, and check that queries and matches are in the same order.",
                stacklevel=2,
            )
            maps = 2 * [(torch.zeros(width), torch.eye(width))]
        modules = cls(), cls()
        for module, side, (centre, matrix) in zip(modules, (queries, gallery), maps, strict=True):
            module._store(device, compression=centre.new_zeros(()), centre=centre, matrix=matrix)
            module._store_columns(column_keys(side))
        return modules

    def forward(self, features: Features) -> Tensor:
        """Maps (samples, in_features) to (samples, out_features), at unit length and in at least float32."""
        rows = self._checked(features)
        like = precise(rows.new_empty(0))
        fitted = [tensor.to(like) for tensor in (self.compression, self.centre, self.matrix)]
        recorded = torch.compiler.is_compiling() or torch.jit.is_tracing()
        with without_autocast(rows.device):
            if recorded or rows.device.type != "cpu" or _is_differentiated(rows):
                return spread(rows, *fitted)
            return spread_on_cpu(rows, *fitted)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}" if self.in_features else "not fitted"

    def _check_width(self, width: int) -> None:
        if not 2 <= width <= MAX_WIDTH:
            raise ValueError(
                f"A Uniformizer takes features of width 2 to {MAX_WIDTH:,}, but these have width {width:,}. "
                "Choose another layer, or pool its maps as embed does."
            )
        if (self.width or 0) > width:
            raise ValueError(f"width={self.width} is more than the features' {width}. Lower it, or leave it out.")

    def _fit(self, sample: Sample) -> dict[str, Tensor]:
        count, width = sample.rows.shape
        if count < MIN_ROWS:
            raise ValueError(
                f"A Uniformizer needs at least {MIN_ROWS} samples that are not all zeros, but got {count}. "
                "Fit on more: 100 give part of the gain, and a few thousand all of it."
            )
        narrower = None if self.width == width else self.width
        sample = replace(sample, rows=unit_length(sample.rows).float())
        sample = sample[distinct_rows(sample.rows)]
        if len(sample.rows) == 1:
            raise ValueError("All the embeddings point the same way. Check the layer that they come from.")
        if len(sample.rows) <= (narrower or 0):
            raise ValueError(
                f"width={narrower} needs more distinct samples than that, but the features hold {len(sample.rows)}. "
                "Lower width, or add samples."
            )
        compression = _compression_for(sample.rows)
        centre, matrix = fit_whitening(compressed(sample.rows, compression), sample.labels, narrower)
        return {"compression": compression.cpu(), "centre": centre.cpu(), "matrix": matrix.cpu()}


def _is_differentiated(rows: Tensor) -> bool:
    return (rows.requires_grad and torch.is_grad_enabled()) or unpack_dual(rows).tangent is not None


def _compression_for(directions: Tensor) -> Tensor:
    """A root helps columns with a long tail, as after a ReLU. It harms symmetric ones, which therefore get none."""
    deviations = directions - directions.mean(0)
    variances = deviations.square().mean(0).clamp(min=1e-20)
    skewness = (deviations.pow(3).mean(0) / variances.sqrt()).sum() / variances.sum()
    helps = (skewness > _LONG_TAIL) & (dimensions_of(deviations) > _COLLAPSED)
    return _COMPRESSION * helps.to(skewness) * len(variances) ** 0.5
