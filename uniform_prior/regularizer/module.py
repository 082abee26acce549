"""The regularizer: capture → pool → divergence → loss."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Uniform

from uniform_prior import _migrations
from uniform_prior._support.argument_types import LayerOutput
from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.checks import is_integer, is_number, require
from uniform_prior._support.seeds import derive_seed
from uniform_prior._support.torch_private import in_backward, in_func_transform, is_replica
from uniform_prior.divergences.adversarial import Adversarial
from uniform_prior.divergences.base import Divergence
from uniform_prior.divergences.entropy_floor import EntropyFloor
from uniform_prior.divergences.prior import check_prior
from uniform_prior.features.backbone import layer_with_the_features
from uniform_prior.features.capture import Capture
from uniform_prior.features.layout import Layout
from uniform_prior.features.pooling import MaskError, Pool, Pooling, Reduced, tensor_of
from uniform_prior.features.sequences import Sequences
from uniform_prior.regularizer.measuring import measure
from uniform_prior.regularizer.state import Shapes, State, check_savable, stored_names
from uniform_prior.regularizer.trends import Trends

Mask = Tensor | Sequence[Tensor] | Sequences | None
Weight = float | Literal["recommended"]


class UniformityRegularizer(nn.Module):
    """A loss term that keeps a layer's features from collapsing, so that they also serve new classes.

    Create it once and add `reg()` to your loss. A hook collects the layer's features, and by default the term is zero
    for as long as they are well spread. It has no parameters for your optimizer, but its `state_dict()` belongs in your
    checkpoint. It never uses the global random state.

    Args:
        layer: The module whose features are regularized, usually the one before the classifier. Without a layer, pass
            the features yourself: `reg(features)`.
        weight: The factor on the term, or `"recommended"` for the value that was tuned for the divergence.
        prior: The target distribution of each coordinate, for `Adversarial`, `Quantile` and `SampleQuantile`. It must
            be scalar and have `icdf`. The default is `Uniform(-1, 1)`. A prior without a divergence selects
            `Adversarial()`, with a warning.
        divergence: Measures how far the features are from uniform. The default is `EntropyFloor()`, and the paper's
            method is `Adversarial()`.
        source: Whether to take the layer's `"output"` or its first `"input"`.
        pool: How to get one vector per input. `"auto"` averages feature maps over space and sequences over their
            tokens. From a tuple or dict it takes the model's embedding, its `last_hidden_state` or the only tensor.
            `"mean"` averages in the same way but assumes that maps are channels-first, and `"channels_last"` averages
            all axes between the first and the last. `"cls"` takes the first token that is not padding, and
            `"flatten"` keeps every value. A function receives the layer's raw output and returns (batch, width), or
            (batch, tokens, width) if you pass a mask.
        seed: Seeds the discriminator and the prior's samples. The default is derived from `torch.initial_seed()`.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from uniform_prior import UniformityRegularizer
        >>> model = nn.Sequential(nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 2))
        >>> reg = UniformityRegularizer(model[1])
        >>> varied, labels = torch.randn(64, 100), torch.arange(64) % 2
        >>> loss = nn.functional.cross_entropy(model(varied), labels) + reg()
        >>> reg.stats()["acting"]  # these features are well spread
        0.0
        >>> loss = nn.functional.cross_entropy(model(varied[labels] + 0.1 * varied), labels) + reg()
        >>> reg.stats()["acting"]  # these crowd around two points
        1.0
    """

    def __init__(
        self,
        layer: nn.Module | None = None,
        *,
        weight: Weight = 0.1,
        prior: Distribution | None = None,
        divergence: Divergence | None = None,
        source: Literal["output", "input"] = "output",
        pool: Pool = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__()
        _check_layer(layer)
        require(source in ("output", "input"), "source", source, '"output" or "input"')
        require(seed is None or is_integer(seed), "seed", seed, "an integer or None")
        if divergence is not None and not isinstance(divergence, Divergence):
            raise TypeError(
                f"divergence must be an object such as Adversarial(), but is {divergence!r}. "
                "For one of your own, derive from uniform_prior.Divergence."
            )
        if divergence is not None:
            check_savable(divergence)
        self._is_default = divergence is None and prior is None
        self._divergence = (EntropyFloor() if prior is None else Adversarial()) if divergence is None else divergence
        self.weight = weight
        with torch.device("cpu"):  # hosts build their models on the meta device
            self._prior = Uniform(-1.0, 1.0) if prior is None else prior
            check_prior(self._prior)
        if prior is not None:
            _say_what_the_prior_does(divergence)
        if layer is not None and source == "output" and not callable(pool):  # a callable expects the layer's own output
            layer = layer_with_the_features(layer)
        self._pooling = Pooling(pool, Layout.of(layer), self._divergence._caps_gradient)
        self._state = State(derive_seed(torch.initial_seed() if seed is None else int(seed)))
        self._shapes = Shapes()
        self._stats: dict[str, Tensor] = {}
        self._trends = Trends()
        # Last, so that a bad argument leaves no hook behind.
        self._capture = None if layer is None else Capture(layer, source, self._pooling)

    @property
    def weight(self) -> float:
        """The factor on the term. You can assign a number or `"recommended"` at any step, for example in a warm-up.

        At 0 the model trains exactly as without the regularizer, although a discriminator keeps learning.
        """
        # "recommended" follows the divergence, which loading a state may change.
        return _recommended_weight(self._divergence) if isinstance(self._weight, str) else self._weight

    @weight.setter
    def weight(self, weight: Weight) -> None:
        number = _resolved(weight, self._divergence)
        self._weight: Weight = weight if isinstance(weight, str) else number

    @property
    def has_layer(self) -> bool:
        """Whether it was given a layer. Without one, `reg` needs the features."""
        return self._capture is not None

    @torch.compiler.disable
    def forward(self, features: LayerOutput | None = None, *, mask: Mask = None) -> Tensor:
        """Returns the weighted loss on `features`, or else on the layer's forward passes since the last `reg()`.

        Call it as `reg()`. Under `no_grad` and `inference_mode` it returns zero.

        Args:
            features: Features to use instead of the layer's, which then stay for a later `reg()`. They are pooled in
                the same way.
            mask: A (batch, tokens) tensor with 1 for real tokens and 0 for padding. For several forward passes, give
                one shared mask, a list of masks or their concatenation. The default is the mask that a Transformers
                model or a sentence-transformers module received. An audio model's is converted to frames, and a
                vision tower ignores the texts' mask.
        """
        if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
            like = features if isinstance(features, Tensor) else next(reversed(self._trends.latest), None)
            return torch.zeros((), device=None if like is None else like.device)
        self._check_call_site()
        pooled = self._pending(mask) if features is None else self._pool([self._pooling.reduce(features)], mask)
        return self._term(pooled)

    def paused(self) -> AbstractContextManager[None]:
        """Returns a context manager, inside which forward passes do not count towards `reg()`."""
        return nullcontext() if self._capture is None else self._capture.paused()

    def discard(self) -> None:
        """Forgets the forward passes that `reg()` has not yet used, and frees their memory."""
        if self._capture is not None:
            self._capture.discard()

    def remove(self) -> None:
        """Takes the hook off the layer. The state stays, and `reg(features)` still works."""
        if self._capture is not None:
            self._capture.remove()

    def stats(self) -> dict[str, float]:
        """Returns this process's latest statistics, for a logger. It waits for the device.

        `loss` is the weighted term of the last call and `divergence` the unweighted one. `feature_mean` and
        `feature_std` describe that batch. `dead_units` and `distance_to_prior` mean what they do in `diagnose`, over
        the last 256 samples or so, and `distance_change` is how much that distance has grown since the first calls.
        The divergence adds statistics of its own. Before the first call, the dict is empty.
        """
        if not self._trends.latest:
            return {}
        return self._trends.figures(self._prior) | {name: float(value) for name, value in self._stats.items()}

    def extra_repr(self) -> str:
        return f"weight={self.weight}, prior={self._prior!r}, divergence={self._divergence!r}"

    def _check_call_site(self) -> None:
        if in_backward():
            place = "a checkpointed function, which runs twice"
        elif in_func_transform():
            place = "a torch.func transform, whose tensors must not outlive it"
        elif is_replica(self):
            place = "a replica of nn.DataParallel, which forgets what it learns"
        else:
            return
        raise RuntimeError(f"reg() was called inside {place}. Call it outside, where the loss is added up.")

    def _pending(self, mask: Mask) -> Tensor:
        if self._capture is None:
            raise RuntimeError(
                "This regularizer has no layer, so reg() has no forward pass to read. "
                "Pass the features, reg(features), or create it with a layer, UniformityRegularizer(model.layer4)."
            )
        passes = self._capture.pending()
        try:
            pooled = self._pool(passes, mask)
        except MaskError:
            raise  # the passes stay, for a call with the right mask
        except Exception:
            self._capture.consume()  # or one bad pass would spoil every later call
            raise
        self._capture.consume()
        return pooled

    def _pool(self, passes: list[Reduced], mask: Mask) -> Tensor:
        pairs = zip(passes, _one_mask_each(passes, mask), strict=True)
        return self._joined([self._pooling.finish(*pair) for pair in pairs])

    @staticmethod
    def _joined(pooled: list[Tensor]) -> Tensor:
        widths = sorted({features.shape[1] for features in pooled})
        if len(widths) > 1:
            raise ValueError(
                f"The features' width changed between passes: {widths}. Choose a pool= whose width does not follow "
                "the input's size, or run the other passes inside reg.paused()."
            )
        return pooled[0] if len(pooled) == 1 else torch.cat([features.to(pooled[0].device) for features in pooled])

    def _term(self, pooled: Tensor) -> Tensor:
        with without_autocast(pooled.device):
            return self._loss(pooled)

    def _warn_if_frozen(self, features: Tensor) -> None:
        if self.weight and not features.requires_grad:
            warnings.warn(
                "The regularizer has no effect: its features do not require gradients, because they are detached or "
                "the layer and all before it are frozen. Unfreeze the layer, or regularize a later one.",
                stacklevel=2,
            )

    def _loss(self, features: Tensor) -> Tensor:
        state = self._state.ready_for(features, self._divergence)
        self._warn_if_frozen(features)
        for tensor in state.learned.values():
            if tensor.dtype == torch.float64:
                features = features.double()
        divergence, learned, stats = measure(self._divergence, features, self._prior, state)
        # At weight 0 the model's graph is cut off: even zero gradients would wake an optimizer, and 0 * NaN is NaN.
        loss = self.weight * divergence if self.weight else divergence.new_zeros((), requires_grad=True).clone()
        self._set_state(state.advanced(learned))
        self._stats.update(stats, loss=loss.detach().clone(), divergence=divergence.detach())
        self._trends.add(features.detach().clone())  # a view would keep all of a batch's tokens alive
        return loss

    def _set_state(self, state: State) -> None:
        if state.learned is not self._state.learned:
            self._shapes.update({name: (tensor.shape, tensor.dtype) for name, tensor in state.learned.items()})
        self._state = state

    def __getattr__(self, name: str) -> Any:
        # torch.distributed.checkpoint looks up each key of a state dict as an attribute.
        if "_state" in vars(self) and name in stored_names(self._divergence):
            return self._state.to_tensors(self._divergence, self._shapes)[name]
        return super().__getattr__(name)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, tensor in self._state.to_tensors(self._divergence, self._shapes).items():
            destination[prefix + name] = tensor

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing_keys: list[str], *_: Any
    ) -> None:
        tensors = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        divergence = self._divergence
        if self._is_default:  # so that a run from when the default was another goes on as it began
            divergence = Adversarial() if _migrations.is_from_the_first_default(tensors) else EntropyFloor()
        names = stored_names(divergence)
        if prefix and set(tensors) < set(names):
            # None at all is a host's checkpoint from before the regularizer. On a part, the host's strict= decides.
            missing_keys += [prefix + name for name in names if tensors and name not in tensors]
            return
        with torch.inference_mode(False):
            self._set_state(self._state.from_tensors(tensors, divergence))
        self._divergence, self._stats, self._trends = divergence, {}, Trends()
        self._pooling = replace(self._pooling, caps_gradient=divergence._caps_gradient)
        if self._capture is not None:
            self._capture.pool_with(self._pooling)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.pickled_regularizer(state, Trends()))


def _resolved(weight: Any, divergence: Divergence) -> float:
    number = weight.item() if isinstance(weight, Tensor) and weight.numel() == 1 else weight
    if isinstance(weight, str) and weight == "recommended":
        number = _recommended_weight(divergence)
    expected = 'a finite number of at least 0, such as 0.1, or "recommended"'
    require(is_number(number) and number >= 0, "weight", weight, expected)
    return float(number)


def _recommended_weight(divergence: Divergence) -> float:
    weight, name = divergence.recommended_weight, f"{type(divergence).__name__}.recommended_weight"
    if weight is None:
        raise ValueError(
            f"No weight has been tuned for {divergence!r}. Pass a number, which sweep() can choose. "
            "In a divergence of your own, you can also set the class attribute recommended_weight."
        )
    require(is_number(weight) and weight >= 0, name, weight, "a finite number of at least 0, or None")
    return float(weight)


def _say_what_the_prior_does(divergence: Divergence | None) -> None:
    if divergence is None:
        warnings.warn(
            "The default divergence has no prior to choose, so prior= selects the paper's Adversarial(), which can "
            "harm a model in a long run. Pass divergence=Adversarial() if you mean that, or else leave prior= out.",
            stacklevel=3,
        )
    elif not divergence._reads_the_prior:
        warnings.warn(
            f"{divergence!r} does not pull towards a prior, so prior= changes only the distance that stats() reports. "
            "Leave it out, or choose Adversarial(), Quantile() or SampleQuantile().",
            stacklevel=3,
        )


def _check_layer(layer: object) -> None:
    if layer is not None and not isinstance(layer, nn.Module):
        raise TypeError(
            f"layer must be an nn.Module such as model.layer4, but is a {type(layer).__name__}. "
            "To regularize a tensor, leave the layer out and call reg(features)."
        )
    if isinstance(layer, nn.ModuleList | nn.ModuleDict) and type(layer).forward is nn.Module.forward:
        raise TypeError(f"A {type(layer).__name__} is never called. Pass one of its layers, such as layers[-1].")


def _one_mask_each(passes: list[Reduced], mask: Mask) -> Sequence[object]:
    if isinstance(mask, list | tuple) and not isinstance(mask, Sequences):
        if len(mask) != len(passes):
            raise MaskError(f"Got a list of {len(mask)} masks for {len(passes)} passes. Give one tensor a pass.")
        return mask
    if isinstance(mask, Tensor | Sequences) and mask.shape and len(passes) > 1:
        rows = [len(tensor) for tensor in map(tensor_of, passes) if tensor is not None and tensor.dim()]
        if len(rows) == len(passes) and mask.shape[0] == sum(rows):  # one batch, split over replicas
            return mask.split(rows)
    return [mask] * len(passes)
