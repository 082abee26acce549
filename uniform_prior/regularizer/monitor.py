"""Notices units that die and features that move away from the prior. Only reading it waits for the device."""

import math
import warnings
from collections import deque

import torch
from torch import Tensor
from torch.distributions import Distribution

from uniform_prior.divergences.prior import quantiles

# A unit that fires on one row in 1,000 stays silent through one window in 150. The calls bring other classes.
WINDOW_ROWS, WINDOW_CALLS = 5000, 100
_DEAD = 1e-6  # of the median unit's range, which one wild unit cannot move
_MANY_DIED = 0.2
_SAMPLE_ROWS, _ROWS_PER_CALL, _SAMPLE_UNITS = 256, 32, 128
_CLEAR_RISE = 0.1  # of the distance at the start, or of the prior's interquartile range if that is more


class _Window:
    """Each unit's lowest and highest value over some calls."""

    def __init__(self, features: Tensor) -> None:
        self.low, self.high = features.amin(0), features.amax(0)
        self.rows, self.calls = len(features), 1

    def add(self, features: Tensor) -> None:
        self.low, self.high = self.low.minimum(features.amin(0)), self.high.maximum(features.amax(0))
        self.rows, self.calls = self.rows + len(features), self.calls + 1

    def is_full(self) -> bool:
        return self.rows >= WINDOW_ROWS and self.calls >= WINDOW_CALLS

    def dead_units(self) -> float:
        ranges = (self.high - self.low).cpu()
        typical = ranges.nan_to_num(nan=0.0, posinf=0.0).median()
        return int((ranges <= _DEAD * typical).sum()) / len(ranges)


class _Sample:
    """A few rows from each of several calls, so that neither the batch size nor one batch's classes decide."""

    def __init__(self) -> None:
        self._pieces: list[Tensor] = []
        self._rows = 0
        self._distance: float | None = None

    def add(self, features: Tensor) -> None:
        row_step, unit_step = math.ceil(len(features) / _ROWS_PER_CALL), math.ceil(features.shape[1] / _SAMPLE_UNITS)
        piece = features[len(self._pieces) % row_step :: row_step, ::unit_step].clone()
        self._pieces.append(piece)
        self._rows, self._distance = self._rows + len(piece), None

    def is_full(self) -> bool:
        return self._rows >= _SAMPLE_ROWS

    def distance(self, prior: Distribution) -> float:
        """Wasserstein-1, averaged over the units. Rows that are not finite do not count."""
        if self._distance is None:
            rows = torch.cat(self._pieces).cpu()
            ordered = rows[rows.isfinite().all(1)].T.contiguous().sort().values
            self._distance = float((ordered - _even_quantiles(prior, ordered.shape[1])).abs().mean())
        return self._distance


@torch.no_grad()
def _even_quantiles(prior: Distribution, count: int) -> Tensor:
    return quantiles(prior, (torch.arange(count, dtype=torch.float32, device="cpu") + 0.5) / count)


class Monitor:
    """Compares the latest calls with the first. It never affects training, and is not saved."""

    def __init__(self, features: Tensor) -> None:
        self.device, self.calls = features.device, 1
        self._first_window = self._open_window = _Window(features)
        self._latest_window = self._first_window  # the last full one, once there is one
        self._open_sample = _Sample()
        self._open_sample.add(features)
        self._first_samples: list[_Sample] = []
        self._latest_samples: deque[_Sample] = deque(maxlen=2)
        self._warned: set[str] = set()

    def add(self, features: Tensor) -> None:
        self.calls += 1
        if self._open_window.is_full():
            self._open_window = _Window(features)
        else:
            self._open_window.add(features)
        if self._open_window.is_full():
            self._latest_window = self._open_window
        self._open_sample.add(features)
        if self._open_sample.is_full():
            self._first_samples = [*self._first_samples, self._open_sample][:2]
            self._latest_samples.append(self._open_sample)
            self._open_sample = _Sample()

    def figures(self, prior: Distribution) -> dict[str, float]:
        samples = [*self._first_samples, *self._latest_samples] or [self._open_sample]
        start, now = samples[0].distance(prior), samples[-1].distance(prior)
        dead = self._latest_window.dead_units()
        return {"dead_units": dead, "distance_to_prior": now, "distance_change": now - start}

    def warn(self, prior: Distribution | None) -> None:
        """Once of each trouble. Without a prior, only of dead units."""
        if not self._first_window.is_full():
            return
        troubles = {"died": self._died(), "moved away": None if prior is None else self._moved_away(prior)}
        for name, message in troubles.items():
            if message is not None and name not in self._warned:
                self._warned.add(name)
                warnings.warn(message, stacklevel=4)

    def _died(self) -> str | None:
        start, now = self._first_window.dead_units(), self._latest_window.dead_units()
        if now - start < _MANY_DIED:
            return None
        return (
            f"The regularized layer's units are dying: {now:.0%} kept one value over {self._latest_window.rows:,} "
            f"recent rows, against {start:.0%} at the start. If stats() shows fewer dead_units in a run with weight=0, "
            "lower the weight, or regularize the features before their ReLU. If not, lower the learning rate."
        )

    def _moved_away(self, prior: Distribution) -> str | None:
        # Two samples must agree, so that one odd batch is not enough. A NaN passes through and says nothing.
        distances = [sample.distance(prior) for sample in (*self._first_samples, *self._latest_samples)]
        start, now = (torch.tensor(part, device="cpu") for part in (distances[:2], distances[2:]))
        low_quartile, high_quartile = _even_quantiles(prior, 2).tolist()
        if not now.min() - start.max() > _CLEAR_RISE * start.max().clamp(min=high_quartile - low_quartile):
            return None
        return (
            f"The features are moving away from the prior: their distance to it rose from {distances[0]:.3g} to "
            f"{distances[-1]:.3g}. If gradient_ratio() is far below 1, the task outweighs the term: raise the weight, "
            'or try divergence=SampleQuantile() with weight="recommended". Let a validation score decide.'
        )
