"""Does it help my model? Settings over paired seeds, with intervals and a verdict."""

from uniform_prior.comparison.running import compare

__all__ = ["compare"]
