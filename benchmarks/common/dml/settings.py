"""All that a metric-learning result depends on. The defaults are the paper's, from Roth et al. (2020)."""

from dataclasses import dataclass

from common.harness.jobs import added_setting

BASELINE, REGULARIZED, CONTROL = "none", "uniformity", "feature L2"
# The control tells an effect of the prior from a plain limit on the features' scale.
VARIANTS: dict[str, dict[str, float]] = {BASELINE: {}, REGULARIZED: {"uniformity": 0.4}, CONTROL: {"feature_l2": 0.1}}
DEFAULT = "default"  # not the paper's method: the regularizer with no arguments
# A short run raises the network's rate. This variant raises the discriminator's too, to the network's mean rate.
KEEPING_PACE = "uniformity, fast discriminator"
SCHEDULES = ("none", "step", "cosine")
# Raise a loss's number when its code changes, so that its stored runs, and no others, are done again.
LOSS_REVISIONS = {"contrastive": 2, "margin": 2}


@dataclass(frozen=True, kw_only=True)
class Settings:
    loss: str = "multi-similarity"
    backbone: str = "resnet50.tv_in1k"
    embedding: int = 128
    stored_size: tuple[int, int] = (256, 256)  # what crops are cut from
    size: tuple[int, int] = (224, 224)
    smallest_crop: float = 0.08  # as a share of the image's area
    cached_views: int = 0  # above 0, only the last block trains, on this many fixed crops of each image
    batch: int = 112
    epochs: int = 150
    speedup: float = 1.0  # multiplies every learning rate but the discriminator's, to make up for fewer steps
    schedule: str = "none"
    weight_decay: float = 4e-4
    evaluations: int = 30
    uniformity: float = 0.0
    discriminator_lr: float = 1e-5
    feature_l2: float = 0.0
    residual_layer: bool = added_setting(False)  # on a ResNet's cached pooled features, in place of its last block
    steps: int = added_setting(0)  # above 0, the length of training in place of `epochs`
    loss_revision: int = added_setting(1)
    authors_recipe: bool = added_setting(False)
    default_regularizer: bool = added_setting(False)
    curve: bool = added_setting(False)  # of Recall@1 on the test classes, on which nothing is chosen


@dataclass(frozen=True, kw_only=True)
class AfterTraining(Settings):
    trained: bool = True
    scored: str = "features"  # the pooled "features", or the "embeddings"
    uniformizer: bool = False
    with_labels: bool = False
