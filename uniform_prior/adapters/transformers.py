"""A Hugging Face `Trainer` that adds the regularizer's term, logs it and checkpoints its state."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from uniform_prior.adapters._trainer import KeepsRegularizer, derive_trainer
from uniform_prior.features.sequences import Sequences
from uniform_prior.regularizer import UniformityRegularizer

__all__ = ["UniformityTrainer"]  # noqa: F822  (built on first use, by __getattr__)


class _Regularized(KeepsRegularizer):
    """A `transformers.Trainer` that adds the regularizer's term to the loss, logs it and checkpoints its state.

    Padding does not count, and a packed batch gives one row a text. To extend another trainer, derive from both:
    `class Mine(UniformityTrainer, Seq2SeqTrainer)`.

    The term is scaled like the task loss under gradient accumulation. To learn how the model scales that, the trainer
    may run the first batch three more times, which changes neither the model nor the random state. Logs gain
    `uniformity/<name>` entries, and checkpoints gain `uniformity_regularizer.pt` unless `save_only_model=True`.

    Args:
        *args: Those of `Trainer`.
        regularizer: It must be hooked on a layer of the model, such as `model.base_model`.
        mask_key: The name of the batch's padding mask for that layer. `"auto"` is `attention_mask`, where a batch has
            one. Under `None` batches are pooled whole.
        **kwargs: Those of `Trainer`.

    Examples:
        >>> from transformers import BertConfig, BertForSequenceClassification, TrainingArguments
        >>> from uniform_prior import UniformityRegularizer
        >>> from uniform_prior.adapters.transformers import UniformityTrainer
        >>> model = BertForSequenceClassification(BertConfig(vocab_size=16, hidden_size=12, num_hidden_layers=1))
        >>> texts = [{"input_ids": [1, token, 2], "labels": token % 2} for token in range(3, 11)]
        >>> args = TrainingArguments("run", max_steps=1, logging_steps=1, report_to="none", use_cpu=True)
        >>> reg = UniformityRegularizer(model.base_model)
        >>> trainer = UniformityTrainer(model, args, train_dataset=texts, regularizer=reg)
        >>> result = trainer.train()  # doctest: +ELLIPSIS
        {'loss': ...}
        >>> "uniformity/acting" in trainer.state.log_history[0]
        True
    """

    def __init__(
        self, *args: Any, regularizer: UniformityRegularizer, mask_key: str | None = "auto", **kwargs: Any
    ) -> None:
        if not isinstance(regularizer, UniformityRegularizer) or not regularizer.has_layer:
            raise TypeError(
                "regularizer= must be a UniformityRegularizer on a layer of the model, "
                "as in UniformityRegularizer(model.base_model)."
            )
        self.regularizer = regularizer
        self.mask_key = mask_key
        super().__init__(*args, **kwargs)
        if any(cls.__module__.startswith("sentence_transformers.") for cls in type(self).__mro__):
            raise TypeError(
                "The trainers of sentence-transformers run several columns a batch. "
                "Use the UniformityTrainer of uniform_prior.adapters.sentence_transformers."
            )
        if mask_key == "auto" and getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            raise ValueError(
                'An encoder-decoder model has two padding masks. Pass mask_key="attention_mask" for a layer of the '
                'encoder, or mask_key="decoder_attention_mask" for one of the decoder.'
            )

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        task_loss = functools.partial(
            super().compute_loss, model, inputs, return_outputs=return_outputs, num_items_in_batch=num_items_in_batch
        )
        if not torch.is_grad_enabled():
            return task_loss()
        sequences, scale = self._sequences(inputs), self._scale_of_task_loss(model, inputs, num_items_in_batch)
        try:
            result = task_loss()
        except BaseException:  # auto_find_batch_size tries again
            self.regularizer.discard()
            raise
        term = self.regularizer(mask=sequences)
        loss = result[0] if return_outputs else result
        loss = loss + scale * term.to(loss.device)
        return (loss, *result[1:]) if return_outputs else loss

    def _sequences(self, inputs: Any) -> Sequences:
        if self.mask_key is None:
            return Sequences()
        if self.mask_key != "auto" and self.mask_key not in inputs:
            raise KeyError(f"mask_key={self.mask_key!r} is not in the batch, which holds {', '.join(inputs)}.")
        return Sequences.for_model(inputs, self.model, "attention_mask" if self.mask_key == "auto" else self.mask_key)

    def _scale_of_task_loss(self, model: nn.Module, inputs: Any, count: Any) -> float:
        """What `compute_loss` returns, as a multiple of the batch's mean loss. The term gets the same factor."""
        shared = 1 / getattr(self, "current_gradient_accumulation_steps", 1)  # set once training runs
        declared = getattr(self, "loss_is_scaled_for_ga", None)
        if declared or (declared is None and self.compute_loss_func is not None):
            return shared
        if count is None or not self.model_accepts_loss_kwargs:
            return 1.0
        if self.args.gradient_accumulation_steps * self.args.world_size * max(self.args.n_gpu, 1) == 1:
            return 1.0
        if not hasattr(self, "_scale_if_count_is_ignored"):
            self._scale_if_count_is_ignored = self._measure_scale(model, inputs, count)
        return self._scale_if_count_is_ignored or shared

    def _measure_scale(self, model: nn.Module, inputs: Any, count: Any) -> int | None:
        """The task loss's factor if the model ignores `num_items_in_batch`, and None if it divides by it.

        The Trainer trusts any model with `**kwargs` to divide. BERT and many others do not, so their loss is summed
        over the accumulated batches and the devices. Only running the model tells the two kinds apart.
        """
        compute_loss, device = super().compute_loss, self.args.device

        def loss_given(count: Any) -> float:
            devices = [] if device.type == "cpu" else [device]
            with torch.no_grad(), torch.random.fork_rng(devices, device_type=device.type):
                return compute_loss(model, dict(inputs), num_items_in_batch=count).mean().item()

        training = model.training
        model.eval()
        mean, scaled, doubled = loss_given(None), loss_given(count), loss_given(2 * count)
        model.train(training)
        torch.clear_autocast_cache()  # it would serve weights that were cast without gradients
        return round(scaled / mean) if mean and math.isclose(scaled, doubled, rel_tol=0.01) else None


def __getattr__(name: str) -> Any:
    if name != "UniformityTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _derived(name)


@functools.cache
def _derived(name: str) -> type:
    return derive_trainer(name, _Regularized, "transformers", "Trainer", extra="transformers")
