"""What a set of features looks like: five measures and one figure."""

from uniform_prior.diagnostics.diagnosis import diagnose
from uniform_prior.diagnostics.figure import plot_diagnostics

__all__ = ["diagnose", "plot_diagnostics"]
