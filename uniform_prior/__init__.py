"""Uniformity regularization and divergent task search for PyTorch training loops."""

from uniform_prior.divergences.adversarial import Adversarial
from uniform_prior.regularizer import UniformityRegularizer
from uniform_prior.tasks import DivergentTaskSampler, Reptile

__all__ = ["Adversarial", "DivergentTaskSampler", "Reptile", "UniformityRegularizer"]
