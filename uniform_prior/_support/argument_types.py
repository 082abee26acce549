"""The kinds of data that the functions take."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from torch import Tensor
from torch.utils.data import Dataset


class Array(Protocol):
    """A NumPy array, a pandas data frame or column, or anything else that NumPy can convert."""

    def __array__(self) -> Any: ...


Features: TypeAlias = Tensor | Array
"""A floating-point matrix of shape (samples, width)."""

Label: TypeAlias = int | bool | str | float | None
"""One sample's class. None, NaN, the empty string and -1 mean that it has no label. Other floats must be whole."""

LabelList: TypeAlias = Tensor | Array | Iterable[Label]
"""One label per sample, all numbers or all strings."""

Images: TypeAlias = Tensor | Array | Dataset[Any] | list[Any] | tuple[Any, ...]
"""A batch of shape (images, channels, height, width), or a dataset or list of images or of (image, label) pairs."""

LayerOutput: TypeAlias = Tensor | Sequence[Any] | Mapping[str, Any]
"""What a layer returns: a tensor, or a tuple or dict that holds one, such as a model output of Transformers."""
