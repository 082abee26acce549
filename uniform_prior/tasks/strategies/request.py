"""What a strategy is asked for, and its way to the images and the model."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from uniform_prior._migrations import pickled_request
from uniform_prior._support.argument_types import Images
from uniform_prior._support.autocast import without_autocast
from uniform_prior._support.checks import is_count, is_integer, require
from uniform_prior._support.global_random import seeded_globals
from uniform_prior.images.augmentation import Augmentation
from uniform_prior.images.line_art import are_strokes
from uniform_prior.images.preparation import Preparation, with_files_changed, yields_image_files
from uniform_prior.images.reading import ImageSource
from uniform_prior.images.views import sample_of
from uniform_prior.tasks.memory import FeatureMemory
from uniform_prior.tasks.search.archive import Archive
from uniform_prior.tasks.search.head import require_finite

PAPER_POOL_SIZE = 90
SMALLEST_POOL_SIZE = 40  # the index memorises fewer images, and then no task has value


class Request:
    """What a strategy's `propose` gets: the size of the task that is wanted, and access to the images and the model.

    The sampler makes one. Make your own to call a strategy without a sampler.

    Args:
        dataset: A tensor of images, a torch `Dataset` or a torchmeta dataset.
        model: The live model. Never change it.
        ways: Classes in a task.
        per_class: A task has exactly this many images of each class. With None, classes may have any size.
        pool_size: Images that one search looks at, as for `DivergentTaskSampler`.
        seed: The same for all tasks, epochs and ranks.
        encoder: Whether the model's output is features even though it ends in a linear layer.

    Examples:
        >>> import torch
        >>> from uniform_prior.tasks import AugmentedViews, Request
        >>> request = Request(torch.rand(50, 1, 12, 12), ways=3, per_class=2)
        >>> task = AugmentedViews().propose(request, torch.Generator().manual_seed(0))
        >>> task.images.shape, task.labels
        (torch.Size([6, 1, 12, 12]), tensor([0, 1, 2, 0, 1, 2]))
    """

    def __init__(
        self,
        dataset: Images,
        model: nn.Module | None = None,
        *,
        ways: int = 5,
        per_class: int | None = None,
        pool_size: int | None = None,
        seed: int = 0,
        encoder: bool = False,
    ) -> None:
        require(is_integer(ways) and ways >= 2, "ways", ways, "an integer of at least 2")
        require(per_class is None or is_count(per_class), "per_class", per_class, "a positive integer or None")
        require(is_integer(seed), "seed", seed, "an integer")
        self._source = self._sized = ImageSource(dataset)
        self._normalise = None
        if model is not None:
            preparation = Preparation.of(model)
            if are_files := yields_image_files(dataset):
                self._sized = ImageSource(with_files_changed(dataset, preparation.resized))
            if preparation.normalise and (are_files or self._source.holds_raw_images()):
                self._normalise = preparation.normalise
        fewest = int(ways * (per_class or 1))
        if pool_size is None:
            wanted = PAPER_POOL_SIZE if per_class is None else max(2 * fewest, SMALLEST_POOL_SIZE)
            pool_size = max(fewest, min(self.dataset_size, wanted))
        require(is_integer(pool_size) and pool_size >= fewest, "pool_size", pool_size, f"an integer, at least {fewest}")
        self.model, self.ways, self.per_class = model, int(ways), per_class and int(per_class)
        self.pool_size, self.seed = int(pool_size), int(seed)
        self._encoder, self._memory = encoder, FeatureMemory(0)
        self._began_before_0_3 = False  # such a run keeps its images as they came, and the views that channels chose

    @property
    def dataset_size(self) -> int:
        """The number of images in the dataset."""
        return len(self._source)

    def even_labels(self) -> Tensor:
        """0, 1, ..., ways - 1, 0, 1, ...: `per_class` rounds of them, or else `pool_size` labels."""
        count = self.pool_size if self.per_class is None else self.ways * self.per_class
        return torch.arange(count, device="cpu") % self.ways

    def choose(self, count: int, generator: torch.Generator) -> list[int]:
        """Distinct random positions in the dataset."""
        valid = is_count(count) and count <= self.dataset_size
        require(valid, "count", count, f"an integer from 1 to the dataset's size, {self.dataset_size}")
        return self._source.choose(count, generator)

    def read(self, positions: Sequence[int] | Tensor, generator: torch.Generator) -> Tensor:
        """The images at these positions, as floats. `generator` seeds the dataset's transforms.

        They are not yet normalized for the model. `features` does that, and so does the sampler with the finished task.
        """
        if isinstance(positions, Tensor) and positions.dtype == torch.bool:
            raise TypeError("request.read takes positions, but got a mask. Pass mask.nonzero().flatten().")
        source = self._source if self._began_before_0_3 else self._sized
        return source.read([int(position) for position in positions], generator)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Distinct random images."""
        return self.read(self.choose(count, generator), generator)

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        """(images, width): what enters the model's head, or an encoder's output. A copy of the model computes them."""
        images = self._normalised(images)
        archive = self._archive(images[:2])
        with without_autocast(archive.device):
            features = archive.features(archive.body[None], images.to(archive.device, archive.dtype)[None])[0]
        require_finite(features)
        return features

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickled_request(state))

    def _normalised(self, images: Tensor) -> Tensor:
        return images if self._began_before_0_3 or self._normalise is None else self._normalise(images)

    def _preset(self, images: Tensor) -> Augmentation:
        """The default views of these images of the dataset."""
        strokes = images.shape[1] == 1 if self._began_before_0_3 else self._holds_strokes
        return Augmentation.for_strokes() if strokes else Augmentation.for_photos()

    @cached_property
    def _holds_strokes(self) -> bool:
        return are_strokes(sample_of(self._sized))

    def _archive(self, example: Tensor, *, backward: bool = False) -> Archive:
        """The model as it is now. `example` is a few images, and `backward` says whether gradients will be taken."""
        if self.model is None:
            raise RuntimeError(
                "The strategy needs the model, but the request has none. Set reads_model = True in the strategy's "
                "class, and pass the model to the sampler or the Request."
            )
        with torch.inference_mode(False), torch.set_grad_enabled(backward), seeded_globals(0):
            return Archive(self.model, example, ways=self.ways, encoder=self._encoder)

    def _memory_for(self, images: int) -> FeatureMemory:
        """The features that earlier tasks left behind. The first strategy that needs room sets its capacity."""
        if images and not self._memory.capacity:
            self._memory = FeatureMemory(images)
        return self._memory
