"""`train_encoder` as users call it, and raw pixels as the control."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from common.augmented.scores import few_shot_scores, split_of
from common.augmented.settings import RecipeSettings
from common.harness import Run
from common.harness.stopwatch import Stopwatch
from common.networks import outputs_of
from uniform_prior import Adversarial, SampleQuantile, UniformityRegularizer, Uniformizer, train_encoder

_DIVERGENCES = {"adversarial": Adversarial, "sample quantile": SampleQuantile}


def pixels(run: Run[RecipeSettings]) -> dict[str, float]:
    def features(images: Tensor) -> Tensor:
        rows = images.flatten(1) / 255
        return normalize(rows) if run.settings.method == "unit pixels" else rows

    return few_shot_scores(run, features)


def run(run: Run[RecipeSettings]) -> dict[str, float]:
    settings, checkpoint, watch = run.settings, run.artifact("checkpoint.pt"), Stopwatch()
    images, resumed, reg = split_of(run, "train").images.to(run.device), checkpoint.exists(), None
    if settings.regularizer:
        divergence = _DIVERGENCES[settings.regularizer]()
        reg = UniformityRegularizer(weight=settings.uniformity, divergence=divergence, seed=run.seed)
    with watch, torch.autocast(run.device.type, torch.bfloat16, enabled=settings.bfloat16):
        encoder = train_encoder(
            images,
            steps=min(settings.steps, 1) if run.dry_run else settings.steps,
            seed=run.seed,
            batch_size=settings.ways,
            regularizer=reg,
            checkpoint=checkpoint,
            device=run.device,
        )
    scores = few_shot_scores(run, lambda images: outputs_of(encoder, images))
    encoder.uniformizer = Uniformizer()  # one that is not fitted is left out
    plain = few_shot_scores(run, lambda images: outputs_of(encoder, images))
    checkpoint.unlink(missing_ok=True)
    timed = {} if resumed else {"seconds": watch.seconds}
    return scores | timed | {f"{name}, no Uniformizer": score for name, score in plain.items()}
