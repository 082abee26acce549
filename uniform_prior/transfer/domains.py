"""What `adapt_head` keeps of each domain, and the space in which it compares them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from uniform_prior.transfer.neighbours import between_neighbours

_NEIGHBOUR_POOL = 2048  # rows that are searched together, so that the time grows only as the rows do


@dataclass(frozen=True)
class Sample:
    """Rows of one domain, with the old head's scores for the classes that can be adapted."""

    rows: Tensor
    lengths: Tensor  # (rows, 1), by which they were divided
    scores: Tensor  # with a mean of zero in each row

    def __getitem__(self, chosen: Tensor | slice) -> "Sample":
        return Sample(self.rows[chosen], self.lengths[chosen], self.scores[chosen])

    @cached_property
    def answers(self) -> Tensor:
        return self.scores.argmax(1)

    @cached_property
    def counts(self) -> Tensor:
        return self.answers.bincount(minlength=self.scores.shape[1]).to(self.scores)

    @cached_property
    def means(self) -> Tensor:
        return self._class_means(self.rows)

    @cached_property
    def mean_scores(self) -> Tensor:
        return self._class_means(self.scores)

    def residuals(self) -> Tensor:
        """Not cached, since they are as large as the rows."""
        return self.means[self.answers].neg_().add_(self.rows)

    @cached_property
    def score_scale(self) -> Tensor:
        """The factor that turns scores into log-probabilities. A `NearestMean`'s own scale follows the units."""
        means = self.mean_scores
        # Calibrated scores of Gaussian classes vary within a class by as much as their class means differ.
        gap = (means - means.mean(0)).diagonal().sum()
        variance = means[self.answers].sub_(self.scores).square_().sum(1).mean()
        return gap / variance.clamp(min=1e-3 * gap**2 / len(means))

    def _class_means(self, values: Tensor) -> Tensor:
        """A class without rows gets the mean of all."""
        mean = values.mean(0)
        sums = values.new_zeros(len(self.counts), values.shape[1]).index_add_(0, self.answers, values)
        return (sums / self.counts.clamp(min=1)[:, None]).where(self.counts[:, None] > 0, mean)


class Space:
    """The target's rows and the source's class means, each centred, and whitened by how similar rows differ.

    Similar rows are those of one class in the source, and neighbours in the target. The target's rows get a mean
    square length of 1.
    """

    def __init__(self, source: Sample, target: Sample, *, neighbours: int) -> None:
        self._target, self._centre = target, target.rows.mean(0)
        spread, centred = source.residuals(), target.rows - self._centre
        within = spread.T @ spread / len(spread)
        pools = centred.tensor_split(-(-len(centred) // _NEIGHBOUR_POOL))
        noise = sum((between_neighbours(pool, neighbours) / len(pools) for pool in pools), start=within)
        noise.diagonal().add_(noise.diagonal().mean() + 1e-12)
        self._whitening = inverse_root(noise)
        self.rows = centred @ self._whitening
        length = self.rows.square().sum(1).mean().sqrt().clamp(min=1e-12)
        self.rows /= length
        self._whitening /= length
        self.means = (source.means - source.means.mean(0)) @ self._whitening
        self.offset = (self._centre - source.rows.mean(0)) @ self._whitening
        self.gram, self.between = self.rows.T @ self.rows, self.means.T @ self.means
        # Both variances are along the directions that part the source's classes.
        self.variance = (self.gram * self.between).sum() / len(self.rows)
        within = self._whitening.T @ within @ self._whitening
        self.variance_of_a_class = (within * self.between).sum()
        # The share of the class means' spread that is due to their few rows, in the source and in the target.
        in_target = len(self.rows) / target.counts.square().sum()
        error = within.trace() * ((source.counts - 1).clamp(min=1).reciprocal() + in_target).sum()
        self.doubt = (error / self.between.trace().clamp(min=1e-30)).clamp(max=1)

    def on_features(self, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        """`self.rows @ weight + bias` as the weight and bias of a layer on the features themselves.

        Scores times a row's length keep their order, and are linear but for that length, which is fitted by a line.
        """
        weight = self._whitening @ weight
        bias = bias - self._centre @ weight
        lengths = self._target.lengths[:, 0]
        lengths, unit = lengths / lengths.mean(), lengths.mean()
        along = self._target.rows @ self._centre * lengths
        slope = ((along - along.mean()) * lengths).mean() / along.var().clamp(min=1e-12)
        return (weight + slope * self._centre.outer(bias)).T / unit, bias * (1 - slope * along.mean())


def inverse_root(matrix: Tensor) -> Tensor:
    """`root @ root.T` is the inverse. Not every device can factorize, so the CPU does."""
    factor = torch.linalg.cholesky(matrix.cpu(), upper=True)
    identity = torch.eye(len(factor), dtype=factor.dtype, device="cpu")
    return torch.linalg.solve_triangular(factor, identity, upper=True).to(matrix.device)
