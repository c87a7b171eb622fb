"""Fitting and storing scikit-learn classifiers and regressors."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any
from zipfile import ZIP_DEFLATED

import numpy as np

from ..core.errors import Argument, GeohsiError
from ..labels.samples import LabelledPixels
from ..networks import recipes
from ..networks.registry import NetworkSpec, register_network
from .model_file import require
from .targets import ClassWeight, Target

FOREST_TREE_COUNT = 300

_TREE_TYPE = "sklearn.tree._tree.Tree"
_BOOSTED_TREE_TYPE = "sklearn.ensemble._hist_gradient_boosting.predictor.TreePredictor"
# skops leaves it to its caller to trust these parts of scikit-learn's own estimators. They hold
# data or compute on arrays; none opens files or connections, as `sklearn.datasets` does.
_TRUSTED_PREFIXES = (
    _TREE_TYPE,
    "numpy.random.",
    "scipy.stats.",
    "sklearn._loss.",
    "sklearn.calibration.",
    "sklearn.compose.",
    "sklearn.ensemble.",
    "sklearn.feature_selection.",
    "sklearn.gaussian_process.",
    "sklearn.linear_model.",
    "sklearn.metrics.",
    "sklearn.model_selection.",
    "sklearn.multiclass.",
    "sklearn.neighbors.",
    "sklearn.neural_network.",
    "sklearn.utils._bunch.Bunch",
    "sklearn.utils._metadata_requests.",
)

ESTIMATOR_SPEC = NetworkSpec(
    "forest",
    "forest",
    lambda target: target.create_forest(FOREST_TREE_COUNT),
    recipes={"fast": recipes.ESTIMATOR},
    method="estimator",
)
_SVM_SPEC = replace(ESTIMATOR_SPEC, name="svm", title="svm", build=lambda t: t.create_svm())
for _spec in (ESTIMATOR_SPEC, _SVM_SPEC):
    register_network(_spec)
    register_network(replace(_spec, modality="series"))


def is_estimator(candidate: object) -> bool:
    """Return whether `candidate` is an instance with scikit-learn's estimator interface."""
    methods = ("fit", "predict", "get_params")
    return not isinstance(candidate, type) and all(hasattr(candidate, name) for name in methods)


def fit_estimator(
    estimator: Any,
    features: np.ndarray,
    labels: LabelledPixels,
    target: Target,
    *,
    class_weight: ClassWeight = None,
    seed: int = 0,
) -> Any:
    """Fit a clone of `estimator`, with `seed` wherever its ``random_state`` is None.

    Classes are numbered from 0, as some classifiers require, and so are the keys of any
    ``class_weight`` parameter.
    """
    from joblib import parallel_config
    from sklearn.base import clone, is_classifier

    name, parameters = type(estimator).__name__, estimator.get_params()
    overrides: dict[str, Any] = {}
    for key, value in parameters.items():
        if key.endswith("random_state") and value is None:
            overrides[key] = seed % 2**32
        elif key.endswith("class_weight") and (class_weight or isinstance(value, dict)):
            sizes = np.bincount(labels.class_indexes)
            weights = target.compute_class_weights(class_weight or value, sizes)
            overrides[key] = dict(enumerate(weights.tolist()))
    if class_weight and not any(key.endswith("class_weight") for key in parameters):
        raise GeohsiError(f"{name} takes no ", Argument("class_weight"), ".")
    try:
        # scikit-learn's threads overwrite the warning filters, which the outer context restores.
        with warnings.catch_warnings(), parallel_config("threading", n_jobs=-1):
            fitted = clone(estimator).set_params(**overrides)
            fitted.fit(features, target.get_estimator_targets(labels))
        has_classes = hasattr(fitted, "classes_") or is_classifier(fitted)
        if has_classes != (target.estimator_type == "classifier"):
            raise GeohsiError(
                f"{name} is not a {target.estimator_type}, and the labels hold {target.kind}."
            )
        target.apply_estimator(fitted, features[:1])
    except ValueError as error:
        raise GeohsiError(f"{name} cannot be fitted to {target.kind}: {error}") from error
    return fitted


def serialize_estimator(estimator: Any) -> np.ndarray:
    """Return the bytes of a skops archive, which unlike a pickle lists every type in it."""
    import skops.io

    try:
        archive = skops.io.dumps(estimator, compression=ZIP_DEFLATED, compresslevel=1)
    except TypeError as error:
        raise GeohsiError(f"{type(estimator).__name__} cannot be saved: {error}") from error
    return np.frombuffer(archive, np.uint8)


def deserialize_estimator(stored: np.ndarray, trusted: Sequence[str], output_count: int) -> Any:
    """Load an estimator whose types are all scikit-learn's own, or named in `trusted`."""
    import skops.io

    archive = stored.tobytes()
    types = skops.io.get_untrusted_types(data=archive)
    untrusted = [n for n in types if n not in trusted and not n.startswith(_TRUSTED_PREFIXES)]
    require(
        not untrusted,
        "its estimator needs code from outside scikit-learn. If you trust the file, pass ",
        Argument("trusted", untrusted),
        ".",
    )
    estimator = skops.io.loads(archive, trusted=types)
    class_count = len(getattr(estimator, "classes_", [0]))
    require(class_count == output_count, f"its estimator has {class_count} classes.")
    is_valid = all(map(_has_valid_nodes, _walk_objects(estimator, set())))
    require(is_valid, "one of its trees is broken.")
    return estimator


def _walk_objects(root: Any, visited: set[int]) -> Iterator[Any]:
    """Yield `root` and every object that is reachable from it."""
    if id(root) in visited:
        return
    visited.add(id(root))
    yield root
    if isinstance(root, np.ndarray):
        children = list(root.flat) if root.dtype == object else []
    elif isinstance(root, list | tuple):
        children = list(root)
    else:
        children = list(
            (root if isinstance(root, dict) else getattr(root, "__dict__", {})).values()
        )
    for child in children:
        yield from _walk_objects(child, visited)


def _has_valid_nodes(candidate: Any) -> bool:
    """Check a tree's indexes, because scikit-learn follows them without bounds checks."""
    type_name = f"{type(candidate).__module__}.{type(candidate).__name__}"
    if type_name == _TREE_TYPE:
        is_split = candidate.children_left != -1
        children = candidate.children_left, candidate.children_right
        if not np.isin(candidate.feature[is_split], np.arange(candidate.n_features)).all():
            return False
    elif type_name == _BOOSTED_TREE_TYPE:
        is_split = candidate.nodes["is_leaf"] == 0
        children = candidate.nodes["left"], candidate.nodes["right"]
    else:
        return True
    parents = np.flatnonzero(is_split)
    return all(
        ((parents < side[is_split]) & (side[is_split] < len(is_split))).all() for side in children
    )
