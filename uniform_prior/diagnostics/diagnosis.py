"""All the measures of one set of features."""

import math
import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Uniform

from uniform_prior._support.argument_types import Features, LabelList
from uniform_prior.diagnostics import measures
from uniform_prior.diagnostics.blocks import all_finite, row_blocks
from uniform_prior.diagnostics.inputs import as_matrix, rows_of_classes
from uniform_prior.diagnostics.spectra import centred_spectrum, require_small_enough, unit_length_spectrum
from uniform_prior.divergences.prior import check_prior
from uniform_prior.features.pooling import Pool

MEASURES = ("distance_to_prior", "effective_rank", "spectral_decay", "density", "dead_units")


@dataclass(frozen=True)
class Curves:
    """What the figure draws, in place of the features."""

    levels: list[float]
    quantiles: list[list[float]]  # at each level, over the units: their 10th, 50th and 90th percentile
    prior_quantiles: list[float]
    singular_values: list[float]
    deviations: list[float]

    @classmethod
    def of(cls, marginals: measures.Marginals, singular_values: Tensor) -> "Curves":
        return cls(
            marginals.levels.tolist(),
            marginals.quantiles.quantile(marginals.quantiles.new_tensor([0.1, 0.5, 0.9]), dim=0).tolist(),
            marginals.prior_quantiles.tolist(),
            singular_values.tolist(),
            marginals.deviations.sort(descending=True).values.tolist(),
        )


@dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` returns. It does not hold the features.

    Attributes:
        rows: The number of inputs.
        width: The number of units after pooling.
        distance_to_prior: The Wasserstein-1 distance from a unit's values to the prior, averaged over the units.
            After a ReLU it is at least 0.25 from the default prior.
        effective_rank: How many directions the centred features use, from 0 to `width`. It is the exponential of the
            entropy of their normalised singular values.
        spectral_decay: KL(uniform ‖ normalised singular values) of the features at unit length. It is 0 when all
            directions are used equally.
        density: The mean cosine distance within classes over that between class centres. None without labels,
            and NaN where all centres point the same way.
        dead_units: The fraction of units that have the same value for every input. With fewer than about 1,000
            inputs, a unit that rarely fires may look dead too.
    """

    rows: int
    width: int
    distance_to_prior: float
    effective_rank: float
    spectral_decay: float
    density: float | None
    dead_units: float
    _curves: Curves | None = field(repr=False)
    _baseline: dict[str, float] | None = field(default=None, repr=False, compare=False)

    def metrics(self) -> dict[str, float]:
        """The measures by name, for a logger or for `compare`."""
        return {name: getattr(self, name) for name in MEASURES if getattr(self, name) is not None}

    def __str__(self) -> str:
        lines = [f"{self.rows:,} samples of {self.width:,} units"]
        for name, value in self.metrics().items():
            before = (self._baseline or {}).get(name)
            beside = "" if before is None else f" baseline {formatted(name, before)}"
            lines.append(f"{name.replace('_', ' '):19}{formatted(name, value):9}{beside}".rstrip())
        return "\n".join(lines)


def formatted(measure: str, value: float) -> str:
    return f"{value:.1%}" if measure == "dead_units" and math.isfinite(value) else f"{value:.4g}"


def diagnose(
    features: Features,
    labels: LabelList | None = None,
    *,
    prior: Distribution | None = None,
    pool: Pool = "auto",
    baseline: Features | Diagnosis | None = None,
) -> Diagnosis:
    """Measures how features fill their space. Print the result to see the measures.

    Features that are not finite give NaN and a warning. Compare sets with equally many samples. The work runs on the
    CPU, and the number of samples and the width must not both exceed 8,192.

    Args:
        features: A tensor or an array with one row per input, of any float type and on any device.
        labels: One integer, boolean or string per row, and None, NaN or -1 for none. Only the density needs them.
        prior: As for the regularizer. The default is `Uniform(-1, 1)`.
        pool: How to get (rows, width) from maps or tokens, as for the regularizer. Three dimensions are read as
            tokens, so the output of a `Conv1d` needs `pool=lambda maps: maps.mean(2)`.
        baseline: The same inputs' features without the regularizer or before training, or their diagnosis.

    Returns:
        The diagnosis, with `distance_to_prior`, `effective_rank`, `spectral_decay`, `density` and `dead_units`. Its
            `metrics()` gives them as a dict.

    Examples:
        >>> import torch
        >>> from uniform_prior import diagnose
        >>> features = 2 * torch.rand(1000, 8) - 1
        >>> features[:, :2] = 0  # two of the eight units never fire
        >>> diagnosis = diagnose(features)
        >>> diagnosis.dead_units, round(diagnosis.effective_rank)
        (0.25, 6)
    """
    prior = Uniform(-1.0, 1.0) if prior is None else prior
    check_prior(prior)
    diagnosis = _measured(as_matrix(features, pool), labels, prior)
    if baseline is None:
        return diagnosis
    if not isinstance(baseline, Diagnosis):
        baseline = _measured(as_matrix(baseline, pool), None, prior)
    _check_comparable(diagnosis, baseline)
    return replace(diagnosis, _baseline=baseline.metrics())


def _check_comparable(diagnosis: Diagnosis, baseline: Diagnosis) -> None:
    if baseline.rows != diagnosis.rows:
        raise ValueError(
            f"The baseline has {baseline.rows:,} samples and the features {diagnosis.rows:,}, and the measures depend "
            "on that number. Use the same inputs for both."
        )
    if diagnosis._curves and baseline._curves:
        pairs = zip(diagnosis._curves.prior_quantiles, baseline._curves.prior_quantiles, strict=True)
        if not all(math.isclose(*pair, rel_tol=1e-4, abs_tol=1e-6) for pair in pairs):
            raise ValueError("The baseline was diagnosed against another prior. Pass the same prior= to both.")


def _measured(matrix: Tensor, labels: Any, prior: Distribution) -> Diagnosis:
    rows, width = matrix.shape
    if rows < 2:
        raise ValueError("Features of one input have no distribution. Pass many samples, ideally more than the width.")
    require_small_enough(rows, width)
    classes = None if labels is None else rows_of_classes(labels, rows)
    if not all_finite(matrix):
        warnings.warn("The features hold NaN or infinity, so every measure is NaN. Did training diverge?", stacklevel=3)
        nan = math.nan
        return Diagnosis(rows, width, nan, nan, nan, None if classes is None else nan, nan, None)
    with torch.no_grad():  # a prior's parameters may be trainable
        marginals = measures.Marginals.of(matrix, prior)
    singular_values = centred_spectrum(matrix)
    return Diagnosis(
        rows,
        width,
        distance_to_prior=float(marginals.distances.mean()),
        effective_rank=measures.effective_rank(singular_values),
        spectral_decay=measures.spectral_decay(unit_length_spectrum(matrix)),
        density=None if classes is None else measures.density(matrix, classes),
        dead_units=measures.dead_units(marginals.deviations, next(row_blocks(matrix[:1]))[0]),
        _curves=Curves.of(marginals, singular_values),
    )
