"""Everything on which a result of the domain-shift benchmark depends."""

from dataclasses import dataclass, field
from typing import Any

PACS, EUROSAT, DIGITS = TUNING = ("PACS", "EuroSAT", "Digits")
FROZEN, FINE_TUNED = "frozen", "fine-tuned"
SAME, LONG_TAIL, QUARTER, ONE_CLASS, UNKNOWN = MIXES = ("same mix", "long tail", "quarter", "one class", "unknown")


@dataclass(frozen=True)
class Settings:
    family: str
    features: str  # FROZEN or FINE_TUNED
    backbone: str
    size: int  # of the images, in pixels
    steps: int = 0  # of fine-tuning
    batch: int = 32
    adda_steps: int = 0
    asked: int = 20  # how many labels a method may ask for
    method: str = "none"
    options: dict[str, Any] = field(default_factory=dict)  # that replace the method's defaults
    mixes: tuple[str, ...] = MIXES
    all_pairs: bool = True  # False leaves one target for each source and seed
