"""The reports that `assess` returns, for classes and for values."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from html import escape
from typing import Any

import numpy as np
import pandas as pd

from ..core.errors import format_list
from ..core.provenance import Provenance
from .area_estimation import AreaAdjusted

# A paragraph or a table. A table with a single column is shown without its header.
type Section = str | pd.DataFrame
_MAX_DECIMALS = 12


class ReportReprMixin:
    """Mixin that renders `_format_sections` as text in a terminal and as HTML in a notebook."""

    def _format_sections(self) -> list[Section]:
        return []

    def __repr__(self) -> str:
        return format_text(self._format_sections())

    def _repr_html_(self) -> str:
        return format_html(self._format_sections())


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Report(ReportReprMixin, ABC):
    """Base class of the accuracy reports for classes and for values.

    Attributes
    ----------
    unmapped : int
        The number of labelled pixels that are nodata in the map. They count in no figure.
    overlap : float or None
        If training labels were given, the fraction of test pixels with a training pixel inside
        their window.
    window : int or None
        The width of that window in pixels.
    caveats : tuple of str
        Sentences on how the test labels were selected.
    map, labels, train : Provenance
        The files that each input came from, and the warnings that it raised.
    """

    unmapped: int = 0
    overlap: float | None = None
    window: int | None = None
    caveats: tuple[str, ...] = ()
    map: Provenance = field(default_factory=Provenance)
    labels: Provenance = field(default_factory=Provenance)
    train: Provenance = field(default_factory=Provenance)

    @abstractmethod
    def format_headline(self) -> dict[str, str]:
        """Return the main figures, formatted, by name."""

    @abstractmethod
    def format_details(self) -> list[Section]:
        """Return the tables and paragraphs that follow the main figures."""

    def format_caveats(self) -> list[str]:
        """Return sentences on the test labels, excluded pixels and leakage from training labels."""
        caveats = list(self.caveats)
        if self.unmapped:
            caveats.append(f"Left out: {self.unmapped:,} labelled pixels are nodata in the map.")
        if self.overlap:
            caveats.append(f"{self.format_overlap()} Expect less accuracy in other areas.")
        return caveats

    def format_overlap(self) -> str:
        """Return `overlap` as a sentence."""
        return (
            f"{self.overlap:.1%} of the test pixels have a training pixel inside their "
            f"{self.window} x {self.window} window."
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that all reports share, in built-in types."""
        return {
            "unmapped": self.unmapped,
            "overlap": self.overlap,
            "window": self.window,
            "split": self.labels.split,
            "caveats": list(self.caveats),
            "warnings": list(Provenance.from_sources(self.map, self.labels, self.train).warnings),
        }

    def to_json(self) -> str:
        """Return `to_dict` as JSON."""
        return json.dumps(self.to_dict(), ensure_ascii=False, allow_nan=False)

    def _format_sections(self) -> list[Section]:
        notes = self.format_caveats()
        if self.overlap == 0:
            notes.append(self.format_overlap())
        elif self.overlap and self.window:
            notes[-1] += f" To measure it, split with buffer={self.window // 2}."
        return [pd.Series(self.format_headline()).to_frame(), *self.format_details(), *notes]


