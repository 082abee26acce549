"""`train_encoder`: the choices around the training loop."""

import os
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from uniform_prior._support.argument_types import Images
from uniform_prior._support.checks import is_count, is_integer, is_number, require
from uniform_prior._support.distributed import on_first_rank, world_size
from uniform_prior._support.global_random import seeded_globals
from uniform_prior._support.modes import in_mode
from uniform_prior._support.precision import wide_default_dtype
from uniform_prior._support.progress import with_progress
from uniform_prior._support.randomness import generator_from
from uniform_prior._support.seeds import derive_seed
from uniform_prior._support.wrappers import without_wrappers
from uniform_prior.images.augmentation import Augment, Augmentation
from uniform_prior.images.files import ImageFiles
from uniform_prior.images.line_art import are_strokes
from uniform_prior.images.preparation import Preparation, record_size, with_files_changed, yields_image_files
from uniform_prior.images.reading import ImageSource, count_distinct
from uniform_prior.images.views import augment_for, sample_of
from uniform_prior.tasks.encoder.checkpoint import Checkpoint
from uniform_prior.tasks.encoder.finishing import features_of, finish
from uniform_prior.tasks.encoder.identity import Identity, describe_images, describe_model, describe_views
from uniform_prior.tasks.encoder.learner import Learner
from uniform_prior.tasks.encoder.network import ConvEncoder
from uniform_prior.tasks.encoder.pretrained import gentle_rate, is_pretrained
from uniform_prior.tasks.encoder.ranks import best_device, join_ranks
from uniform_prior.tasks.sampler import DivergentTaskSampler
from uniform_prior.tasks.strategies.augmented_views import AugmentedViews
from uniform_prior.transfer.uniformizer import MIN_ROWS

_OUR_RATE, _RATE_FOR_OTHERS = 5e-3, 1e-3
_MOST_BYTES_HELD = 2**29
_FEWEST_FEATURES = 8


