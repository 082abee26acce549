import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from uniform_prior import FewShotClassifier, Uniformizer
from uniform_prior.adapters.sklearn import FewShotEstimator, UniformizerTransformer

ESTIMATORS = [UniformizerTransformer(), UniformizerTransformer(use_labels=True), FewShotEstimator()]
Y = np.arange(120) % 4
X = (5 * np.eye(16)[Y] + np.random.default_rng(0).normal(size=(120, 16))).astype(np.float32)
NAMES = np.array(["NA", "None", "007", "nan"], dtype=object)[Y]
LABELLED = np.arange(120) < 24


def expected_failures(estimator):
    reason = "It trains on the classes -1 and 1. scikit-learn exempts its own semi-supervised estimators by name."
    return {"check_classifiers_classes": reason} if isinstance(estimator, FewShotEstimator) else {}


@estimator_checks.parametrize_with_checks(ESTIMATORS, expected_failed_checks=expected_failures)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("check", "estimator"),
    [
        (estimator_checks.check_dataframe_column_names_consistency, FewShotEstimator()),
        (estimator_checks.check_dataframe_column_names_consistency, UniformizerTransformer()),
        (estimator_checks.check_transformer_get_feature_names_out_pandas, UniformizerTransformer()),
        (estimator_checks.check_set_output_transform_pandas, UniformizerTransformer()),
        (estimator_checks.check_global_output_transform_pandas, UniformizerTransformer()),
    ],
)
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
def test_its_checks_on_data_frames(check, estimator):
    check(type(estimator).__name__, estimator)


def test_the_check_that_is_expected_to_fail_passes_under_an_exempt_name():
    estimator_checks.check_classifiers_classes("LabelSpreading", FewShotEstimator())


@pytest.mark.parametrize("use_labels", [False, True])
def test_the_transformer_gives_the_uniformizers_rows(use_labels):
    few = np.where(LABELLED, Y, -1)
    expected = Uniformizer(width=8).fit(X, few if use_labels else None)(X).numpy()
    np.testing.assert_array_equal(
        UniformizerTransformer(width=8, use_labels=use_labels).fit_transform(X, few), expected
    )


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("truth", "y"),
    [
        (Y, np.where(LABELLED, Y, -1)),
        (Y, np.where(LABELLED, Y, np.nan)),
        (Y, pd.Series(Y, dtype="Int64").where(LABELLED)),
        (Y, np.where(LABELLED, Y, None).tolist()),
        (NAMES, np.where(LABELLED, NAMES, -1)),
        (NAMES, np.where(LABELLED, NAMES, np.nan).tolist()),
        (NAMES, pd.Series(NAMES, dtype="category").where(LABELLED)),
        (NAMES, pd.Series(NAMES, dtype="string").where(LABELLED)),
        (NAMES, np.where(LABELLED, NAMES, "").astype(str)),
    ],
)
def test_unlabelled_rows_are_learnt_from_and_not_scored(truth, y):
    core = FewShotClassifier().fit(X[LABELLED], truth[LABELLED], unlabelled=X[~LABELLED])
    estimator = FewShotEstimator().fit(X, y)
    assert estimator.classes_.tolist() == sorted(set(truth))
    np.testing.assert_allclose(estimator.predict_proba(X), core(X).softmax(1), atol=1e-4)
    right = estimator.predict(X) == truth
    assert estimator.score(X, truth) == right.mean() > 0.9
    assert estimator.score(X[::-1], y) == (estimator.predict(X[::-1]) == truth)[LABELLED].mean()
    assert estimator.score(X, y, sample_weight=np.arange(120) == 3) == right[3]


@pytest.mark.parametrize("y", [Y % 3 - 1, (Y % 3 - 1).astype(str), Y - 2])
def test_it_warns_where_minus_one_may_be_a_class(y):
    with pytest.warns(UserWarning, match="If -1 is a class"):
        FewShotEstimator().fit(X, y)


def test_too_few_labels_are_named():
    with pytest.raises(ValueError, match="If -1 is a class"):
        FewShotEstimator().fit(X, Y % 2 * 2 - 1)
    with pytest.raises(ValueError, match="nothing to score"):
        FewShotEstimator().fit(X, Y).score(X, np.full(120, -1))


@pytest.mark.parametrize("y", [np.where(LABELLED, Y, -1), pd.Series(NAMES).where(LABELLED, "")])
def test_cross_validation_with_unlabelled_rows(y):
    assert cross_val_score(FewShotEstimator(), X, y, cv=3, error_score="raise").mean() > 0.9


def test_a_search_over_a_pipeline_of_frames_is_cloned_and_pickled():
    frame = pd.DataFrame(X, index=np.arange(120) + 7).add_prefix("x")
    pipeline = make_pipeline(UniformizerTransformer(), LogisticRegression()).set_output(transform="pandas")
    grid = {"uniformizertransformer__width": np.array([1, 8]), "uniformizertransformer__use_labels": [False, True]}
    search = clone(GridSearchCV(pipeline, grid, cv=2, error_score="raise")).fit(frame, NAMES)
    loaded = pickle.loads(pickle.dumps(search.best_estimator_))
    assert loaded.score(frame, NAMES) == search.score(frame, NAMES) > 0.9
    rows = loaded[0].transform(frame)
    assert (rows.shape, rows.index[0], rows.columns[0]) == ((120, 8), 7, "uniformizertransformer0")


def test_the_transformer_can_lead_a_regression():
    target = X[:, 0] + 0.5
    assert make_pipeline(UniformizerTransformer(), Ridge()).fit(X, target).score(X, target) > 0.8


def test_the_fitted_modules_serve_pytorch():
    estimator = FewShotEstimator().fit(torch.from_numpy(X), NAMES)
    loaded = FewShotClassifier()
    loaded.load_state_dict(estimator.classifier_.state_dict())
    assert loaded.predict(X).tolist() == estimator.predict(X).tolist()
