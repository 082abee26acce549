"""Uniformity regularization and divergent task search for PyTorch training loops."""

from uniform_prior._migrations import register_earlier_names as _register_earlier_names
from uniform_prior._version import __version__ as __version__
from uniform_prior.comparison import compare, sweep
from uniform_prior.diagnostics import diagnose, gradient_ratio, plot_diagnostics
from uniform_prior.divergences.adversarial import Adversarial
from uniform_prior.divergences.base import Divergence, DivergenceContext
from uniform_prior.divergences.entropy_floor import EntropyFloor
from uniform_prior.divergences.feature_l2 import FeatureL2
from uniform_prior.divergences.quantile import Quantile
from uniform_prior.divergences.sample_quantile import SampleQuantile
from uniform_prior.embedding.extraction import embed
from uniform_prior.regularizer import UniformityRegularizer
from uniform_prior.tasks import DivergentTaskSampler, ImageFiles, Reptile, train_encoder
from uniform_prior.transfer.adaptation import adapt_head
from uniform_prior.transfer.adapted_head import AdaptedHead
from uniform_prior.transfer.few_shot import FewShotClassifier
from uniform_prior.transfer.labelling import rows_to_label
from uniform_prior.transfer.nearest_mean import NearestMean
from uniform_prior.transfer.uniformizer import Uniformizer

__all__ = [
    "AdaptedHead",
    "Adversarial",
    "Divergence",
    "DivergenceContext",
    "DivergentTaskSampler",
    "EntropyFloor",
    "FeatureL2",
    "FewShotClassifier",
    "ImageFiles",
    "NearestMean",
    "Quantile",
    "Reptile",
    "SampleQuantile",
    "UniformityRegularizer",
    "Uniformizer",
    "adapt_head",
    "compare",
    "diagnose",
    "embed",
    "gradient_ratio",
    "plot_diagnostics",
    "rows_to_label",
    "sweep",
    "train_encoder",
]

_register_earlier_names()
