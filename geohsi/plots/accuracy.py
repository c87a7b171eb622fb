"""Plots of an assessment: the confusion matrix, and predicted against reference values."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.errors import GeohsiError
from ..metrics.reports import Assessment, ValueAssessment
from .layout import BLUE, CHARACTER_WIDTH_INCHES, FigureSize, get_axes, truncate_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_ANNOTATED_CLASSES = 24
_MAX_TICK_COUNT = 50
_DARK_CELL_FRACTION = 0.35  # above this, a cell's text is white
_ROTATED_LABELS: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
SCATTER_SIZE = (6.2, 5.2)  # inches

_MAX_POINT_COUNT = 1500  # more points would overlap too much


def plot_confusion(report: Assessment, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the confusion matrix, with each cell shaded by its fraction of the true class.

    For up to 24 classes, cells show their pixel counts, or in an area-adjusted report their
    percentage of the true class's area. Of more than 50 classes, only some are labelled.

    Parameters
    ----------
    report
        From `geohsi.assess` of a class map.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    from matplotlib.colors import PowerNorm
    from matplotlib.ticker import PercentFormatter

    if not isinstance(report, Assessment):
        raise GeohsiError(f"report must be an Assessment of classes, got {type(report).__name__}.")
    confusion = report.confusion.to_numpy()
    totals = confusion.sum(axis=1, keepdims=True)
    fractions = confusion / np.where(totals > 0, totals, 1)
    ax = get_axes(ax, compute_confusion_size(report))
    # On a linear scale, error rates of a few per cent would be invisible.
    artist = ax.imshow(fractions, cmap="Blues", norm=PowerNorm(0.5, 0, 1), interpolation="nearest")
    ax.figure.colorbar(
        artist,
        ax=ax,
        label="Share of the true class's area" if report.adjusted else "Share of the true class",
        ticks=[0, 0.05, 0.25, 0.5, 1],
        format=PercentFormatter(1, decimals=0),
        aspect=30,
    )
    _label_classes(ax, list(report.confusion.index))
    if len(confusion) <= _MAX_ANNOTATED_CLASSES:
        _annotate_cells(ax, report, fractions)
    return ax


def compute_confusion_size(report: Assessment) -> FigureSize:
    """Return the size of a figure with the matrix, its labels and its colour bar."""
    matrix_size = float(np.clip(0.38 * len(report.confusion), 2.5, 8.5))
    label_length = max(len(truncate_label(str(name))) for name in report.confusion.index)
    label_width = CHARACTER_WIDTH_INCHES * label_length
    return matrix_size + label_width + 1.7, matrix_size + 0.7 * label_width + 0.6


def _label_classes(ax: "Axes", names: list[str]) -> None:
    ticks = range(0, len(names), math.ceil(len(names) / _MAX_TICK_COUNT))
    labels = [truncate_label(str(names[index])) for index in ticks]
    font_size = "small" if len(ticks) <= _MAX_ANNOTATED_CLASSES else "x-small"
    rotation = _ROTATED_LABELS if max(map(len, labels)) > 2 else {}
    ax.set_xticks(ticks, labels, parse_math=False, fontsize=font_size, **rotation)
    ax.set_yticks(ticks, labels, parse_math=False, fontsize=font_size)
    ax.set(xlabel="Mapped class", ylabel="True class")


def _annotate_cells(ax: "Axes", report: Assessment, fractions: np.ndarray) -> None:
    counts = report.counts.to_numpy()
    font_size = "x-small" if len(counts) > 5 else "medium"
    for row, column in np.argwhere(counts).tolist():
        fraction = fractions[row, column]
        text = _format_fraction(fraction) if report.adjusted else _format_count(counts[row, column])
        color = "white" if fraction > _DARK_CELL_FRACTION else "black"
        ax.text(column, row, text, color=color, ha="center", va="center", fontsize=font_size)


def _format_fraction(fraction: float) -> str:
    return f"{fraction:.0%}" if fraction > 0.005 else "<1%"


def _format_count(count: int) -> str:
    """Format a count in about four characters, which is what fits in a cell."""
    if count < 10_000:
        return str(count)
    return f"{count / 1e3:.0f}k" if count < 999_500 else f"{count / 1e6:.3g}M"


def plot_scatter(report: ValueAssessment, *, ax: "Axes | None" = None) -> "Axes":
    """Draw predicted against observed values, with the 1:1 line.

    Parameters
    ----------
    report
        From `geohsi.assess` of values. More than 1,500 test pixels are drawn as a density.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    if not isinstance(report, ValueAssessment):
        raise GeohsiError(f"report must be a ValueAssessment, got {type(report).__name__}.")
    observed, predicted = report.observed, report.predicted
    low = float(min(observed.min(), predicted.min()))
    high = float(max(observed.max(), predicted.max()))
    margin = 0.04 * (high - low) if high > low else 1
    limits = low - margin, high + margin

    ax = get_axes(ax, SCATTER_SIZE)
    if len(observed) <= _MAX_POINT_COUNT:
        ax.scatter(observed, predicted, s=14, color=BLUE, alpha=0.6, linewidths=0)
    else:
        hexagons = ax.hexbin(
            observed,
            predicted,
            gridsize=45,
            extent=(*limits, *limits),
            mincnt=1,
            bins="log",
            cmap="viridis_r",
            linewidths=0.2,
        )
        ax.figure.colorbar(hexagons, ax=ax, label="Test pixels", aspect=30, format="%g")
    ax.plot(limits, limits, color="0.25", linewidth=0.9, linestyle="--")
    ax.set(xlim=limits, ylim=limits, aspect=1, xlabel="Observed", ylabel="Predicted")
    ax.set_title(report.quantity, fontsize="medium", parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    metrics = "\n".join(f"{name} {value}" for name, value in report.format_headline().items())
    box = {"color": "white", "alpha": 0.8, "linewidth": 0}
    ax.text(0.03, 0.97, metrics, transform=ax.transAxes, va="top", fontsize="small", bbox=box)
    return ax
