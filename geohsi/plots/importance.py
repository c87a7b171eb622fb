"""The plot of band importance."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..core.errors import GeohsiError
from .layout import BLUE, GREEN, ORANGE, get_axes, truncate_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLORS_BY_KIND = {"bands": BLUE, "lidar": ORANGE, "period": GREEN}
_BAR_HEIGHT_INCHES = 0.28
_MAX_HEIGHT_INCHES = 20


def plot_band_importance(importance: pd.DataFrame, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the importance of each input as a bar, with its 95 % confidence interval.

    Parameters
    ----------
    importance
        From `geohsi.compute_band_importance`. The bars are in the order of its rows.
    ax
        The axes to draw on. By default, those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
    """
    columns = getattr(importance, "columns", ())
    if not {"kind", "importance", "margin"} <= set(columns):
        raise GeohsiError(
            "importance must be a result of geohsi.compute_band_importance, got "
            f"{type(importance).__name__} without the columns kind, importance and margin."
        )
    baseline = importance.attrs.get("baseline")
    if importance.attrs.get("metric") == "RMSE":
        scale, label = 1, "Increase in RMSE without the input"
        title = f"RMSE with all inputs: {baseline:.3g}"
    elif baseline is not None:
        scale, label = 100, "Loss of overall accuracy without the input (percentage points)"
        title = f"Overall accuracy with all inputs: {baseline:.1%}"
    else:  # a table that was read from a file has no attrs
        scale, label, title = 1, "Importance", ""

    height = min(1.2 + _BAR_HEIGHT_INCHES * len(importance), _MAX_HEIGHT_INCHES)
    ax, positions = get_axes(ax, (7.5, height)), np.arange(len(importance))
    ax.barh(
        positions,
        scale * importance["importance"],
        xerr=scale * importance["margin"],
        color=[_COLORS_BY_KIND.get(kind, BLUE) for kind in importance["kind"]],
        error_kw={"ecolor": "0.25", "elinewidth": 0.9},
    )
    names = [truncate_label(str(name)) for name in importance.index]
    ax.set_yticks(positions, names, parse_math=False)
    ax.set(xlabel=label, ylim=(len(importance) - 0.4, -0.6), axisbelow=True)
    ax.set_title(title, fontsize="medium")
    ax.axvline(0, color="0.25", linewidth=0.8)
    ax.grid(axis="x", color="0.92")
    ax.tick_params("y", length=0)
    ax.spines[["top", "right", "left"]].set_visible(False)
    return ax
