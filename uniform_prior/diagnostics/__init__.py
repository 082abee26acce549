"""What a set of features looks like: five measures and one figure. And how hard a term pulls on them."""

from uniform_prior.diagnostics.diagnosis import diagnose
from uniform_prior.diagnostics.figure import plot_diagnostics
from uniform_prior.diagnostics.gradients import gradient_ratio

__all__ = ["diagnose", "gradient_ratio", "plot_diagnostics"]
