"""The regularizer in the losses and the trainer of sentence-transformers, and the `Uniformizer` in its models."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from uniform_prior._support.wrappers import without_wrappers
from uniform_prior.adapters._gradient_cache import with_term
from uniform_prior.adapters._trainer import KeepsRegularizer, derive_trainer
from uniform_prior.adapters._uniformizer_module import derive_module
from uniform_prior.regularizer import UniformityRegularizer

# The last two are built on first use, by __getattr__.
__all__ = ["RegularizedLoss", "UniformityTrainer", "UniformizerModule"]  # noqa: F822

_EXTRA = "sentence-transformers"


class RegularizedLoss(nn.Module):
    """A loss of sentence-transformers plus the regularizer's term, for a training loop of your own.

    It is called just as `loss` is. The term covers all columns of the batch as one, also under a cached loss. Make this
    the outermost wrapper, around `MatryoshkaLoss` and its kin.

    Args:
        model: The `SentenceTransformer`.
        loss: The loss to wrap.
        regularizer: One without a layer acts on the model's embeddings.

    Examples:
        >>> from sentence_transformers import SentenceTransformer, losses, models
        >>> from tokenizers import Tokenizer
        >>> from tokenizers.models import BPE
        >>> from uniform_prior import UniformityRegularizer
        >>> from uniform_prior.adapters.sentence_transformers import RegularizedLoss
        >>> letters = Tokenizer(BPE({letter: i for i, letter in enumerate("acdgost")}, merges=[]))
        >>> model = SentenceTransformer(modules=[models.StaticEmbedding(letters, embedding_dim=8)], device="cpu")
        >>> plain = losses.MultipleNegativesRankingLoss(model)
        >>> criterion = RegularizedLoss(model, plain, UniformityRegularizer())
        >>> columns = [model.tokenize(["cat", "dog"]), model.tokenize(["cats", "dogs"])]
        >>> criterion(columns, None).item() == plain(columns, None).item()  # nothing has collapsed
        True
    """

    def __init__(self, model: nn.Module, loss: nn.Module, regularizer: UniformityRegularizer) -> None:
        super().__init__()
        _check_regularizer(regularizer)
        if not isinstance(model, nn.Module) or not isinstance(without_wrappers(model), nn.Sequential):
            raise TypeError(
                f"model must be a SentenceTransformer, but is a {type(model).__name__}. "
                "The order is RegularizedLoss(model, loss, regularizer)."
            )
        _refuse_second_count(loss, regularizer)
        self.model, self.loss, self.regularizer = model, loss, regularizer

    def forward(self, sentence_features: Iterable[dict[str, Tensor]], labels: Tensor | None = None) -> Any:
        task_loss = functools.partial(self.loss, sentence_features, labels)
        return with_term(without_wrappers(self.model), self.regularizer, task_loss)


class _Regularized(KeepsRegularizer):
    """A `SentenceTransformerTrainer` that adds the regularizer's term to every loss, logs it and checkpoints its state.

    Args:
        *args: Those of `SentenceTransformerTrainer`.
        regularizer: Hook it on the pooling, which is usually `model[1]`. One without a layer acts on the embeddings.
        **kwargs: Those of `SentenceTransformerTrainer`.

    Examples:
        >>> from datasets import Dataset
        >>> from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments, losses, models
        >>> from tokenizers import Tokenizer
        >>> from tokenizers.models import BPE
        >>> from uniform_prior import UniformityRegularizer
        >>> from uniform_prior.adapters.sentence_transformers import UniformityTrainer
        >>> letters = Tokenizer(BPE({letter: i for i, letter in enumerate("acdgost")}, merges=[]))
        >>> model = SentenceTransformer(modules=[models.StaticEmbedding(letters, embedding_dim=8)], device="cpu")
        >>> pairs = Dataset.from_dict({"anchor": ["cat", "dog"], "positive": ["cats", "dogs"]})
        >>> args = SentenceTransformerTrainingArguments("run", logging_steps=1, report_to="none", use_cpu=True)
        >>> loss = losses.MultipleNegativesRankingLoss(model)
        >>> trainer = UniformityTrainer(model, args, pairs, loss=loss, regularizer=UniformityRegularizer())
        >>> result = trainer.train()  # doctest: +ELLIPSIS
        {'loss': ...}
        >>> "uniformity/acting" in trainer.state.log_history[0]
        True
    """

    def __init__(self, *args: Any, regularizer: UniformityRegularizer, **kwargs: Any) -> None:
        _check_regularizer(regularizer)
        self.regularizer = regularizer
        super().__init__(*args, **kwargs)
        for loss in self.loss.values() if isinstance(self.loss, dict) else [self.loss]:
            _refuse_second_count(loss, regularizer)

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        task_loss = functools.partial(super().compute_loss, model, inputs, num_items_in_batch=num_items_in_batch)
        loss = with_term(without_wrappers(model), self.regularizer, task_loss)
        return (loss, {}) if return_outputs else loss  # the library's losses have no outputs


def _check_regularizer(regularizer: object) -> None:
    if not isinstance(regularizer, UniformityRegularizer):
        raise TypeError(
            f"regularizer must be a UniformityRegularizer, but is a {type(regularizer).__name__}. "
            "For the pooled embeddings: UniformityRegularizer(model[1])."
        )


def _refuse_second_count(loss: object, regularizer: UniformityRegularizer) -> None:
    parts = loss.modules() if isinstance(loss, nn.Module) else ()
    if any(isinstance(part, RegularizedLoss) and part.regularizer is regularizer for part in parts):
        raise ValueError("This regularizer is already inside the loss, so it would count twice. Pass the plain loss.")


@functools.cache
def _trainer() -> type:
    base = ("sentence_transformers", "SentenceTransformerTrainer")
    return derive_trainer("UniformityTrainer", _Regularized, *base, extra=_EXTRA)


@functools.cache
def _module() -> type:
    return derive_module("UniformizerModule", __name__, extra=_EXTRA)


_DERIVED: dict[str, Callable[[], type]] = {"UniformityTrainer": _trainer, "UniformizerModule": _module}


def __getattr__(name: str) -> Any:
    if name not in _DERIVED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _DERIVED[name]()
