"""Uniformity regularization and divergent task search for PyTorch training loops."""

from uniform_prior.divergences.adversarial import Adversarial
from uniform_prior.regularizer import UniformityRegularizer

__all__ = ["Adversarial", "UniformityRegularizer"]
