"""All that a result of learning from augmented views depends on."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Settings:
    dataset: str
    side: int
    width: int = 64
    ways: int = 64
    steps: int = 1500
    lr: float = 5e-3
    temperature: float = 0.07
    confusers: int = 0
    pseudo_labels: float = 0.0
    uniformity: float = 0.0
    inner_steps: int = 0  # above 0 the learner is MAML, as in UMTRA
    inner_lr: float = 0.4
    bfloat16: bool = False
    scored: str = "test"
    scored_tasks: int = 2000


@dataclass(frozen=True, kw_only=True)
class RecipeSettings(Settings):
    """For the cells that measure `train_encoder`. It brings its own `width`, `lr` and `temperature`.

    Attributes:
        method: "pixels", "unit pixels", "train_encoder", "simclr" or "umtra".
        rotations: Whether each quarter turn of an image is a class of its own, in training and in scoring.
        regularizer: "", "adversarial" or "sample quantile", at the weight `uniformity`.
        most_images: To learn from. The smoke scale also scores only five classes.
    """

    method: str = "train_encoder"
    rotations: bool = False
    regularizer: str = ""
    most_images: int | None = None
