"""The accuracy that a model estimates for itself from held-out training labels."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

import numpy as np

from ..core.errors import Argument, GeohsiWarning, format_list
from ..core.legend import Legend
from ..labels.samples import LabelledPixels
from .folds import Folds

_MIN_GROUP_COUNT = 8  # independent groups that an estimate needs
_MIN_REPRESENTATIVE_FRACTION = 0.5  # of the labels
_MIN_RECALL, _MIN_CLASS_GROUP_COUNT = 0.1, 6  # a lower recall in so many groups gets a warning
_ERROR_BIN_SIZE, _MAX_ERROR_BIN_COUNT = 100, 5  # labels in a bin of predicted values, and bins
_INTERVAL_LEVEL = 0.9


@dataclass(frozen=True)
class HeldOut:
    """The cross-validated performance of an ensemble on its training labels.

    An estimate is None if the labels cannot support one.

    Attributes
    ----------
    mixture_weights
        The weight of each member that was tried.
    accuracy, recalls
        The fraction of correct labels, overall and for each class of the legend.
    rmse, r2
        For values: the root mean square error, and the fraction of variance explained.
    interval
        The 95 % confidence interval of `accuracy` or `rmse`.
    unit
        What was held out, such as ``"polygons"``.
    group_counts
        The number of independent groups behind each recall.
    error_bounds
        For values: pairs of a predicted value and the 90th percentile of its absolute error.
    """

    mixture_weights: dict[str, float]
    accuracy: float | None = None
    recalls: tuple[float | None, ...] = ()
    rmse: float | None = None
    r2: float | None = None
    interval: tuple[float, ...] = ()
    unit: str = "blocks"
    group_counts: tuple[int, ...] = ()
    error_bounds: tuple[tuple[float, ...], ...] = ()

    @classmethod
    def from_predictions(
        cls,
        labels: LabelledPixels,
        predictions: np.ndarray,
        weights: np.ndarray,
        folds: Folds,
        is_included: np.ndarray,
        mixture_weights: Mapping[str, float],
    ) -> Self:
        """Summarise held-out codes or values. Only labels that are `is_included` count."""
        rounded = {name: round(weight, 4) for name, weight in mixture_weights.items()}
        fields: dict[str, Any] = {}
        if labels.values is not None:
            fields["error_bounds"] = _compute_error_bounds(predictions, labels.values)
        is_used = folds.is_representative & is_included
        groups = np.unique(folds.groups[is_used], return_inverse=True)[1]
        has_enough_groups = groups.max(initial=0) + 1 >= _MIN_GROUP_COUNT
        is_majority = is_used.sum() >= _MIN_REPRESENTATIVE_FRACTION * is_included.sum()
        if has_enough_groups and is_majority:
            score = _score_classes if labels.values is None else _score_values
            fields |= score(labels, predictions, weights * is_used, is_used, groups)
        return cls(rounded, unit=folds.unit, **fields)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any], legend: Legend | None) -> Self:
        """Invert `dataclasses.asdict`."""

        def convert_number(value: Any) -> float | None:
            return None if value is None else float(value)

        recalls = tuple(map(convert_number, fields["recalls"]))
        if len(recalls) not in (0, len(legend.codes) if legend else 0):
            raise ValueError(f"held_out has {len(recalls)} recalls, not one for each class.")
        return cls(
            {name: float(weight) for name, weight in fields["mixture_weights"].items()},
            convert_number(fields.get("accuracy")),
            recalls,
            convert_number(fields.get("rmse")),
            convert_number(fields.get("r2")),
            tuple(map(float, fields.get("interval", ())))[:2],
            str(fields.get("unit", "blocks")),
            tuple(map(int, fields.get("group_counts", ()))),
            tuple((float(value), float(error)) for value, error in fields.get("error_bounds", ())),
        )

    @property
    def has_estimate(self) -> bool:
        """Whether the labels supported an estimate of the accuracy or the error."""
        return self.accuracy is not None or self.rmse is not None

    def warn_of_missed_classes(self, legend: Legend | None) -> None:
        """Warn about the classes whose held-out recall is very low."""
        # With few polygons, holding one out removes much of a class, so its recall says little.
        recalls = self._get_recalls(legend).items()
        missed = [
            f"{title} ({recall:.0%})"
            for (title, recall), count in zip(recalls, self.group_counts, strict=False)
            if recall is not None and recall < _MIN_RECALL and count >= _MIN_CLASS_GROUP_COUNT
        ]
        if missed:
            warning = GeohsiWarning(
                f"The model hardly finds the held-out labels of {format_list(missed)}, so the map "
                "will miss most of that ground away from the labels. Add labels in other areas, "
                "merge classes, or pass ",
                Argument("class_weight"),
                ".",
            )
            warnings.warn(warning, stacklevel=3)

    def summarize(self, legend: Legend | None) -> dict[str, Any]:
        """Return the entries for `Model.summary`."""
        scores: dict[str, Any] = {"rmse": self.rmse, "r2": self.r2}
        if legend is not None:
            scores = {"accuracy": self.accuracy, "recalls": self._get_recalls(legend)}
        interval = list(self.interval) or None
        return {"mixture_weights": self.mixture_weights, **scores, "interval": interval}

    def format_rows(self, legend: Legend | None) -> list[tuple[str, str]]:
        """Return headings and their text, for a printed model."""
        ranked = sorted(self.mixture_weights.items(), key=lambda item: -item[1])
        members = [f"{name} {weight:.0%}" for name, weight in ranked if weight >= 0.005]
        rows = [
            ("Members", format_list(members, 6)),
            ("Held-out accuracy", self._format_estimate()),
        ]
        if self.accuracy is not None:
            for title, recall in self._get_recalls(legend).items():
                rows.append((f"  {title}", "untested" if recall is None else f"{recall:.1%}"))
        return rows

    def _format_estimate(self) -> str:
        if self.accuracy is not None:
            text, template = f"{self.accuracy:.1%}", "{:.0%} to {:.0%}"
        elif self.rmse is not None:
            text, template = f"R² {self.r2:.2f}, RMSE {self.rmse:g}", "{:.3g} to {:.3g}"
        else:
            return (
                "untested: an estimate needs several separate labelled areas of each class, "
                "other than suggested points"
            )
        if len(self.interval) == 2:
            text += f" (95% interval {template.format(*self.interval)})"
        return f"{text}, on held-out {self.unit}"

    def _get_recalls(self, legend: Legend | None) -> dict[str, float | None]:
        return dict(zip_longest(legend.display_names, self.recalls)) if legend else {}


def _score_classes(
    labels: LabelledPixels,
    predictions: np.ndarray,
    weights: np.ndarray,
    is_used: np.ndarray,
    groups: np.ndarray,
) -> dict[str, Any]:
    is_correct = predictions == labels.codes
    accuracy, variance = _compute_clustered_mean(is_correct[is_used], weights[is_used], groups)
    # A Wilson interval, with the sample size that gives the observed variance between groups.
    size = accuracy * (1 - accuracy) / variance if variance > 1e-12 else groups.max() + 1
    z = _get_t_quantile(groups)
    pseudo_count = z**2 / min(size, len(groups))
    centre = (accuracy + pseudo_count / 2) / (1 + pseudo_count)
    spread = math.sqrt(pseudo_count * accuracy * (1 - accuracy) + pseudo_count**2 / 4)
    half_width = spread / (1 + pseudo_count)
    totals = np.bincount(labels.class_indexes, weights)
    correct_totals = np.bincount(labels.class_indexes, weights * is_correct)
    recalls = [
        round(float(correct / total), 4) if total else None
        for correct, total in zip(correct_totals, totals, strict=True)
    ]
    _, first_indexes = np.unique(groups, return_index=True)
    group_classes = labels.class_indexes[is_used][first_indexes]
    return {
        "group_counts": tuple(np.bincount(group_classes, minlength=len(recalls)).tolist()),
        "accuracy": round(accuracy, 4),
        "recalls": tuple(recalls),
        "interval": (round(centre - half_width, 4), round(centre + half_width, 4)),
    }


def _score_values(
    labels: LabelledPixels,
    predictions: np.ndarray,
    weights: np.ndarray,
    is_used: np.ndarray,
    groups: np.ndarray,
) -> dict[str, Any]:
    values, weights = labels.targets[is_used].astype(np.float64), weights[is_used]
    mse, variance = _compute_clustered_mean((predictions[is_used] - values) ** 2, weights, groups)
    # The interval is symmetric on a log scale, so it stays positive.
    factor = math.exp(_get_t_quantile(groups) * math.sqrt(variance) / max(mse, 1e-30) / 2)
    rmse, value_variance = math.sqrt(mse), float(np.cov(values, aweights=weights, bias=True))
    return {
        "rmse": float(f"{rmse:.4g}"),
        "r2": round(1 - mse / max(value_variance, 1e-30), 4),
        "interval": (float(f"{rmse / factor:.4g}"), float(f"{rmse * factor:.4g}")),
    }


def _compute_clustered_mean(
    scores: np.ndarray, weights: np.ndarray, groups: np.ndarray
) -> tuple[float, float]:
    """Return the weighted mean of `scores`, and its cluster-robust variance."""
    mean = float(np.average(scores, weights=weights))
    residuals = np.bincount(groups, weights * (scores - mean)) / weights.sum()
    return mean, float(np.square(residuals).sum() * len(residuals) / (len(residuals) - 1))


def _get_t_quantile(groups: np.ndarray) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(groups.max(), 0.975))


def _compute_error_bounds(
    predictions: np.ndarray, values: np.ndarray
) -> tuple[tuple[float, float], ...]:
    """Return the conformal quantile of the absolute error in a few bins of the prediction."""
    bin_count = int(np.clip(len(values) // _ERROR_BIN_SIZE, 1, _MAX_ERROR_BIN_COUNT))
    bounds = []
    for indexes in np.array_split(np.argsort(predictions), bin_count):
        level = min(_INTERVAL_LEVEL * (1 + 1 / len(indexes)), 1)
        residuals = predictions[indexes] - values[indexes]
        bound = np.quantile(abs(residuals), level)
        bounds.append((float(np.median(predictions[indexes])), float(bound)))
    return tuple(bounds)
