"""Notices units that die and features that move away from the prior. Only reading it waits for the device."""

import math
import warnings
from collections import deque

import torch
from torch import Tensor
from torch.distributions import Distribution

from uniform_prior.divergences.prior import quantiles

# A unit that fires on one row in 1,000 stays silent through one window in 150. The calls bring other classes.
_WINDOW_ROWS, _WINDOW_CALLS = 5000, 100
_DEAD = 1e-6  # of the median unit's range, which one wild unit cannot move
_MANY_DIED = 0.2
_SAMPLE_ROWS, _ROWS_PER_CALL, _SAMPLE_UNITS = 256, 32, 128
_CLEAR_RISE = 0.1  # of the distance at the start, or of the prior's interquartile range if that is more
# A new model's features first grow, whatever the regularizer, and often come back.
_SETTLING_CALLS, _COMING_BACK = 400, 0.95


class _Window:
    """Each unit's lowest and highest value over some calls."""

    def __init__(self, features: Tensor) -> None:
        self.low, self.high = features.amin(0), features.amax(0)
        self.rows, self.calls = len(features), 1

    def add(self, features: Tensor) -> None:
        self.low, self.high = self.low.minimum(features.amin(0)), self.high.maximum(features.amax(0))
        self.rows, self.calls = self.rows + len(features), self.calls + 1

    def is_full(self) -> bool:
        return self.rows >= _WINDOW_ROWS and self.calls >= _WINDOW_CALLS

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
        if self.is_full():
            self._pieces = [torch.cat(self._pieces)]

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
    """Compares the latest calls with the first. It never affects training, so no state dict holds it."""

    def __init__(self, features: Tensor) -> None:
        self.calls = 1
        self._first_window = self._open_window = _Window(features)
        self._latest_window = self._first_window  # the last full one, once there is one
        self._open_sample = _Sample()
        self._open_sample.add(features)
        self._full_samples = 0
        self._first_samples: list[_Sample] = []
        self._midway_samples: deque[_Sample] = deque(maxlen=2)  # the older lies a quarter to half into the run
        self._latest_samples: deque[_Sample] = deque(maxlen=2)
        self._warned: set[str] = set()

    @property
    def device(self) -> torch.device:
        return self._open_window.low.device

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
            self._keep(self._open_sample)
            self._open_sample = _Sample()

    def _keep(self, sample: _Sample) -> None:
        self._full_samples += 1
        if self._full_samples <= 2:
            self._first_samples.append(sample)
        if self._full_samples.bit_count() == 1:
            self._midway_samples.append(sample)
        self._latest_samples.append(sample)

    def figures(self, prior: Distribution) -> dict[str, float]:
        samples = [*self._first_samples, *self._latest_samples] or [self._open_sample]
        start, now = samples[0].distance(prior), samples[-1].distance(prior)
        dead = self._latest_window.dead_units()
        return {"dead_units": dead, "distance_to_prior": now, "distance_change": now - start}

    def warn(self, prior: Distribution | None) -> None:
        """Once of each trouble. Without a prior, only of dead units."""
        if not self._first_window.is_full():
            return
        troubles = {"died": self._died()}
        # Dying units move the features away too, and the two remedies contradict each other.
        if prior is not None and troubles["died"] is None:
            troubles["moved away"] = self._moved_away(prior)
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
        if self.calls < _SETTLING_CALLS:
            return None
        starts = [sample.distance(prior) for sample in self._first_samples]
        latest = [sample.distance(prior) for sample in self._latest_samples]
        low, high = _even_quantiles(prior, 2).tolist()
        # Both samples of each end must agree, so that one odd batch is not enough.
        rose = all(now - start > _CLEAR_RISE * max(start, high - low) for start in starts for now in latest)
        if not rose or max(latest) < _COMING_BACK * self._midway_samples[0].distance(prior):
            return None
        return (
            f"The features are moving away from the prior: their distance to it rose from {starts[0]:.3g} to "
            f"{latest[-1]:.3g}. Training alone can do that, so compare stats() with a run at weight=0. If the distance "
            "is no smaller than there, and gradient_ratio() is far below 1, raise the weight, or try "
            'divergence=SampleQuantile() with weight="recommended". Let a validation score decide.'
        )
