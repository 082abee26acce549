"""What the regularizer asks of a divergence, and what it gives one."""

from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution

from uniform_prior.divergences.prior import fill_with_samples, quantiles


class DivergenceContext:
    """What your `Divergence.measure` gets besides the features: the prior, random numbers and its own state.

    The regularizer makes one for each call. You never create one.

    Attributes:
        state: A copy of what has been learned, on the features' device. To learn, change or replace its tensors, but
            keep their names and shapes.
        stats: Put scalar tensors here, and `reg.stats()` reports them.
        step: The number of earlier calls.

    Examples:
        >>> import torch
        >>> from uniform_prior import Divergence, UniformityRegularizer
        >>> class MatchMedian(Divergence):
        ...     def measure(self, features, context):
        ...         context.stats["target"] = median = context.prior_quantiles(1)[0]
        ...         return (features.median() - median).abs()
        >>> reg = UniformityRegularizer(divergence=MatchMedian(), weight=1, prior=torch.distributions.Uniform(0, 4))
        >>> reg(torch.full((8, 4), 5.0, requires_grad=True)).item(), reg.stats()["target"]
        (3.0, 2.0)
    """

    def __init__(self, features: Tensor, prior: Distribution, seed: int, state: dict[str, Tensor], step: int) -> None:
        self.state, self.step = state, step
        self.stats: dict[str, Tensor] = {}
        self._device, self._dtype, self._prior, self._seed = features.device, features.dtype, prior, seed

    @cached_property
    def generator(self) -> torch.Generator:
        """A CPU generator for this call's draws. It leaves the global one alone, and a resumed run repeats it."""
        return torch.Generator("cpu").manual_seed(self._seed)

    def prior_samples(self, *shape: int) -> Tensor:
        """New samples of the prior, with the features' device and dtype."""
        generator = self._sample_generator
        samples = torch.empty(*shape, dtype=self._dtype, device=generator.device)
        return fill_with_samples(samples, self._prior, generator).to(self._device)

    @torch.no_grad()
    def prior_quantiles(self, count: int) -> Tensor:
        """Rising values: the medians of `count` equally likely intervals of the prior."""
        positions = torch.arange(count, dtype=self._dtype, device=self._device)
        return quantiles(self._prior, (positions + 0.5) / count)

    @cached_property
    def _sample_generator(self) -> torch.Generator:
        on_gpu = self._device.type == "cuda"  # not every device has generators
        return torch.Generator(self._device).manual_seed(self._seed) if on_gpu else self.generator


class Divergence(ABC):
    """The base class for measures of how far features are from the prior. Derive from it and write `measure`.

    It holds settings only. The regularizer keeps and saves the state, so one divergence may serve many regularizers.
    If `measure` raises or makes the state non-finite, the earlier state is kept. Several processes all start from the
    first one's state, and its floating-point tensors are averaged after each call.

    Attributes:
        across_ranks: With several processes, whether `measure` gets the samples of all of them. Set it if one
            sample's loss depends on the others, or if the state holds counts or sums.
        state_names: The keys of the dict that `initial_state` returns, without dots.
        recommended_weight: What `weight="recommended"` stands for. None where no weight has been tuned.

    Examples:
        >>> import torch
        >>> from uniform_prior import Divergence, UniformityRegularizer
        >>> class FeatureL1(Divergence):
        ...     recommended_weight = 0.5
        ...     def measure(self, features, context):
        ...         return features.abs().mean()
        >>> reg = UniformityRegularizer(divergence=FeatureL1(), weight="recommended")
        >>> reg(torch.tensor([[2.0, -4.0]], requires_grad=True)).item()
        1.5
    """

    across_ranks: bool = False
    state_names: tuple[str, ...] = ()
    recommended_weight: float | None = None

    _setting_names: tuple[str, ...] = ()  # state that describes the settings, and must match when it is loaded
    _keeps_ranks_equal = False  # so that its state need not be averaged
    _reads_the_prior = True
    _caps_gradient = False  # by the task's, in features/gradient_cap.py

    def initial_state(self, width: int, generator: torch.Generator) -> dict[str, Tensor]:
        """The tensors that it learns, as they are before the first batch. The generator is on the CPU."""
        return {}

    @abstractmethod
    def measure(self, features: Tensor, context: DivergenceContext) -> Tensor:
        """The scalar loss on (batch, width) features. They are float32 or float64, and autocast is off."""

    def __repr__(self) -> str:
        # Without an address, since `compare` tells settings apart by their repr when it resumes.
        settings = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({settings})"
