"""What a user can do without this library, with the four strengths that tuning tries for each."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Control:
    setting: str
    weights: tuple[float, float, float, float]


CONTROLS = {
    "label smoothing": Control("label_smoothing", (0.02, 0.05, 0.1, 0.3)),
    "dropout": Control("dropout", (0.1, 0.25, 0.5, 0.7)),
    "weight decay": Control("weight_decay", (1e-4, 5e-4, 2e-3, 1e-2)),
}
