"""What a model predicts: classes, or the values of a quantity.

Everything that differs between the two is a method of `Classes` and of `Quantity`.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..core.errors import Argument, GeohsiError, format_list
from ..core.legend import ClassNameIndex, Legend
from ..labels.samples import LabelledPixels

ClassWeight = Mapping[Any, float] | str | None
LossFunction = Callable[[Tensor, Tensor], Tensor]  # of outputs (sample, output) and targets

_LABEL_NOISE = 0.003  # added to each likelihood, so that one wrong label cannot dominate
_PRIOR_ERROR_COUNT = 0.3  # held-out groups that are assumed wrong, which bounds the confidence
_MAX_CALIBRATION_SIZE = 2**15  # labels times classes in the search for a temperature
_RANGE_MARGIN = 0.25  # by which a prediction may exceed the labels, relative to their range
_NATURAL_MAXIMA = (0, 1, 100)


@dataclass(frozen=True)
class Classes:
    """The target of a classifier, whose network returns a logit for each class of `legend`."""

    kind: ClassVar[str] = "classes"
    estimator_type: ClassVar[str] = "classifier"
    legend: Legend

    @property
    def output_count(self) -> int:
        """The number of network outputs."""
        return len(self.legend.codes)

    def encode(self, labels: LabelledPixels) -> np.ndarray:
        """Return each label's index in the legend."""
        return np.searchsorted(self.legend.codes, labels.codes)

    def expand_targets(self, targets: Tensor) -> Tensor:
        """Return the one-hot matrix ``(label, class)`` that linear members are fitted to."""
        return F.one_hot(targets, self.output_count)

    def compute_class_weights(self, class_weight: ClassWeight, sizes: np.ndarray) -> np.ndarray:
        """Return a weight for each class, from the user's `class_weight` and the class `sizes`."""
        if class_weight is None:
            return np.ones(self.output_count)
        if isinstance(class_weight, str):
            return sizes.clip(1).mean() / sizes.clip(1)
        names = ClassNameIndex([*self.legend.display_names, *self.legend.codes])
        if unknown := names.find_missing(class_weight):
            raise GeohsiError(
                Argument("class_weight", subject=True),
                f" names {format_list(unknown)}, but the labels have the classes "
                f"{format_list(self.legend.display_names, 30)}.",
            )
        weights = np.ones(self.output_count)
        for key, weight in class_weight.items():
            weights[(names.get_code(key) - 1) % self.output_count] = weight
        return weights

    def build_loss(
        self, targets: np.ndarray, weights: np.ndarray, smoothing: float, device: torch.device
    ) -> LossFunction:
        """Return the cross-entropy with a weight for each class. Absent classes get no gradient."""
        present = np.unique(targets)
        scaled = torch.tensor(weights / weights[targets].mean(), dtype=torch.float32).to(device)
        columns = torch.tensor(present).to(device)
        ranks = torch.tensor(present.searchsorted(np.arange(self.output_count))).to(device)

        def compute_loss(logits: Tensor, classes: Tensor) -> Tensor:
            losses = F.cross_entropy(
                logits[:, columns], ranks[classes], reduction="none", label_smoothing=smoothing
            )
            return (losses * scaled[classes]).mean()

        return compute_loss

    def compute_distillation_loss(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        """Return the cross-entropy against the teacher's probabilities."""
        # With the classes first, softmax is vectorised over the samples.
        log_probabilities = logits.T.contiguous().log_softmax(dim=0)
        probabilities = teacher_logits.T.contiguous().softmax(dim=0)
        return -(probabilities * log_probabilities).sum() / len(logits)

    def add_distillation_errors(self, logits: Tensor, errors: Tensor) -> Tensor:
        """Return the teacher's held-out logits as they are, since a student is as accurate."""
        return logits

    def activate(self, logits: Tensor, dim: int) -> Tensor:
        """Return probabilities along `dim`."""
        return logits.float().softmax(dim=dim)

    def compute_log_likelihood(self, logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted mean log-likelihood ``(...)`` of logits ``(..., label, class)``."""
        probabilities = logits.mT.contiguous().softmax(dim=-2)
        indexes = torch.arange(len(targets), device=targets.device)
        return (probabilities[..., targets, indexes] + _LABEL_NOISE).log() @ weights

    def fit_inverse_temperature(
        self, scores: Tensor, targets: Tensor, weights: Tensor, group_count: int, log_prior: Any = 0
    ) -> Tensor:
        """Return the inverse temperature that maximises the validation likelihood of `scores`."""
        count = max(_MAX_CALIBRATION_SIZE // self.output_count, 500)
        scores, targets, weights = scores[:count], targets[:count], weights[:count]
        best, second = scores.topk(2).values.T
        mean_margin = (best - second).nan_to_num(posinf=0).mean().clamp(min=1e-6)
        factors = 2 ** torch.arange(-5, 5, 1 / 3, device=scores.device) / mean_margin
        logits = factors[:, None, None] * scores + log_prior
        log_probabilities = logits.mT.contiguous().log_softmax(dim=1)
        indexes = torch.arange(len(targets), device=targets.device)
        observed = (log_probabilities[:, targets, indexes].exp() + _LABEL_NOISE).log()
        uniform = log_probabilities.clamp(min=-12).mean(dim=1)
        likelihoods = observed.lerp(uniform, _PRIOR_ERROR_COUNT / (group_count + 2)) @ weights
        return factors.gather(0, likelihoods.argmax()[None])[0]

    def create_forest(self, tree_count: int, *, extra: bool = False) -> Any:
        """Return an unfitted random forest, or with `extra`, extremely randomised trees."""
        from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier

        return (ExtraTreesClassifier if extra else RandomForestClassifier)(tree_count)

    def create_svm(self) -> Any:
        """Return an unfitted support vector machine with an RBF kernel."""
        from sklearn.svm import SVC

        return SVC(C=100)

    def get_estimator_targets(self, labels: LabelledPixels) -> np.ndarray:
        """Return what a scikit-learn estimator is fitted to."""
        return self.encode(labels)

    def apply_estimator(self, estimator: Any, features: np.ndarray) -> np.ndarray:
        """Return probabilities ``(sample, class)``; 0 or 1 if the estimator gives none."""
        probabilities = np.zeros((len(features), self.output_count), np.float32)
        if hasattr(estimator, "predict_proba"):
            known = _call_estimator(estimator, "predict_proba", features)
            probabilities[:, estimator.classes_] = known
        else:
            probabilities[np.arange(len(features)), estimator.predict(features)] = 1
        return probabilities

    def invert_activation(self, probabilities: Tensor) -> Tensor:
        """Return finite logits for the vote fractions of a forest."""
        return (probabilities + 0.01).log()

    def decode(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the most likely code for each row of ``(sample, class)``."""
        return np.array(self.legend.codes)[probabilities.argmax(axis=1)]

    def to_settings(self) -> dict[str, Any]:
        """Return the entries for a model file."""
        return self.legend.to_attrs()

    def summarize(self) -> dict[str, Any]:
        """Return the entries for `Model.summary`."""
        return {
            "classes": dict(
                zip(map(str, self.legend.codes), self.legend.display_names, strict=True)
            )
        }

    def __str__(self) -> str:
        return f"{self.output_count} classes"


@dataclass(frozen=True)
class Quantity:
    """The target of a regressor, whose network returns ``(value - mean) / std``.

    Predictions are clipped to the range from `low` to `high`.
    """

    kind: ClassVar[str] = "values"
    estimator_type: ClassVar[str] = "regressor"
    output_count: ClassVar[int] = 1
    name: str
    mean: float
    std: float
    low: float
    high: float

    @classmethod
    def from_values(cls, name: str, values: np.ndarray) -> Self:
        """Fit the scaling. The range has a margin, but passes 0, 1 or 100 only if values do."""
        values = values.astype(np.float64)
        minimum, maximum, margin = values.min(), values.max(), _RANGE_MARGIN * np.ptp(values)
        low = max(minimum - margin, 0) if minimum >= 0 else minimum - margin
        high = min([maximum + margin, *(limit for limit in _NATURAL_MAXIMA if maximum <= limit)])
        return cls(name, float(values.mean()), float(values.std() or 1), float(low), float(high))

    def encode(self, labels: LabelledPixels) -> np.ndarray:
        """Return the standardised values."""
        return ((labels.targets.astype(np.float64) - self.mean) / self.std).astype(np.float32)

    def expand_targets(self, targets: Tensor) -> Tensor:
        """Return the matrix ``(label, 1)`` that linear members are fitted to."""
        return targets[:, None]

    def compute_class_weights(self, class_weight: ClassWeight, sizes: np.ndarray) -> np.ndarray:
        """Return a single weight of 1. `class_weight` must be None."""
        if class_weight is not None:
            raise GeohsiError(
                "Values have no classes for ", Argument("class_weight"), " to weight."
            )
        return np.ones(1)

    def build_loss(
        self, targets: np.ndarray, weights: np.ndarray, smoothing: float, device: torch.device
    ) -> LossFunction:
        """Return the mean squared error."""
        return lambda outputs, values: F.mse_loss(outputs[:, 0], values)

    def compute_distillation_loss(self, outputs: Tensor, teacher_outputs: Tensor) -> Tensor:
        """Return the mean squared difference from the teacher."""
        return F.mse_loss(outputs, teacher_outputs)

    def add_distillation_errors(self, values: Tensor, errors: Tensor) -> Tensor:
        """Return the teacher's held-out values plus the student's errors, which widen intervals."""
        return values + errors

    def activate(self, outputs: Tensor, dim: int) -> Tensor:
        """Return values in their own unit."""
        return (outputs.float() * self.std + self.mean).clamp(self.low, self.high)

    def compute_log_likelihood(self, outputs: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the Gaussian log-likelihood ``(...)`` of ``(..., label, 1)``, up to a constant."""
        low, high = ((limit - self.mean) / self.std for limit in (self.low, self.high))
        squared_errors = (outputs[..., 0].clamp(low, high) - targets).square()
        return -(squared_errors @ weights + 1e-10).log() / 2

    def fit_inverse_temperature(
        self, scores: Tensor, targets: Tensor, weights: Tensor, group_count: int, log_prior: Any = 0
    ) -> Tensor:
        """Return 1, because values have no temperature."""
        return scores.new_ones(())

    def create_forest(self, tree_count: int, *, extra: bool = False) -> Any:
        """Return an unfitted random forest, or with `extra`, extremely randomised trees."""
        from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor

        forest = ExtraTreesRegressor if extra else RandomForestRegressor
        return forest(tree_count, max_features="sqrt")

    def create_svm(self) -> Any:
        """Return an unfitted support vector machine with an RBF kernel."""
        from sklearn.svm import SVR

        return SVR(C=10 * self.std, epsilon=0.1 * self.std)

    def get_estimator_targets(self, labels: LabelledPixels) -> np.ndarray:
        """Return what a scikit-learn estimator is fitted to."""
        return labels.targets

    def apply_estimator(self, estimator: Any, features: np.ndarray) -> np.ndarray:
        """Return values ``(sample, 1)`` in their own unit."""
        values = _call_estimator(estimator, "predict", features).reshape(-1, 1)
        return values.clip(self.low, self.high).astype(np.float32)

    def invert_activation(self, values: Tensor) -> Tensor:
        """Return standardised values."""
        return (values - self.mean) / self.std

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Return the value in each row of ``(sample, 1)``."""
        return values[:, 0]

    def to_settings(self) -> dict[str, Any]:
        """Return the entries for a model file."""
        return {"quantity": asdict(self)}

    def summarize(self) -> dict[str, Any]:
        """Return the entries for `Model.summary`."""
        return {"quantity": self.name, "range": f"{self.low:.4g} to {self.high:.4g}"}

    def __str__(self) -> str:
        return f"values of {self.name}"


Target = Classes | Quantity


def create_target(labels: LabelledPixels) -> Target:
    """Return the target that `labels` define."""
    if labels.quantity is None:
        return Classes(labels.legend)
    return Quantity.from_values(labels.quantity, labels.targets)


def restore_target(settings: Mapping[str, Any]) -> Target | None:
    """Invert ``to_settings``. A model that is only pretrained has no target."""
    if "quantity" not in settings:
        legend = Legend.from_attrs(settings)
        return Classes(legend) if legend.codes else None
    numbers = [float(settings["quantity"][key]) for key in ("mean", "std", "low", "high")]
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"settings['quantity'] must hold finite numbers, got {numbers}.")
    return Quantity(str(settings["quantity"]["name"]), *numbers)


def _call_estimator(estimator: Any, method: str, features: np.ndarray) -> np.ndarray:
    """Call a prediction method, in a way that is safe for forests on several threads."""
    if type(estimator).__module__ != "sklearn.ensemble._forest":
        return getattr(estimator, method)(features)
    # A forest's own methods reset the process's warning filters for each tree, without a lock.
    features = np.asarray(features, np.float32)
    trees = estimator.estimators_
    total: Any = sum(getattr(tree, method)(features, check_input=False) for tree in trees)
    return total / len(trees)
