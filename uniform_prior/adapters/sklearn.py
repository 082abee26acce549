"""The `Uniformizer` and the `FewShotClassifier` as scikit-learn estimators."""

# ruff: noqa: E402  (the first call names the extra to install)
from typing import Any

import torch

from uniform_prior._support.extras import import_extra
from uniform_prior._support.labels import NO_LABEL, as_labels, warn_of_minus_ones
from uniform_prior.transfer.few_shot import FewShotClassifier
from uniform_prior.transfer.uniformizer import MIN_ROWS, Uniformizer

import_extra("sklearn", extra="sklearn", oldest=(1, 6))

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.metrics import accuracy_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data

__all__ = ["FewShotEstimator", "UniformizerTransformer"]

_FLOATS = [np.float64, np.float32]  # any other type becomes the first


class UniformizerTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """The `Uniformizer` as a step of a scikit-learn pipeline. It gives rows of unit length.

    Args:
        width: The width of the output, where that is to be narrower than the features.
        use_labels: Whether `fit` takes `y` for classes, with -1 for a row without one. Otherwise it ignores `y`, which
            a pipeline also passes on to it before a regression.

    Attributes:
        uniformizer_: The fitted `Uniformizer`, which can end a PyTorch model.

    Examples:
        >>> from sklearn.datasets import load_digits
        >>> from sklearn.neighbors import KNeighborsClassifier
        >>> from sklearn.pipeline import make_pipeline
        >>> from uniform_prior.adapters.sklearn import UniformizerTransformer
        >>> X, y = load_digits(return_X_y=True)
        >>> pipeline = make_pipeline(UniformizerTransformer(width=32), KNeighborsClassifier()).fit(X[:900], y[:900])
        >>> pipeline.score(X[900:], y[900:]) > 0.9
        True
    """

    def __init__(self, *, width: int | None = None, use_labels: bool = False) -> None:
        self.width = width
        self.use_labels = use_labels

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> "UniformizerTransformer":
        """Fits the map to the rows of `X`, and returns this estimator."""
        features = validate_data(self, X, dtype=_FLOATS, ensure_min_samples=MIN_ROWS, ensure_min_features=2)
        labels = _column(y) if self.use_labels else None
        self.uniformizer_ = Uniformizer(width=self.width).fit(features, labels, across_ranks=False)
        self._n_features_out = self.uniformizer_.out_features
        return self

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Maps each row by itself. Rows in float32 stay so, and all others become float64."""
        check_is_fitted(self, "uniformizer_")
        return self.uniformizer_(validate_data(self, X, dtype=_FLOATS, reset=False)).numpy()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.use_labels
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class FewShotEstimator(ClassifierMixin, BaseEstimator):
    """The `FewShotClassifier` as a scikit-learn classifier. It takes raw features, and has nothing to tune.

    As in `sklearn.semi_supervised`, a row whose label is -1 has none, and still helps the fit. None, NaN and the empty
    string mean the same.

    Attributes:
        classes_: The label of each column of `predict_proba`.
        classifier_: The fitted `FewShotClassifier`, which can end a PyTorch model.

    Examples:
        >>> from sklearn.datasets import load_digits
        >>> from uniform_prior.adapters.sklearn import FewShotEstimator
        >>> X, y = load_digits(return_X_y=True)
        >>> few = y.copy()
        >>> few[50:] = -1
        >>> FewShotEstimator().fit(X, few).score(X[50:], y[50:]) > 0.75
        True
    """

    def fit(self, X: ArrayLike, y: ArrayLike) -> "FewShotEstimator":
        """Learns the classes from all rows of `X`, labelled or not, and returns this estimator."""
        features = validate_data(self, X, dtype=_FLOATS, ensure_min_samples=2, ensure_min_features=2)
        y = _column(y)
        given = as_labels(y, len(features), "y")
        numbers = given.numbers.tolist()
        labels = [None if number == NO_LABEL else given.classes[number] for number in numbers]
        self.classifier_ = FewShotClassifier().fit(features, labels)
        self.classes_ = np.array(given.classes, dtype=None if y.dtype == object else y.dtype)
        if all(str(label) in ("0", "1") for label in given.classes) or str(given.classes[0]).startswith("-"):
            warn_of_minus_ones(given.minus_ones)  # beside these, -1 may well be a class
        return self

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The most probable label of each row."""
        best = self._logits(X).argmax(1).numpy()
        return self.classes_[best]

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probability of each of `classes_`, as (rows, classes)."""
        return self._logits(X).softmax(1).numpy()

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Logits as (rows, classes). With two classes, it is one number a row: the log-odds of the second."""
        logits = self._logits(X).numpy()
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy on those rows that have a label, so that cross-validation works with unlabelled rows."""
        predicted = self.predict(X)
        check_consistent_length(predicted, sample_weight)
        given = as_labels(_column(y), len(predicted), "y")
        numbers = given.numbers.numpy()
        if not (known := numbers != NO_LABEL).any():
            raise ValueError("y holds no label, so there is nothing to score. Use stratified folds, or fewer.")
        weights = None if sample_weight is None else np.asarray(sample_weight)[known]
        return accuracy_score(np.array(given.classes)[numbers[known]], predicted[known], sample_weight=weights)

    def _logits(self, X: ArrayLike) -> torch.Tensor:
        check_is_fitted(self, "classifier_")
        return self.classifier_(validate_data(self, X, dtype=_FLOATS, reset=False))


def _column(y: Any) -> Any:
    """NumPy would turn a NaN in a list of strings into the class "nan"."""
    y = column_or_1d(np.array(y, dtype=object) if isinstance(y, list | tuple) else y, warn=True)
    if y.dtype.kind == "f" and (finite := y[np.isfinite(y)]).size:
        check_classification_targets(finite)
    return y
