"""Adversarial Discriminative Domain Adaptation (Tzeng et al., 2017), with an optional uniformity regularizer."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from uniform_prior._migrations import adda_state, pickled_adda
from uniform_prior._support.autocast import autocast_dtype, without_autocast
from uniform_prior._support.checks import is_count, is_integer, is_number, require, require_betas
from uniform_prior._support.copying import copy_without_graphs
from uniform_prior._support.seeds import derive_seed
from uniform_prior.adapters._updates import Buffers, PreciseAdam, all_finite, finite_gradients
from uniform_prior.features.capture import NoPassError
from uniform_prior.regularizer import UniformityRegularizer

__all__ = ["Adda"]

_FORMAT = 2
_SOURCE, _TARGET = 0, 1


class Adda:
    """Adapts a trained encoder to a new domain without labels, by Adversarial Discriminative Domain Adaptation.

    It trains `encoder` in place, until a discriminator takes its outputs on target data for its former outputs on
    source data. The aim is that a classifier trained on those former outputs then works on the target data too.

    Only parameters that require gradients adapt, and in train mode so do batch-norm statistics. Autocast needs no
    `GradScaler`. bfloat16 weights are updated through float32 copies, and float16 weights are refused.

    Args:
        encoder: Trained on the source data, and already on its device. It stays in the mode that you set.
        regularizer: Added to the encoder's loss on the target data. It hooks a layer of `encoder`, or has no layer
            and then gets the encoder's output.
        lr: The learning rate of the two Adam optimizers, the encoder's and the discriminator's.
        discriminator_lr: A rate for the discriminator alone, which leaves `lr` to the encoder.
        betas: The betas of both optimizers.
        hidden: The widths of the discriminator's hidden layers.
        seed: Of the discriminator's initial weights. `None` takes `torch.initial_seed()`.

    Attributes:
        source_encoder: A frozen copy of `encoder` as it was, in eval mode.

    Examples:
        >>> import torch
        >>> from uniform_prior.adapters.adda import Adda
        >>> encoder, source = torch.nn.Linear(8, 4), torch.randn(64, 8)
        >>> target = source + 3  # a new domain
        >>> adda = Adda(encoder, lr=0.005, hidden=(32,))
        >>> for _ in range(100):
        ...     stats = adda.step(source, target)
        >>> goal = adda.source_encoder(source).mean(0)
        >>> before, after = (torch.dist(net(target).mean(0), goal).item() for net in (adda.source_encoder, encoder))
        >>> after < before / 2
        True
    """

    def __init__(
        self,
        encoder: nn.Module,
        *,
        regularizer: UniformityRegularizer | None = None,
        lr: float = 2e-4,
        discriminator_lr: float | None = None,
        betas: tuple[float, float] = (0.5, 0.999),
        hidden: Sequence[int] = (500, 500),
        seed: int | None = None,
    ) -> None:
        self._trained = _trainable_parameters(encoder)
        require(is_number(lr) and lr > 0, "lr", lr, "a positive number")
        rate = lr if discriminator_lr is None else discriminator_lr
        require(is_number(rate) and rate > 0, "discriminator_lr", rate, "a positive number or None")
        require_betas(betas)
        widths = isinstance(hidden, Sequence) and all(map(is_count, hidden))
        require(widths, "hidden", hidden, "a sequence of positive integers, such as (500, 500)")
        require(seed is None or is_integer(seed), "seed", seed, "an integer or None")
        fits = regularizer is None or isinstance(regularizer, UniformityRegularizer)
        require(fits, "regularizer", regularizer, "a UniformityRegularizer or None")
        self.encoder, self.regularizer = encoder, regularizer
        self.source_encoder = _frozen_copy(encoder)
        self._hidden = tuple(map(int, hidden))
        self._seed = torch.initial_seed() if seed is None else int(seed)
        self._optimizer = PreciseAdam(self._trained, lr=float(lr), betas=(float(betas[0]), float(betas[1])))
        self._discriminator_lr = float(rate)
        self._discriminator: _Discriminator | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickled_adda(state))

    def step(self, source: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Update the encoder and the discriminator on a batch of inputs from each domain.

        Returns `encoder_loss` (without the regularizer), `discriminator_loss` and `discriminator_accuracy`. They are
        detached scalars on the encoder's device. A step that meets NaN or infinity changes nothing, and warns.
        """
        if not torch.is_grad_enabled():
            raise RuntimeError("Adda.step() trains, so it needs gradients. Call it outside no_grad and inference_mode.")
        _check_batch(source, "source")
        _check_batch(target, "target")
        # Inside autocast, its cache would serve weights from before an update, or cast without gradients.
        torch.clear_autocast_cache()
        buffers, updated = Buffers(self.encoder), False
        try:
            stats, updated = self._try_step(source, target, buffers)
        finally:
            torch.clear_autocast_cache()
            if not updated:
                buffers.restore()
            if self.regularizer is not None and not updated:
                self.regularizer.discard()
        if not updated:
            warnings.warn(
                "Adda skipped a step whose features or gradients were not finite. Look for NaN, infinity or huge "
                "values in the batches. Under float16 autocast, use bfloat16.",
                stacklevel=2,
            )
        return stats

    def _try_step(self, source: Tensor, target: Tensor, buffers: Buffers) -> tuple[dict[str, Tensor], bool]:
        """The figures, and whether the networks were updated."""
        with torch.no_grad():
            source_features = _flattened(self.source_encoder(source))
            if target.shape[1:] != source.shape[1:]:
                # Found here, a wrong size leaves nothing behind in the encoder or the regularizer.
                _check_width(_flattened(self.source_encoder(target[:1])), source_features.shape[1])
        discriminator = self._discriminator or self._new_discriminator(source_features.shape[1])
        _check_width(source_features, discriminator.width)
        if self.regularizer is not None:
            self.regularizer.discard()  # passes from before the step, such as scoring without no_grad
        output = self.encoder(target)
        target_features = _flattened(output)

        with without_autocast(output.device):
            logits = discriminator(torch.cat([source_features, target_features]))
            on_source, on_target = logits.split([len(source_features), len(target_features)])
            stats = {
                "encoder_loss": _encoder_loss(on_target),
                "discriminator_loss": _discriminator_loss(on_source, on_target),
                "discriminator_accuracy": _accuracy(on_source, on_target),
            }
        # Checked before the regularizer learns from these features.
        sound = all_finite([source_features, target_features, logits, *buffers.changes()])
        updated = sound and self._update(discriminator, stats, self._penalty(output))
        return {name: value.detach() for name, value in stats.items()}, updated

    def _update(self, discriminator: "_Discriminator", losses: dict[str, Tensor], penalty: Tensor | float) -> bool:
        """Both networks or neither."""
        weights = list(discriminator.parameters())
        trained = [parameter for parameter in self._trained if parameter.requires_grad]
        device = losses["encoder_loss"].device
        scaled = autocast_dtype(device) == torch.float16
        with without_autocast(device):  # which would also reach into the discriminator's backward pass
            of_weights = finite_gradients(losses["discriminator_loss"], weights, keep_graph=True)
            of_trained = finite_gradients(losses["encoder_loss"] + penalty, trained, scaled=scaled)
        if of_weights is None or of_trained is None:
            return False
        self._discriminator = discriminator
        self._optimizer.zero_grad()
        for parameter, gradient in zip([*weights, *trained], [*of_weights, *of_trained], strict=True):
            parameter.grad = gradient
        discriminator.optimizer.step()
        self._optimizer.step()
        self._optimizer.zero_grad()  # or another optimizer of the encoder would apply these gradients again
        return True

    def state_dict(self) -> dict[str, Any]:
        """Both encoders, the discriminator, the optimizers and the regularizer. It loads with `weights_only=True`."""
        state = {"format": _FORMAT, "seed": self._seed, "hidden": list(self._hidden)}
        state["discriminator_lr"] = self._discriminator_lr
        if self._discriminator is not None:
            state["width"] = self._discriminator.width
        return state | {name: part.state_dict() for name, part in self._parts().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state_dict()`. A state that does not fit raises an error and changes nothing."""
        state = adda_state(state)
        if (found := state.get("format") if isinstance(state, Mapping) else None) != _FORMAT:
            raise ValueError(
                f"Expected the state of an Adda in format 1 or {_FORMAT}, got format {found}. "
                "Pass what Adda.state_dict() returned, and upgrade uniform-prior if that is newer."
            )
        if tuple(state["hidden"]) != self._hidden:
            raise ValueError(f"The state was saved with hidden={tuple(state['hidden'])}. Build the Adda with that.")
        if ("regularizer" in state) != (self.regularizer is not None):
            how = "with" if "regularizer" in state else "without"
            raise ValueError(f"The state was saved {how} a regularizer. Build the Adda {how} one.")
        before = copy.deepcopy(self.state_dict())
        try:
            self._load(state)
        except Exception:
            self._load(before)
            raise

    def _load(self, state: Mapping[str, Any]) -> None:
        self._seed, self._discriminator_lr = state["seed"], state["discriminator_lr"]
        self._discriminator = self._new_discriminator(state["width"]) if "width" in state else None
        for name, part in self._parts().items():
            part.load_state_dict(copy.deepcopy(state[name]))  # an optimizer would share the state's tensors

    def _parts(self) -> dict[str, Any]:
        parts: dict[str, Any] = {
            "encoder": self.encoder,
            "source_encoder": self.source_encoder,
            "optimizer": self._optimizer,
        }
        if self._discriminator is not None:
            parts |= {"discriminator": self._discriminator, "discriminator_optimizer": self._discriminator.optimizer}
        if self.regularizer is not None:
            parts["regularizer"] = self.regularizer
        return parts

    def _penalty(self, output: Tensor) -> Tensor | float:
        if self.regularizer is None:
            return 0.0
        if not self.regularizer.has_layer:
            return self.regularizer(output)
        try:
            return self.regularizer()
        except NoPassError as error:
            raise RuntimeError(
                "The regularizer got no features from the encoder. Create it without a layer, or hook one that the "
                "encoder calls: before compiling, and outside reentrant checkpointing and reg.paused()."
            ) from error

    def _new_discriminator(self, width: int) -> "_Discriminator":
        adam = {"lr": self._discriminator_lr, "betas": self._optimizer.param_groups[0]["betas"]}
        return _Discriminator(width, self._hidden, self._seed, like=self._trained[0], adam=adam)


def _discriminator_loss(on_source: Tensor, on_target: Tensor) -> Tensor:
    """ADDA's L_advD, halved: tell the domains apart, with equal weight however large their batches are."""
    return (_loss_as(_SOURCE, on_source) + _loss_as(_TARGET, on_target)) / 2


def _encoder_loss(on_target: Tensor) -> Tensor:
    """ADDA's L_advM, with inverted labels: have target features taken for source features."""
    return _loss_as(_SOURCE, on_target)


def _accuracy(on_source: Tensor, on_target: Tensor) -> Tensor:
    return ((on_source.argmax(1) == _SOURCE).float().mean() + (on_target.argmax(1) == _TARGET).float().mean()) / 2


def _loss_as(domain: int, logits: Tensor) -> Tensor:
    return cross_entropy(logits, torch.full((len(logits),), domain, device=logits.device))


class _Discriminator(nn.Module):
    def __init__(self, width: int, hidden: Sequence[int], seed: int, *, like: Tensor, adam: Mapping[str, Any]) -> None:
        super().__init__()
        self.width, self._dtype = width, torch.promote_types(like.dtype, torch.float32)
        generator = torch.Generator().manual_seed(derive_seed(seed, "adda"))
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([width, *hidden, 2]):
            linear = nn.utils.skip_init(nn.Linear, inputs, outputs)
            nn.init.xavier_uniform_(linear.weight, generator=generator)
            nn.init.zeros_(linear.bias)
            layers += [linear, nn.ReLU()]
        self.layers = nn.Sequential(*layers[:-1]).to(like.device, self._dtype)
        self.optimizer = torch.optim.Adam(self.parameters(), **adam)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features.to(self._dtype))


def _trainable_parameters(encoder: nn.Module) -> list[nn.Parameter]:
    if not isinstance(encoder, nn.Module):
        raise TypeError(f"Adda takes a torch.nn.Module as its encoder, not {type(encoder).__name__}.")
    if isinstance(encoder, DistributedDataParallel):
        raise TypeError("Adda runs in one process, and its ranks' discriminators would drift. Pass `encoder.module`.")
    trained = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("The encoder has no parameter that requires a gradient. Unfreeze the layers to adapt.")
    if any(parameter.dtype == torch.float16 for parameter in trained):
        raise ValueError("Adam turns float16 weights into NaN. Pass `encoder.float()`, and use autocast with bfloat16.")
    return trained


@torch.no_grad()
def _frozen_copy(encoder: nn.Module) -> nn.Module:
    frozen = copy_without_graphs(encoder)
    for (name, layer), twin in zip(encoder.named_modules(), frozen.modules(), strict=True):
        if "forward" in vars(layer) and vars(twin).get("forward") is layer.forward and list(layer.parameters()):
            raise TypeError(
                f"The forward of {name or 'the encoder'} was replaced by a function, so a copy would still use the "
                "weights that adapt. Define it in a subclass, or bind it with types.MethodType."
            )
    for parameter in frozen.parameters():  # a ScriptModule has no requires_grad_
        parameter.requires_grad_(False)
    return frozen.eval()


def _check_batch(batch: object, domain: str) -> None:
    if not isinstance(batch, Tensor):
        raise TypeError(f"Pass the {domain} batch as one tensor, without its labels, not as a {type(batch).__name__}.")
    if batch.ndim == 0 or batch.numel() == 0:
        raise ValueError(f"Expected a non-empty {domain} batch, got the shape {tuple(batch.shape)}.")


def _check_width(features: Tensor, width: int) -> None:
    if features.shape[1] != width:
        raise ValueError(
            f"The encoder's output changed from {width} to {features.shape[1]} features an input. "
            "Resize the inputs of both domains to one size, or end the encoder with a pooling layer."
        )


def _flattened(output: object) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError(f"The encoder returned a {type(output).__name__}. Wrap it in a module that returns a tensor.")
    return output.reshape(len(output), -1)
