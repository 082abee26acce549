"""Running a model over a loader, to get one row of features an input."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from uniform_prior._support.checks import require
from uniform_prior._support.labels import joined_labels
from uniform_prior._support.modes import in_mode
from uniform_prior._support.peft import without_peft
from uniform_prior._support.wrappers import without_wrappers
from uniform_prior.embedding.batches import Batch
from uniform_prior.embedding.loading import batches_of
from uniform_prior.features.backbone import layer_with_the_features
from uniform_prior.features.hosts import transformers
from uniform_prior.features.hosts.sentence_transformers import is_sentence_model, tokenized
from uniform_prior.features.layout import Layout, ending_of
from uniform_prior.features.pooling import MaskError, Pool, Pooling, Reduced, tensor_of


def embed(
    model: nn.Module,
    batches: Iterable[Any] | Dataset[Any],
    *,
    layer: nn.Module | None = None,
    source: Literal["output", "input"] = "output",
    pool: Pool = "auto",
    progress: bool = True,
) -> tuple[Tensor, Any]:
    """Runs a model over a dataset, and returns the features and the label of each input.

    The model runs in eval mode and without gradients, and is left as it was. Without a `layer`, the features are:

    - for a `SentenceTransformer`, what its `encode` returns;
    - for a model with two towers, such as CLIP, the embedding of the tower that the inputs are for;
    - for a Transformers model that projects or pools by itself, such as DINOv2, that embedding;
    - for BERT, ViT and others whose pooler is an extra, often untrained layer, the mean of the tokens;
    - for any other model, its pooled output.

    Padding never changes the result. Where a mask is not enough to ensure that, as with raw audio, FNet or left-padded
    GPT-2, inputs of each length are run separately, which is slower on a GPU.

    Args:
        model: Any module.
        batches: A loader, a dataset, a tensor, a data frame or a list, which holds batches or single inputs. These may
            be tensors, PIL images, texts for a `SentenceTransformer`, `(input, label)` tuples, or dicts. A dict has
            its label under `label`, `labels` or `target`, and its input under the model's argument names, `image` or
            `text`. Padded inputs need their `attention_mask`. `ImageFiles` and PIL images are resized and normalized
            as the model's library prescribes, whereas your own floating-point tensors are never changed.
        layer: The part of the model to read, as for `UniformityRegularizer`. With `model.get_encoder()`, an
            encoder-decoder such as T5 needs no inputs for its decoder.
        source: Whether to take the layer's `"output"` or its first `"input"`.
        pool: How to reduce maps or tokens to one vector, as for `UniformityRegularizer`.
        progress: Whether to show progress on standard error, once the work has lasted a few seconds.

    Returns:
        `(features, labels)`. The features have the shape (inputs, width), are in at least float32, and lie on the
            inputs' device. The labels are a tensor, an array if they are strings, or None if the data have none.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from uniform_prior import embed
        >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 6 * 6, 10))
        >>> loader = [(torch.rand(2, 3, 8, 8), torch.tensor([4, 7])) for _ in range(3)]
        >>> features, labels = embed(model, loader, layer=model[1])  # its maps are averaged over space
        >>> features.shape, labels
        (torch.Size([6, 16]), tensor([4, 7, 4, 7, 4, 7]))
    """
    _check_arguments(model, layer, source)
    inner = without_wrappers(model)  # compiled code ignores a new hook, and DDP would wait for the other ranks
    extractor = _Extractor(inner, inner if layer is model else layer, source, pool)
    features: list[Tensor] = []
    labels: list[Any] = []
    # Merely starting a DataLoader draws from the global generator.
    with torch.no_grad(), torch.random.fork_rng(devices=[]), in_mode(inner, training=False):
        for batch in batches_of(batches, inner, progress):
            features.append(extractor.rows(batch))
            labels.append(batch.labels)
            _check_latest(features, labels, batch.sizes)
    if not features:
        raise ValueError("batches is empty. A generator serves only once; make a new one, or pass a list or a loader.")
    return torch.cat(features), None if labels[0] is None else joined_labels(labels)


class _Extractor:
    """Runs the model on a batch, and pools the layer's features."""

    def __init__(self, model: nn.Module, layer: nn.Module | None, source: str, pool: Pool) -> None:
        hosted = without_peft(model) is not model or (layer is not model and transformers.is_transformers_model(layer))
        if layer is not None and hosted and source == "output" and not callable(pool):
            layer = layer_with_the_features(layer)
        self.model, self.layer, self.source = model, None if layer is model else layer, source
        self.wants_own_embedding = self.layer is None and pool == "auto"
        inner = without_peft(model)
        named = dict(inner.named_modules())
        path: list[str] = next((name.split(".") for name, part in named.items() if part is self.layer), [])
        # All of an encoder-decoder, but for its encoder, returns the decoder's tokens.
        self.mask_name = "attention_mask" if "encoder" in path else Layout.of(inner).mask_name or "attention_mask"
        around = [named[".".join(path[:length])] for length in range(len(path) + 1)]
        layout = replace(Layout.of(around[-1]), of_images=any(Layout.of(part).of_images for part in around))
        self.pooling = Pooling(pool, layout)
        in_doubt = (layout.convolutional and layout.dense) or any(type(part) is nn.Conv1d for part in model.modules())
        parts = model.modules() if in_doubt and not layout.tokens_last else ()
        self.watched = [part for part in parts if ending_of(part) and not isinstance(part, torch.jit.ScriptModule)]

    def rows(self, batch: Batch) -> Tensor:
        model: Any = self.model
        if batch.has_texts and self.wants_own_embedding:
            options = {"batch_size": batch.texts_a_pass, "convert_to_tensor": True, "show_progress_bar": False}
            return self._kept(model.encode(batch.inputs, **options), batch)
        if batch.has_texts:
            parts = list(tokenized(model, batch.inputs, batch.texts_a_pass))
        else:
            parts = [] if self.pooling.pool == "flatten" else list(transformers.without_padding(model, batch.inputs))
        if not parts:
            return self._run(batch)
        rows = torch.cat([self._run(Batch(dict(inputs))) for _, inputs in parts])
        order = torch.cat([numbers for numbers, _ in parts]).argsort()
        return rows[order] if len(rows) == len(order) else rows  # the caller reports a wrong count

    def _run(self, batch: Batch) -> Tensor:
        sequences = batch.sequences(self.model, self.mask_name)  # first, since a model may change its mask
        passes = self._passes(batch)
        if len(passes) != 1:
            raise RuntimeError(
                f"The layer ran {len(passes)} times on one batch. Choose a layer that the model calls exactly once, "
                "such as a whole block, or model[0] in sentence-transformers. A model compiled in place ignores new "
                "hooks until torch.compiler.reset()."
            )
        reduced, pooling = passes[0]
        try:
            rows = pooling.finish(reduced, sequences)
        except MaskError:
            tokens = tensor_of(reduced)
            if tokens is None or tokens is reduced or sequences is None or sequences.shape == tokens.shape[:2]:
                raise
            rows = pooling.finish(reduced)  # the batch's mask is not for these tokens, but the layer was given one
        return self._kept(rows, batch)

    def _passes(self, batch: Batch) -> list[tuple[Reduced, Pooling]]:
        """The features of each call of the layer, with the pooling that finishes them."""
        passes: list[tuple[Reduced, Pooling]] = []
        layout = self.pooling.layout
        ending = layout.ending

        def note(part: nn.Module, args: Any, output: Any) -> None:
            # Without gradients there is no graph to tell maps from tokens, but the last part that ran does.
            nonlocal ending
            if getattr(output[0] if isinstance(output, tuple) else output, "ndim", 0) >= 3:
                ending = ending_of(part)

        def on_output(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            pooling = replace(self.pooling, layout=replace(layout, ending=ending))
            passes.append((pooling.reduce(output, args, kwargs), pooling))

        def on_input(layer: nn.Module, args: Any, kwargs: Any) -> None:
            on_output(layer, (), None, next(iter([*args, *kwargs.values()]), None))

        with ExitStack() as hooks:
            for part in self.watched:
                hooks.enter_context(part.register_forward_hook(note))
            if self.layer is not None and self.source == "input":
                hooks.enter_context(self.layer.register_forward_pre_hook(on_input, with_kwargs=True))
            elif self.layer is not None:
                hooks.enter_context(self.layer.register_forward_hook(on_output, with_kwargs=True))
            output = batch.run(self.model, self.layer)
        if self.layer is None:
            output = transformers.own_embedding(self.model, output) if self.wants_own_embedding else output
            on_output(self.model, (), batch.inputs if isinstance(batch.inputs, dict) else None, output)
        return passes

    def _kept(self, rows: Tensor, batch: Batch) -> Tensor:
        if self.wants_own_embedding and is_sentence_model(self.model):
            rows = rows.to_dense()[:, : self.model.truncate_dim]
        # A copy, since a view would keep all tokens alive.
        return rows.to(batch.device, torch.promote_types(rows.dtype, torch.float32), copy=True)


def _check_arguments(model: object, layer: object, source: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is a {type(model).__name__}. The order is (model, batches).")
    if layer is not None and not any(layer is module for module in model.modules()):
        raise ValueError(f"layer must be a part of the model, such as model.layer4, but is {layer!r:.60}.")
    require(source in ("output", "input"), "source", source, '"output" or "input"')
    if source == "input" and (layer is None or layer is model):
        raise ValueError('source="input" needs a layer inside the model, such as layer=model.fc.')


def _check_latest(features: list[Tensor], labels: list[Any], sizes: list[int]) -> None:
    (rows, width), given, batch = features[-1].shape, labels[-1], f"Batch {len(features) - 1}"
    if rows not in sizes:
        raise ValueError(
            f"{batch} has {sizes[0]} inputs, but gave {rows} embeddings. Choose a layer or a pool= that keeps "
            "one embedding per input, and leave out texts that are all padding."
        )
    if width != features[0].shape[1]:
        raise ValueError(
            f"{batch} gave features of width {width}, and the first {features[0].shape[1]}. "
            "Choose a pool= whose width does not follow the input's size."
        )
    shapes = [None if part is None else (len(part), *getattr(part, "shape", ())[1:]) for part in (given, labels[0])]
    expected = None if shapes[1] is None else (rows, *shapes[1][1:])
    if shapes[0] != expected:
        raise ValueError(
            f"{batch} has labels of shape {shapes[0]}, where {expected} was expected. "
            "Give every batch one label an input, or give none."
        )
