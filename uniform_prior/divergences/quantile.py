"""Matching each coordinate's quantiles to the prior's, and decorrelating the coordinates."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from uniform_prior._support.checks import is_number, require
from uniform_prior.divergences.base import Divergence, DivergenceContext
from uniform_prior.divergences.transport import transport_cost

_VARIANCE_FLOOR = 1e-4  # keeps the gradient of a nearly dead unit bounded


def mean_squared_correlation(features: Tensor) -> Tensor:
    """Over all pairs of coordinates, each with itself included."""
    centred = features - features.mean(0)
    standardised = centred * torch.rsqrt(centred.square().mean(0) + _VARIANCE_FLOOR)
    # The rows' Gram matrix has the same norm as the columns', so the smaller of the two serves.
    short = standardised if len(features) < features.shape[1] else standardised.T
    return (short @ short.T).square().sum() / features.numel() ** 2


@dataclass(frozen=True, kw_only=True)
class Quantile(Divergence):
    """A divergence that spreads each feature's values over the batch like the prior.

    It sorts each coordinate over the batch, pulls it to the prior's quantiles, and penalises correlation between the
    coordinates. Use it when the features themselves must follow the prior. It needs no discriminator, but is noisy on
    small batches. `stats()` reports its two terms, `quantile_gap` and `squared_correlation`. The second includes the
    diagonal, so it stays above about 1 / min(width, batch size).

    Args:
        decorrelation: The factor on the mean squared correlation. Without it, all coordinates may be copies of one.
        across_ranks: With several processes, measure all their batches as one. This waits for the device.

    Examples:
        >>> import torch
        >>> from uniform_prior import Quantile, UniformityRegularizer
        >>> reg = UniformityRegularizer(divergence=Quantile())
        >>> even = torch.tensor([[-0.75], [-0.25], [0.25], [0.75]], requires_grad=True)
        >>> loss = reg(torch.cat([even, even], dim=1))  # each column fits the prior, but they are copies
        >>> reg.stats()["quantile_gap"], round(reg.stats()["squared_correlation"], 2)
        (0.0, 1.0)
    """

    across_ranks: bool = True
    decorrelation: float = 1.0

    def __post_init__(self) -> None:
        require(isinstance(self.across_ranks, bool), "across_ranks", self.across_ranks, "True or False")
        valid = is_number(self.decorrelation) and self.decorrelation >= 0
        require(valid, "decorrelation", self.decorrelation, "a finite number of at least 0, such as 1.0")

    @property
    def recommended_weight(self) -> float | None:  # type: ignore[override]
        """Only the default decorrelation has been tuned."""
        return 0.1 if self.decorrelation == 1 else None

    def measure(self, features: Tensor, context: DivergenceContext) -> Tensor:
        if len(features) == 1:
            warnings.warn(
                "Quantile got a batch of one row, which has no spread to match. Use larger batches and "
                "drop_last=True, or call reg() once after several forward passes.",
                stacklevel=2,
            )
        gap = context.stats["quantile_gap"] = transport_cost(features.T, context.prior_quantiles(len(features)))
        if not self.decorrelation:
            return gap
        correlation = context.stats["squared_correlation"] = mean_squared_correlation(features)
        return gap + self.decorrelation * correlation