def train_encoder(
    images: Images,
    encoder: nn.Module | None = None,
    steps: int = 1500,
    seed: int = 0,
    *,
    augment: Augment | None = None,
    batch_size: int = 64,
    lr: float | None = None,
    pretrained: bool | None = None,
    regularizer: nn.Module | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    save_every: int = 100,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> nn.Module:
    """Trains an image encoder without labels, for few-shot learning and search, and returns it.

    The encoder learns to tell augmented views of one image from those of others, as in SimCLR. It needs at least 10
    different images, and hundreds to learn much. For photographs, a frozen pretrained backbone is far better than an
    encoder that is trained from scratch.

    `ImageFiles` that fit in 512 MiB are decoded once, so a damaged file is reported before training starts. Weights
    that become NaN raise an error and are restored, and features that have collapsed give a warning. It trains in
    bfloat16 under that autocast, and otherwise in at least float32.

    Args:
        images: `ImageFiles`, a tensor of shape (images, channels, height, width), or a dataset of tensors or PIL
            images of one size. Labels are ignored.
        encoder: Any module from images to features. It is trained in place and keeps its mode, and its frozen parts
            run in eval mode. As in `embed`, files, PIL images and `uint8` images are normalized for it, and
            `ImageFiles` without a `size` are read at the one that it expects. The default is a new `ConvEncoder`,
            returned in eval mode.
        steps: The number of Adam steps, with a warm-up and a cosine schedule. 0 gives an untrained baseline.
        seed: The seed of every random choice. The global generators are left alone.
        augment: A function from a batch of images to views of them. By default, line drawings get
            `Augmentation.for_strokes()` and other images `Augmentation.for_photos()`. `show_views` draws the result.
        batch_size: The number of images per step in each process. The encoder sees two views of each.
        lr: The peak learning rate. The default is 5e-3 for a new `ConvEncoder`, and 1e-3 for any other new encoder.
            For a pretrained one it is 0.2% of a typical weight, divided by `steps` or by 25, whichever is more.
        pretrained: Whether the encoder has been trained before. It then keeps its batch-norm statistics, and the
            image size that its library prescribes. By default this is read from the weights. A new head counts as new
            behind a frozen backbone, and as pretrained behind a pretrained backbone that is trained too.
        regularizer: A `UniformityRegularizer`. One without a layer gets the features that the loss sees.
        checkpoint: A file from which the same call resumes, ending as if it had never stopped. A file that is damaged,
            in use, or from a run with other images or settings is refused and left as it is. Three changes go
            unnoticed: other initial weights, a few changed images among more than 512 MiB, and a change to an
            augmentation that has a random generator of its own.
        save_every: The number of steps between checkpoints.
        device: Where to train, and to leave the encoder. The default is your encoder's device. A new one goes to the
            images' accelerator, or else to CUDA, MPS or the CPU, in that order.
        progress: Whether to show progress on standard error, once the work has lasted a few seconds.

    Examples:
        >>> import torch
        >>> from uniform_prior import NearestMean, train_encoder
        >>> images = torch.rand(40, 1, 12, 12)  # or ImageFiles(folder)
        >>> encoder = train_encoder(images, steps=3, device="cpu")  # a real run keeps the default steps
        >>> classifier = NearestMean().fit(encoder(images[:3]), labels=[0, 1, 2])  # one example a class
        >>> classifier.predict(encoder(images[:3] + 0.01 * torch.randn(3, 1, 12, 12)))
        tensor([0, 1, 2])
    """
    _check_options(steps, seed, batch_size, lr, save_every)
    _check_modules(encoder, regularizer)
    require(pretrained is None or isinstance(pretrained, bool), "pretrained", pretrained, "True, False or None")
    require(encoder is not None or not pretrained, "pretrained", pretrained, "False or None unless you pass an encoder")
    steps, seed, batch_size = int(steps), int(seed), int(batch_size)  # a checkpoint cannot hold NumPy's numbers
    with torch.inference_mode(False), torch.enable_grad(), wide_default_dtype():
        preparation = None
        if encoder is not None and (yields_image_files(images) or ImageSource(images).holds_raw_images()):
            preparation = Preparation.of(encoder)
            images = with_files_changed(images, preparation.resized)
        source, shown = ImageSource(images), progress and int(os.environ.get("RANK", 0)) == 0
        sample = sample_of(source)
        _require_variety(sample)
        augment, ways = augment_for(sample, augment), min(batch_size, len(source))
        device = join_ranks(torch.device(device) if device is not None else _device_for(images, encoder))
        encoder = _new_encoder(sample, augment, seed) if encoder is None else encoder
        network = without_wrappers(encoder).to(device)
        normalise = None if preparation is None else preparation.normalise
        prepared = sample if normalise is None else normalise(sample)
        _try_out(network, prepared[:2], seed)
        fits = isinstance(images, Tensor) or len(source) * sample[0].nbytes <= _MOST_BYTES_HELD
        if isinstance(images, ImageFiles) and fits:
            images = _decoded(source, sample[0], shown).to(device)
        held = ImageSource(images)

        rate, saved = float(lr or (_OUR_RATE if isinstance(network, ConvEncoder) else _RATE_FOR_OTHERS)), None
        if checkpoint is not None:
            settings: dict[str, Any] = {"steps": steps, "seed": seed, "batch_size": ways, "lr": rate}
            settings |= {"the default lr": "used" if lr is None else "not used", "pretrained": pretrained}
            settings |= {"the number of ranks": world_size()} | describe_model(network, regularizer)
            settings |= describe_images(source, sample, held if fits else None, shown=shown)
            settings |= describe_views(augment, next(held.batches(range(ways), ways)), normalise)
            saved = Checkpoint(Path(checkpoint).expanduser().resolve(), Identity(settings, images, sample))
        if steps:
            strategy = AugmentedViews(augment=augment)
            tasks = DivergentTaskSampler(
                images, None, ways=ways, test_shots=1, num_tasks=steps, strategy=strategy, seed=seed
            )
            title = f"train_encoder, views for {kind}" if (kind := _preset_name(augment)) else "train_encoder"
            for_the_loss = network._last_block if isinstance(network, ConvEncoder) else partial(features_of, network)
            if pretrained is None:
                pretrained = on_first_rank(partial(is_pretrained, network))
            if pretrained and lr is None:
                rate = on_first_rank(partial(gentle_rate, network, steps))
            learner = Learner(network, for_the_loss, normalise, tasks, rate, pretrained, regularizer, seed)
            with nullcontext() if saved is None else saved.locked():
                learner.run(saved, save_every, title=title, shown=shown)
            if preparation is not None and not (learner.pretrained and preparation.transform):
                record_size(network, tuple(sample.shape[2:]))
        finish(network, held, prepared, ways)
    return encoder


def _check_options(steps: int, seed: int, batch_size: int, lr: float | None, save_every: int) -> None:
    require(is_integer(steps) and steps >= 0, "steps", steps, "an integer of at least 0")
    require(is_integer(seed), "seed", seed, "an integer")
    require(is_integer(batch_size) and batch_size >= 2, "batch_size", batch_size, "an integer of at least 2")
    require(lr is None or (is_number(lr) and lr > 0), "lr", lr, "a number above 0, or None")
    require(is_count(save_every), "save_every", save_every, "a positive integer")


def _check_modules(encoder: object, regularizer: object) -> None:
    if encoder is not None and not isinstance(encoder, nn.Module):
        raise TypeError(f"encoder must be an nn.Module or None, but is a {type(encoder).__name__}.")
    if encoder is not None and not any(parameter.requires_grad for parameter in encoder.parameters()):
        raise ValueError("The encoder has no parameter that requires gradients. Unfreeze some, or leave it out.")
    if regularizer is not None and not hasattr(regularizer, "has_layer"):
        raise TypeError(f"regularizer must be a UniformityRegularizer, but is a {type(regularizer).__name__}.")
    if encoder is None and getattr(regularizer, "has_layer", False):
        raise ValueError(
            "The regularizer is on a layer of another model. Pass that model as the encoder, or create the "
            "regularizer without a layer."
        )


def _require_variety(sample: Tensor) -> None:
    if count_distinct(sample) < MIN_ROWS:
        raise ValueError(
            f"train_encoder needs at least {MIN_ROWS} different images, and hundreds to learn much, but found fewer "
            f"among {len(sample)}. Add images, or check their transform."
        )


def _preset_name(augment: Augment) -> str | None:
    presets = {"strokes": Augmentation.for_strokes(), "photos": Augmentation.for_photos()}
    return next((name for name, preset in presets.items() if preset == augment), None)


def _device_for(images: object, encoder: nn.Module | None) -> torch.device:
    if encoder is not None:
        return next(encoder.parameters()).device
    return images.device if isinstance(images, Tensor) and images.device.type != "cpu" else best_device()


def _new_encoder(sample: Tensor, augment: Augment, seed: int) -> ConvEncoder:
    channels, height, width = sample.shape[1:]
    strokes = kind == "strokes" if (kind := _preset_name(augment)) else are_strokes(sample)
    with seeded_globals(derive_seed(seed, "weights")), torch.device("cpu"):
        encoder = ConvEncoder(channels=channels, size=(height, width), all_blocks=not strokes)
    encoder.pixel_std, encoder.pixel_mean = torch.std_mean(sample)
    return encoder.eval()


def _try_out(network: nn.Module, images: Tensor, seed: int) -> None:
    """It also builds lazy layers."""
    try:
        with torch.no_grad(), in_mode(network, training=False), seeded_globals(derive_seed(seed, "lazy weights")):
            width = features_of(network, images).shape[1]
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError, TypeError, ValueError) as error:
        raise ValueError(
            f"The encoder must turn images of shape {tuple(images.shape[1:])} into one tensor of features. Match them "
            f"to it, as with ImageFiles(folder, size=..., channels=...), or wrap it. It failed with: {error}"
        ) from error
    if width < _FEWEST_FEATURES:
        warnings.warn(
            f"The encoder gives only {width} numbers an image, which is too few to tell many images apart. If it is a "
            "classifier, remove its head, as with num_classes=0 in timm.",
            stacklevel=3,
        )


def _decoded(source: ImageSource, like: Tensor, progress: bool) -> Tensor:
    """Each file is then decoded once, and a damaged one is named before any training."""
    positions, generator = range(len(source)), generator_from("decoded")
    images = like.new_empty(len(source), *like.shape)
    for position in with_progress(positions, "train_encoder, reading", "image", shown=progress):
        images[position] = source.read([position], generator)[0]
    return images
