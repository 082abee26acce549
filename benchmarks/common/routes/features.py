"""A route's features, made from folders of files as a user would make them."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torchvision.transforms.functional import to_pil_image

from common.data import ImageSet
from common.dml.backbones import build_backbone
from common.harness import Run
from common.harness.stopwatch import Stopwatch
from common.routes.cells import Settings, parts_of
from uniform_prior import ImageFiles, embed, train_encoder


def features_of(run: Run[Settings]) -> dict[str, Any]:
    """The features and labels of the `pool` and the `scored` images, and the processor `seconds` that they took."""
    settings, watch = run.settings, Stopwatch()
    parts = parts_of(run.data[0]["all"], settings.images)
    encoder: Any = None
    if settings.backbone:
        encoder = build_backbone(run.data[1], (224, 224)).to(run.device, memory_format=torch.channels_last)
    with TemporaryDirectory() as root:
        if steps := min(settings.steps, 1) if run.dry_run else settings.steps:
            files = _written(parts["unlabelled"], Path(root, "unlabelled"), settings.size)
            with watch:
                encoder = train_encoder(
                    files, encoder, steps, run.seed, batch_size=settings.batch_size, device=run.device
                )
        found: dict[str, Any] = {}
        for name in ("pool", "scored"):
            files = _written(parts[name], Path(root, name), settings.size)
            with watch:
                found[name] = embed(encoder, files)[0], parts[name].labels
    return found | {"seconds": watch.seconds}


def _written(images: ImageSet, folder: Path, size: int | None) -> ImageFiles:
    folder.mkdir()
    for number, image in enumerate(images.images):
        to_pil_image(image).save(folder / f"{number:06}.bmp")
    return ImageFiles(folder, size)
