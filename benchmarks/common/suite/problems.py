"""Small versions of the paper's four domains. Each regularizes post-ReLU features, as the paper does."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from statistics import fmean

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate

from common.data import ImageSet
from common.distortions import distorted
from common.harness import Batches, Run
from common.harness.randomness import seeded_torch
from common.meta.episodes import Episodes, Shape
from common.nearest_mean import nearest_mean_accuracy
from common.networks import accuracy, as_input, conv_blocks, outputs_of
from common.shift.domains import CORRUPTIONS
from common.suite.settings import Settings
from uniform_prior import Uniformizer
from uniform_prior.tasks import Augmentation

BATCH = 64
SOURCE_DIGITS, VALIDATION_IMAGES, TEST_IMAGES = 1800, 1000, 2000
# Under a shift of domain nothing of the target may choose a setting. These stand in for it, and do not imitate it.
OTHER_HAND = Augmentation(rotation=15, zoom=0.25, shear=0.2, elastic=0.06, thickness=0.6)
OTHER_CAMERA = Augmentation(elastic=0.08, thickness=0.6, colour=0.5)


@dataclass(frozen=True, kw_only=True)
class Problem:
    """`encoder` gives the features, and `head` what `loss` needs. Scores are in percent."""

    encoder: nn.Module
    head: nn.Module
    batch: Callable[[int], tuple[Tensor, Tensor]]
    loss: Callable[[Tensor, Tensor], Tensor]
    validation: Callable[[], float]
    test: Callable[[], float]


def class_loss(run: Run[Settings]) -> Callable[[Tensor, Tensor], Tensor]:
    return partial(cross_entropy, label_smoothing=run.settings.label_smoothing)


def finished(features: Tensor, run: Run[Settings], training: Callable[[], tuple[Tensor, Tensor]]) -> Tensor:
    """Features of new classes as they are scored. Any Uniformizer is fitted on the `training` features and labels."""
    if not run.settings.uniformize or not features.isfinite().all():
        return features
    return Uniformizer().fit(*training())(features)


def digits(run: Run[Settings]) -> Problem:
    """LeNet at half its width, from one digit set to another."""
    source, target = run.data
    shuffled = source["train"].sample(SOURCE_DIGITS + VALIDATION_IMAGES, seed=run.seed)
    encoder = nn.Sequential(
        *(nn.Conv2d(1, 10, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(10, 25, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(400, 256), nn.ReLU()),
    )
    return _shifted_domain(
        run, encoder, 256, shuffled, OTHER_HAND, lambda: target["test"].sample(TEST_IMAGES), optical_digits()
    )


def optical_digits() -> ImageSet:
    """scikit-learn's digits, by Alpaydin and Kaynak: a real domain that is neither source nor target."""
    found = load_digits()
    images = interpolate(torch.from_numpy(found.images[:, None]) * (255 / 16), size=28, mode="bilinear")
    return ImageSet(images.round().to(torch.uint8), torch.from_numpy(found.target).long(), tuple("0123456789"))


def distorted_cifar(run: Run[Settings]) -> Problem:
    cifar = run.data[0]
    return _shifted_domain(
        run,
        *_small_network(3),
        cifar["train"].sample(8000),
        OTHER_CAMERA,
        lambda: distorted(cifar["test"].sample(TEST_IMAGES)),
    )


def degraded_eurosat(run: Run[Settings]) -> Problem:
    """Two thirds of the images train. The rest are scored in grey, blurred and noisy."""
    images = run.data[0]["all"]
    shuffled, third = images.sample(len(images)), len(images) // 3
    scored = shuffled.take(slice(third))
    degraded = [replace(scored, images=change(scored.images)) for change in CORRUPTIONS.values()]
    source = shuffled.take(slice(third, None))
    return _shifted_domain(
        run, *_small_network(3), source, OTHER_CAMERA, lambda: reduce(ImageSet.join, degraded), validation_images=200
    )


def _shifted_domain(
    run: Run[Settings],
    encoder: nn.Module,
    width: int,
    source: ImageSet,
    stand_in: Augmentation,
    target: Callable[[], ImageSet],
    *other_domains: ImageSet,
    validation_images: int = VALIDATION_IMAGES,
) -> Problem:
    held_out = min(validation_images, len(source) // 2)
    training, validation = source.take(slice(held_out, None)), source.take(slice(held_out))
    with seeded_torch(0):
        validation = replace(validation, images=stand_in(validation.images.float()).clamp(0, 255).to(torch.uint8))
    head = nn.Linear(width, len(source.class_names))
    model = nn.Sequential(encoder, head)
    return Problem(
        encoder=encoder,
        head=head,
        batch=_shuffled_batches(training, run),
        loss=class_loss(run),
        validation=lambda: fmean(accuracy(model, split) for split in (validation, *other_domains)),
        test=lambda: accuracy(model, target()),
    )


def few_shot(run: Run[Settings], *, episodic: bool, classes: int | None = None) -> Problem:
    """A prototypical network or a classifier on some training classes, then 5-way 1-shot tasks of unseen ones."""
    sets = run.data[0]
    training = sets["train"]
    if classes is not None:
        order = torch.randperm(len(training.class_names), generator=torch.Generator().manual_seed(0))
        training = training.with_classes(order[:classes].tolist())
    encoder, width = _small_network(training.images.shape[1])
    shape = Shape(min(16, len(training.class_names)), shots=1, queries=3)
    episodes = Episodes(training, shape, run.device)

    def episode(step: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator(run.device).manual_seed(run.seed * run.settings.steps + step)
        return as_input(episodes.images[episodes.draw(1, generator)[0]]), shape.labels(1, run.device)[0]

    def prototypical_loss(features: Tensor, labels: Tensor) -> Tensor:
        gaps = features[shape.ways :, None] - features[: shape.ways]
        return class_loss(run)(-gaps.square().sum(2) / width**0.5, labels[shape.ways :])

    def one_shot(split: str, tasks: int) -> float:
        features = outputs_of(encoder, sets[split].images)
        features = finished(features, run, lambda: (outputs_of(encoder, training.images), training.labels))
        tasks = 5 if run.settings.smoke else tasks
        return nearest_mean_accuracy(features, sets[split].labels, shots=1, tasks=tasks, seed=run.seed)

    return Problem(
        encoder=encoder,
        head=nn.Identity() if episodic else nn.Linear(width, len(training.class_names)),
        batch=episode if episodic else _shuffled_batches(training, run),
        loss=prototypical_loss if episodic else class_loss(run),
        validation=lambda: one_shot("val", 600),
        test=lambda: one_shot("test", 2000),
    )


def _small_network(channels: int) -> tuple[nn.Module, int]:
    """A strided Conv-4 for 28 or 32 pixels, and the width of its features."""
    return nn.Sequential(*conv_blocks(channels, (16, 32, 64, 64), stride=2, ending=[nn.ReLU()]), nn.Flatten()), 256


def _shuffled_batches(split: ImageSet, run: Run[Settings]) -> Callable[[int], tuple[Tensor, Tensor]]:
    images, labels = split.images.to(run.device), split.labels.to(run.device)
    batches = Batches(len(split), BATCH, seed=run.seed, device=run.device)
    return lambda step: (as_input(images[batches[step]]), labels[batches[step]])
