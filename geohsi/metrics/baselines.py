"""Baselines for cross-validation: a random forest and partial least squares regression."""

from typing import Any

import numpy as np

from ..labels.samples import LabelledPixels
from ..models.estimators import FOREST_TREE_COUNT, fit_estimator
from ..models.folds import build_folds
from ..models.targets import Classes

BASELINE_TITLES = {"forest": f"{FOREST_TREE_COUNT} trees", "pls": "partial least squares"}

_MAX_COMPONENT_COUNT, _MAX_SELECTION_LABELS = 30, 2**13


def get_baseline_name(labels: LabelledPixels) -> str:
    """Return the key in `BASELINE_TITLES` of the baseline for those labels."""
    return "forest" if labels.values is None else "pls"


def predict_with_baseline(
    labels: LabelledPixels, train_features: np.ndarray, test_features: np.ndarray, seed: int
) -> np.ndarray:
    """Fit the baseline to the labels, and return its codes or values for `test_features`."""
    if labels.values is None:
        target = Classes(labels.legend)
        forest = target.create_forest(FOREST_TREE_COUNT)
        forest = fit_estimator(forest, train_features, labels, target, seed=seed)
        return target.decode(target.apply_estimator(forest, test_features))

    # The number of components is chosen by an inner cross-validation.
    rng = np.random.default_rng(seed)
    indexes = labels.sample_indexes(_MAX_SELECTION_LABELS, rng)
    folds = build_folds(labels[indexes], np.ones(len(indexes)), np.zeros((0, 3), int), rng)
    errors = np.zeros(_MAX_COMPONENT_COUNT)
    for fold in np.unique(folds.indexes):
        train, test = indexes[folds.indexes != fold], indexes[folds.indexes == fold]
        path = compute_pls_path(train_features[train], labels.values[train], train_features[test])
        residuals = path - labels.values[test, None]
        errors += (residuals**2).sum(axis=0)
    return compute_pls_path(train_features, labels.values, test_features)[:, errors.argmin()]


def compute_pls_path(
    features: np.ndarray, values: np.ndarray, test_features: np.ndarray
) -> np.ndarray:
    """Return PLS predictions ``(sample, component)``; column i uses the first i + 1 components."""
    from sklearn.cross_decomposition import PLSRegression

    terms = np.zeros((len(test_features), _MAX_COMPONENT_COUNT))
    if len(np.unique(values)) > 1:
        rank = np.linalg.matrix_rank(np.atleast_2d(np.cov(features.T)))
        count = int(np.clip(rank, 1, _MAX_COMPONENT_COUNT))
        pls: Any = PLSRegression(count).fit(features.astype(np.float64), values)
        terms[:, :count] = pls.transform(test_features) * pls.y_loadings_[0] * values.std(ddof=1)
    return terms.cumsum(axis=1) + (values.mean() if len(values) else 0)
