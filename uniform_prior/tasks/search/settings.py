"""The options of one search."""

from dataclasses import dataclass

from uniform_prior._support.checks import is_count, is_integer, is_number, require

OMNIGLOT_WIDTH = 256


@dataclass(frozen=True, kw_only=True)
class SearchSettings:
    """`DivergentSearch` inherits and describes them."""

    steps: int = 0
    teacher_lr: float = 1e-3
    index_lr: float | None = None
    robustness_lr: float = 1e-3
    dropout: float = 0.5
    quality: bool = True
    balanced: bool = True
    new_head: bool = True
    anchors: bool = True
    whiten: bool = True
    views: int = 4

    def __post_init__(self) -> None:
        for name in ("teacher_lr", "index_lr", "robustness_lr"):
            rate = getattr(self, name)
            is_default = name == "index_lr" and rate is None
            require(is_default or (is_number(rate) and rate > 0), name, rate, "a positive number")
        for name in ("quality", "balanced", "new_head", "anchors", "whiten"):
            require(isinstance(getattr(self, name), bool), name, getattr(self, name), "True or False")
        require(is_integer(self.steps) and self.steps >= 0, "steps", self.steps, "an integer of at least 0")
        require(is_count(self.views), "views", self.views, "a positive integer")
        require(is_number(self.dropout) and 0 <= self.dropout < 1, "dropout", self.dropout, "at least 0 and below 1")

    @property
    def _anchored(self) -> bool:
        return self.new_head and self.anchors


def default_index_lr(width: int) -> float:
    """Adam moves a logit in proportion to the width. A faster index memorises any labels, and no task has value."""
    return 1e-3 * min(1, OMNIGLOT_WIDTH / width)
