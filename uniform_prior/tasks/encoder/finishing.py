"""What follows training. None of it raises an error, since that would lose the encoder."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uniform_prior._support.distributed import rank, world_size
from uniform_prior._support.modes import in_mode
from uniform_prior._support.randomness import generator_from
from uniform_prior.features.hosts.transformers import own_embedding
from uniform_prior.features.layout import Layout
from uniform_prior.features.pooling import Pooling
from uniform_prior.images.reading import ImageSource
from uniform_prior.tasks.encoder.network import ConvEncoder
from uniform_prior.transfer.uniformizer import SAMPLE_SIZE, Uniformizer

_LEAST_SPREAD = 1e-3  # the root mean square distance of unit rows from their mean
_FEWEST_DIRECTIONS = 1.5


def features_of(network: nn.Module, images: Tensor) -> Tensor:
    """Pooled as `embed` pools them."""
    pooling, like = Pooling("auto", Layout.of(network)), next(network.parameters())
    output = network(images.to(like.device, like.dtype))
    return pooling.finish(pooling.reduce(own_embedding(network, output)))


def finish(network: nn.Module, source: ImageSource, sample: Tensor, batch_size: int) -> None:
    """Looks for a collapse, and ends a `ConvEncoder` with a fitted `Uniformizer`."""
    with torch.no_grad(), in_mode(network, training=False):
        if isinstance(network, ConvEncoder):
            network.uniformizer = Uniformizer()  # an earlier fit no longer holds
        with _only_warning("its features could not be checked"):
            _warn_of_collapse(torch.cat([features_of(network, batch) for batch in sample.split(batch_size)]))
        if isinstance(network, ConvEncoder):
            positions, batches = source.choose(min(len(source), SAMPLE_SIZE), generator_from("fitted")), []
            with _only_warning("its Uniformizer gets fewer images"):  # apart, or other ranks would wait for this one
                for batch in source.batches(positions[rank() :: world_size()], batch_size):
                    batches.append(features_of(network, batch))
            with _only_warning("it has no Uniformizer"):
                network.uniformizer.fit(batches or [features_of(network, sample)])


@contextmanager
def _only_warning(consequence: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # from the user's dataset or encoder, so of any kind
        warnings.warn(f"The encoder is trained, but {consequence}: {error}", stacklevel=5)


def _warn_of_collapse(features: Tensor) -> None:
    """`features` are those of distinct images, as (rows, width)."""
    directions = F.normalize(features.cpu().double())
    deviations = directions - directions.mean(0)
    likeness = deviations @ deviations.T / len(deviations)
    if likeness.trace().sqrt() < _LEAST_SPREAD:
        symptom = "all images get nearly the same features"
    elif likeness.trace().square() / likeness.square().sum() < _FEWEST_DIRECTIONS:  # the participation ratio
        symptom = "the features vary along hardly more than one direction"
    else:
        return
    warnings.warn(
        f"The encoder has collapsed: {symptom}. Lower lr or the regularizer's weight, end the encoder without a ReLU, "
        "softmax or classifier, and check with show_views that the views still resemble their images.",
        stacklevel=4,
    )
