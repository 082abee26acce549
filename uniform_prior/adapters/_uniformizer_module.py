"""A fitted `Uniformizer` in the form that sentence-transformers runs, saves and loads."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from uniform_prior._support.extras import import_extra
from uniform_prior.transfer.uniformizer import Uniformizer

_HUB_OPTIONS = ("subfolder", "token", "cache_folder", "revision", "local_files_only")
_Module: Any = object  # stands for the library's class, which derive_module puts behind the one below


class _HoldsUniformizer(_Module):
    """A fitted `Uniformizer` as the last module of a `SentenceTransformer`.

    Append it to the model. `encode` then returns the `Uniformizer`'s output, and `save` keeps it too. From release 6
    of sentence-transformers, loading such a model needs `trust_remote_code=True`. For a model with two encoders, such
    as CLIP, apply `Uniformizer.for_pairs` to the results of `encode` instead.

    Args:
        uniformizer: Fitted on the model's whole embeddings, without `truncate_dim`.

    Examples:
        >>> from sentence_transformers import SentenceTransformer, models
        >>> from tokenizers import Tokenizer
        >>> from tokenizers.models import BPE
        >>> from uniform_prior import Uniformizer
        >>> from uniform_prior.adapters.sentence_transformers import UniformizerModule
        >>> letters = Tokenizer(BPE({letter: i for i, letter in enumerate("acdgost")}, merges=[]))
        >>> model = SentenceTransformer(modules=[models.StaticEmbedding(letters, embedding_dim=8)], device="cpu")
        >>> texts = "cat cats dog dogs goat goats toad toads coat coast toast taco".split()
        >>> uniform = Uniformizer(width=4).fit(model.encode(texts, convert_to_tensor=True))
        >>> model.append(UniformizerModule(uniform)).encode(texts).shape
        (12, 4)
    """

    config_keys = ("width",)

    def __init__(self, uniformizer: Uniformizer) -> None:
        super().__init__()
        if not isinstance(uniformizer, Uniformizer) or not uniformizer.in_features:
            raise TypeError(
                f"UniformizerModule needs a fitted Uniformizer, but got {uniformizer!r:.60}. "
                "Pass Uniformizer().fit(model.encode(texts, convert_to_tensor=True))."
            )
        self.uniformizer = uniformizer

    @property
    def width(self) -> int | None:
        return None if self.uniformizer.width is None else int(self.uniformizer.width)

    def forward(self, features: dict[str, Any]) -> dict[str, Any]:
        if "sentence_embedding" not in features:
            raise ValueError("UniformizerModule needs one embedding per text. Put it after the model's pooling.")
        features["sentence_embedding"] = self.uniformizer(features["sentence_embedding"])
        return features

    def get_embedding_dimension(self) -> int:
        return self.uniformizer.out_features

    get_sentence_embedding_dimension = get_embedding_dimension  # its name in older releases

    def save(self, output_path: str, *args: Any, safe_serialization: bool = True, **kwargs: Any) -> None:
        self.save_config(output_path)
        self.save_torch_weights(output_path, safe_serialization=safe_serialization)

    @classmethod
    def load(cls, model_name_or_path: str, **options: Any) -> "_HoldsUniformizer":
        hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
        uniformizer = Uniformizer(width=cls.load_config(model_name_or_path, **hub).get("width"))
        state = cls.load_torch_weights(model_name_or_path, **hub)
        uniformizer.load_state_dict({name.removeprefix("uniformizer."): tensor for name, tensor in state.items()})
        return cls(uniformizer)

    def _apply(self, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        # The library casts all modules to the first one's type as it loads them, which would round the fit.
        def without_cast(tensor: Tensor) -> Tensor:
            result = function(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        return super()._apply(without_cast, *args, **kwargs)


def derive_module(name: str, module: str, *, extra: str) -> type:
    """A saved model finds its class as `module.name`, so neither may ever change."""
    import_extra("sentence_transformers", extra=extra)
    home = "base.modules" if find_spec("sentence_transformers.base") else "models"
    base = import_extra(f"sentence_transformers.{home}", extra=extra).Module
    return type(name, (_HoldsUniformizer, base), {"__module__": module, "__doc__": _HoldsUniformizer.__doc__})