@dataclass(frozen=True, repr=False, eq=False)
class Assessment(Report):
    """The accuracy of a class map. All figures are fractions; print the report for a table.

    If `adjusted` is set, every figure is weighted by the area of the strata.

    Attributes
    ----------
    counts : pandas.DataFrame of shape (n_classes, n_classes)
        The number of test pixels with each true (row) and mapped (column) class.
    adjusted : AreaAdjusted or None
        For a validation sample or with ``areas=True``, the estimated class areas and the 95 %
        confidence intervals.
    unmapped, overlap, window
        See `Report`.
    """

    counts: pd.DataFrame
    adjusted: AreaAdjusted | None = None

    @property
    def confusion(self) -> pd.DataFrame:
        """The confusion matrix: `counts`, or the area proportions if `adjusted` is set."""
        return self.counts if self.adjusted is None else self.adjusted.proportions

    @property
    def overall_accuracy(self) -> float:
        """The fraction of the test pixels, or of the map's area, that is classified correctly."""
        if self.adjusted is not None:
            return self.adjusted.overall_accuracy
        counts = self.counts.to_numpy()
        return float(counts.trace() / counts.sum())

    @property
    def average_accuracy(self) -> float:
        """The mean recall of the classes that have test pixels."""
        return float(self.per_class["recall"].mean())

    @property
    def kappa(self) -> float:
        """Cohen's kappa, which is NaN if the map and the labels hold a single class."""
        proportions = self.confusion.to_numpy() / self.confusion.to_numpy().sum()
        chance = float(proportions.sum(axis=0) @ proportions.sum(axis=1))
        return (self.overall_accuracy - chance) / (1 - chance) if chance < 1 else np.nan

    @property
    def per_class(self) -> pd.DataFrame:
        """Each class's test pixels, recall (producer's accuracy), precision (user's) and F1."""
        true, mapped = self.confusion.sum(axis=1), self.confusion.sum(axis=0)
        correct = pd.Series(np.diag(self.confusion), true.index)
        columns = {
            "pixels": self.counts.sum(axis=1),
            "recall": correct / true,
            "precision": correct / mapped,
            "f1": 2 * correct / (true + mapped),
        }
        return pd.DataFrame(columns).rename_axis(None)

    def to_dataframe(self) -> pd.DataFrame:
        """Return `per_class`, with the columns of `adjusted.per_class` if there are any."""
        table = self.per_class
        if self.adjusted is not None:
            table = table.join(self.adjusted.per_class)
        return table.rename_axis("class")

    def to_dict(self) -> dict[str, Any]:
        """Return every figure in built-in types, with None for one that is undefined."""
        adjusted = None
        if self.adjusted is not None:
            names = "overall_accuracy", "margin", "unit", "unsampled"
            adjusted = {name: getattr(self.adjusted, name) for name in names}
        table = self.to_dataframe().reset_index()
        return {
            "overall_accuracy": self.overall_accuracy,
            "average_accuracy": self.average_accuracy,
            "kappa": None if np.isnan(self.kappa) else self.kappa,
            **super().to_dict(),
            "adjusted": adjusted,
            "classes": table.astype(object).where(table.notna(), None).to_dict("records"),
            "confusion": self.confusion.to_numpy().tolist(),
            "counts": self.counts.to_numpy().tolist(),
        }

    def format_headline(self) -> dict[str, str]:
        margin = "" if self.adjusted is None else f" ± {self.adjusted.margin:.2%}"
        return {
            "Overall accuracy": f"{self.overall_accuracy:.2%}{margin}",
            "Average accuracy": f"{self.average_accuracy:.2%}",
            "Kappa": f"{self.kappa:.4f}",
        }

    def format_details(self) -> list[Section]:
        table = format_percentages(self.per_class).assign(
            pixels=self.per_class.pixels.map("{:,}".format)
        )
        return [table] if self.adjusted is None else _format_adjusted(table, self.adjusted)


def format_text(sections: list[Section]) -> str:
    """Return `sections` as plain text."""
    parts = []
    for section in sections:
        if isinstance(section, str):
            parts.append(section)
        else:
            parts.append(section.to_string(header=section.shape[1] > 1))
    return "\n\n".join(parts)


def format_html(sections: list[Section]) -> str:
    """Return `sections` as HTML, with all text escaped."""
    parts = []
    for section in sections:
        if isinstance(section, str):
            parts.append(f"<p>{escape(section)}</p>")
        else:
            parts.append(section.to_html(header=section.shape[1] > 1, border=0))
    return "\n".join(parts)


def format_percentages(table: pd.DataFrame) -> pd.DataFrame:
    """Format fractions as percentages, and NaN as a dash."""
    return table.map("{:.1%}".format, na_action="ignore").astype(object).fillna("-")


def _format_adjusted(table: pd.DataFrame, adjusted: AreaAdjusted) -> list[Section]:
    """Return the formatted per-class `table` with margins, the class areas, and their method."""
    estimates, unit = adjusted.per_class, adjusted.unit
    margins = format_percentages(estimates[["producers_margin", "users_margin"]])
    accuracies = table.assign(
        recall=table.recall + " ± " + margins.producers_margin,
        precision=table.precision + " ± " + margins.users_margin,
    )
    decimals = int(np.clip(4 - np.log10(estimates.mapped_area.sum()), 0, 4)) if unit == "ha" else 0
    formatted = estimates.map(f"{{:,.{decimals}f}}".format)
    areas = {
        f"mapped ({unit})": formatted.mapped_area,
        f"estimated ({unit})": formatted.area + " ± " + formatted.area_margin,
    }
    method = (
        "Area-adjusted estimates: each test pixel is weighted by the area of its stratum. "
        "The 95% intervals assume a simple or stratified random sample of pixels."
    )
    if adjusted.unsampled:
        method += f" They include the {adjusted.unsampled:.2%} of the map in unsampled strata."
    is_untested = estimates.users_accuracy.isna() & (estimates.mapped_area > 0)
    if is_untested.any():
        method += f" No test pixel is mapped as {format_list(estimates.index[is_untested])}."
    return [accuracies.replace("- ± -", "-"), pd.DataFrame(areas), method]


@dataclass(frozen=True, repr=False, eq=False)
class ValueAssessment(Report):
    """The accuracy of predicted values. Errors are in the values' unit; print it for a table.

    Attributes
    ----------
    observed, predicted : ndarray of shape (n_test_pixels,)
    quantity : str
        The name of the predicted quantity.
    unmapped, overlap, window
        See `Report`.
    """

    observed: np.ndarray
    predicted: np.ndarray
    quantity: str

    @property
    def errors(self) -> np.ndarray:
        """Predicted minus observed values."""
        return np.subtract(self.predicted, self.observed, dtype=np.float64)

    @property
    def rmse(self) -> float:
        """The root mean squared error."""
        return float(np.sqrt(np.mean(self.errors**2)))

    @property
    def mae(self) -> float:
        """The mean absolute error."""
        return float(np.abs(self.errors).mean())

    @property
    def bias(self) -> float:
        """The mean error, which is positive if the predictions are too high."""
        return float(self.errors.mean())

    @property
    def r2(self) -> float:
        """The coefficient of determination, which is NaN if the observed values are constant.

        Unlike the squared correlation, it is lowered by a bias and can be negative.
        """
        return 1 - (self.rmse / self._observed_std) ** 2 if np.ptp(self.observed) else np.nan

    @property
    def _observed_std(self) -> float:
        return float(np.std(self.observed, dtype=np.float64))

    def to_dataframe(self) -> pd.DataFrame:
        """Return the observed and the predicted value of each test pixel."""
        return pd.DataFrame({"observed": self.observed, "predicted": self.predicted})

    def to_dict(self) -> dict[str, Any]:
        """Return every figure in built-in types, with None for one that is undefined."""
        return {
            "quantity": self.quantity,
            "pixels": len(self.observed),
            "rmse": self.rmse,
            "mae": self.mae,
            "bias": self.bias,
            "r2": None if np.isnan(self.r2) else self.r2,
            **super().to_dict(),
        }

    def format_headline(self) -> dict[str, str]:
        decimals = self._choose_decimals()
        return {
            "RMSE": f"{self.rmse:,.{decimals}f}",
            "MAE": f"{self.mae:,.{decimals}f}",
            "Bias": f"{self.bias:+z,.{decimals}f}",
            "R²": "-" if np.isnan(self.r2) else f"{self.r2:.3f}",
        }

    def format_details(self) -> list[Section]:
        values = self.to_dataframe().astype(float)
        statistics = {
            "minimum": values.min(),
            "mean": values.mean(),
            "maximum": values.max(),
            "standard deviation": values.std(ddof=0),
        }
        table = pd.DataFrame(statistics).map(f"{{:z,.{self._choose_decimals()}f}}".format)
        return [f"{self.quantity}, at {len(values):,} test pixels:", table]

    def _choose_decimals(self) -> int:
        """Return the decimals that show the observed standard deviation with three digits."""
        scale = self._observed_std or self.rmse or 1
        return int(np.clip(2 - np.floor(np.log10(scale)), 0, _MAX_DECIMALS))
